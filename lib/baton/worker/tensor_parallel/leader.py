"""Rank 0's side of tensor parallelism: it starts the followers, sends them each step and calls them."""

import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from baton.config.settings import WorkerSettings
from baton.engine.plan import LayerHooks, StepPlan, StepResult, StepRunner
from baton.protocol.admin import MemoryTag
from baton.utils.errors import BatonError, process_ended
from baton.utils.framing import frame
from baton.utils.sockets import listen
from baton.worker.tensor_parallel.messages import (
    ApplyMemoryState,
    ExecuteStep,
    InitRank,
    PingRank,
    RankCall,
    RankChannel,
    RankReady,
    RankReply,
)
from baton.worker.tensor_parallel.slow_paths import receive_slow_paths

if TYPE_CHECKING:
    from baton.store.weights.checkpoint import Checkpoint


@dataclass
class _Rank:
    process: "subprocess.Popen[bytes]"
    steps: RankChannel[RankReady]
    control: socket.socket
    endpoint: Future[bytes] = field(default_factory=Future)


class RankLeader:
    def __init__(self) -> None:
        self._ranks: list[_Rank] = []

    def __len__(self) -> int:
        return len(self._ranks)

    def start(
        self,
        settings: WorkerSettings,
        receives: bool | None,
        lost: Callable[[BatonError], NoReturn],
        checkpoint: "Checkpoint",
    ) -> socket.socket:
        """Returns the rendezvous listener. `lost` is called, on another thread, if a follower fails to load or dies."""
        in_redis, listener = isinstance(checkpoint.folder, str), listen("127.0.0.1", 0)
        if not in_redis:  # Otherwise each follower would ask the hub to resolve the revision.
            settings = settings.model_copy(update={"model": str(checkpoint.folder)})
        fields = settings.model_dump_json(), listener.getsockname()[1], checkpoint.fingerprint() if in_redis else None
        for number in range(1, settings.tensor_parallel):
            (steps, their_steps), (control, their_control) = socket.socketpair(), socket.socketpair()
            with their_steps, their_control:
                passed = [their_steps.fileno(), their_control.fileno()]
                command = [sys.executable, "-P", "-m", "baton.worker.tensor_parallel", *map(str, passed)]
                rank = _Rank(subprocess.Popen(command, pass_fds=passed), RankChannel(steps, RankReady), control)
            self._ranks.append(rank)
            receive_slow_paths(control, number)
            threading.Thread(target=_watch, args=[rank, number, lost], name="ranks", daemon=True).start()
            with _block_if_rank_died():
                rank.steps.send(InitRank(number, *fields, receives))
        return listener

    def endpoints(self) -> list[bytes]:
        """Each follower's transport endpoint. Waits until all have loaded."""
        return [rank.endpoint.result() for rank in self._ranks]

    def change(self, released: tuple[MemoryTag, ...], checkpoint: "Checkpoint | None", source: str) -> None:
        """Starts a change of memory or weights on the followers. It has finished when `endpoints` returns."""
        change = ApplyMemoryState(released, None, None)
        if checkpoint and isinstance(checkpoint.folder, str):
            change = ApplyMemoryState(released, source, checkpoint.fingerprint())
        elif checkpoint:
            change.source = str(checkpoint.folder)
        for rank in self._ranks:
            rank.endpoint.result()
            rank.endpoint = Future()
            with _block_if_rank_died():
                rank.steps.send(change)

    def lead(self, runner: StepRunner) -> StepRunner:
        return _BroadcastingRunner(runner, [rank.steps.socket for rank in self._ranks]) if self._ranks else runner

    def open_channels(self, held: int | None = None) -> "RankChannels":
        """Opens a channel to each follower, which holds a copy of the descriptor `held` until the channel closes."""
        channels = []
        for rank in self._ranks:
            ours, theirs = socket.socketpair()
            with theirs, _block_if_rank_died():
                socket.send_fds(rank.control, [b"\0"], [theirs.fileno(), *([] if held is None else [held])])
            channels.append(RankChannel[RankReply](ours, RankReply))
        return RankChannels(channels)


class RankChannels:
    """An RPC channel to each follower, for one thread at a time."""

    def __init__(self, channels: list[RankChannel[RankReply]]) -> None:
        self._channels = channels

    @contextmanager
    def calling(self, calls: Sequence[RankCall | None]) -> Iterator[list[RankReply]]:
        """The followers work while the block runs. However it ends, the list then has all their answers."""
        sent = [(channel, call) for channel, call in zip(self._channels, calls, strict=True) if call]
        answers: list[RankReply] = []
        with _block_if_rank_died():
            for channel, call in sent:
                channel.send(call)
        try:
            yield answers
        finally:
            with _block_if_rank_died():
                answers += [channel.receive() for channel, _ in sent]

    def __len__(self) -> int:
        return len(self._channels)

    def close(self) -> None:
        """Waits until each follower has closed its writer, since a late close would break the next connection."""
        for channel in self._channels:
            with channel.socket, suppress(OSError):
                channel.socket.shutdown(socket.SHUT_WR)
                channel.socket.recv(1)

    def ping(self) -> None:
        """Returns once every follower has answered."""
        with self.calling([PingRank()] * len(self._channels)):
            pass


@dataclass
class _BroadcastingRunner:
    runner: StepRunner
    followers: list[socket.socket]

    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        step = frame(ExecuteStep(plan.for_followers(), hooks is not None))
        with _block_if_rank_died():
            for follower in self.followers:
                follower.sendall(step)
        return self.runner.launch(plan, hooks)


def _watch(rank: _Rank, number: int, lost: Callable[[BatonError], NoReturn]) -> None:
    with suppress(EOFError, ConnectionError):
        while not (ready := rank.steps.receive()).refusal:
            rank.endpoint.set_result(ready.endpoint)
        lost(BatonError(f"{ready.refusal} (rank {number})"))
    lost(process_ended(f"Rank {number}", rank.process.wait()))


@contextmanager
def _block_if_rank_died() -> Iterator[None]:
    """Blocks until the dead rank's watcher ends this process. An error would be mistaken for the end of a WRITE."""
    try:
        yield
    except (EOFError, ConnectionError):
        threading.Event().wait()
