"""The other ranks, as the first sees them."""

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
from baton.worker.ranks.messages import Call, Change, Done, Init, RankChannel, Ready, Step, Wake

if TYPE_CHECKING:
    from baton.store.weights.checkpoint import Checkpoint


@dataclass
class _Rank:
    process: "subprocess.Popen[bytes]"
    steps: RankChannel[Ready]
    door: socket.socket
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
        """Return the listener at which they meet. `lost` is called, on another thread, when one refuses or dies."""
        in_redis, listener = isinstance(checkpoint.folder, str), listen("127.0.0.1", 0)
        if not in_redis:  # or each would ask the hub which commit the revision is
            settings = settings.model_copy(update={"model": str(checkpoint.folder)})
        terms = settings.model_dump_json(), listener.getsockname()[1], checkpoint.fingerprint() if in_redis else None
        for number in range(1, settings.tensor_parallel):
            (steps, their_steps), (door, their_door) = socket.socketpair(), socket.socketpair()
            with their_steps, their_door:
                passed = [their_steps.fileno(), their_door.fileno()]
                command = [sys.executable, "-P", "-m", "baton.worker.ranks", *map(str, passed)]
                rank = _Rank(subprocess.Popen(command, pass_fds=passed), RankChannel(steps, Ready), door)
            self._ranks.append(rank)
            threading.Thread(target=_watch, args=[rank, number, lost], name="ranks", daemon=True).start()
            with _unless_lost():
                rank.steps.say(Init(number, *terms, receives))
        return listener

    def endpoints(self) -> list[bytes]:
        """It waits until they have all loaded."""
        return [rank.endpoint.result() for rank in self._ranks]

    def change(self, released: tuple[MemoryTag, ...], checkpoint: "Checkpoint | None", source: str) -> None:
        """They have finished when `endpoints` returns."""
        change = Change(released, None, None)
        if checkpoint and isinstance(checkpoint.folder, str):
            change = Change(released, source, checkpoint.fingerprint())
        elif checkpoint:
            change.source = str(checkpoint.folder)
        for rank in self._ranks:
            rank.endpoint.result()
            rank.endpoint = Future()
            with _unless_lost():
                rank.steps.say(change)

    def lead(self, runner: StepRunner) -> StepRunner:
        return _Leading(runner, [rank.steps.socket for rank in self._ranks]) if self._ranks else runner

    def open_lines(self, held: int | None = None) -> "RankChannels":
        """Until the lines are closed, every rank holds a copy of the descriptor `held`."""
        lines = []
        for rank in self._ranks:
            ours, theirs = socket.socketpair()
            with theirs, _unless_lost():
                socket.send_fds(rank.door, [b"\0"], [theirs.fileno(), *([] if held is None else [held])])
            lines.append(RankChannel[Done](ours, Done))
        return RankChannels(lines)


class RankChannels:
    """One to each of the other ranks, for one thread at a time."""

    def __init__(self, lines: list[RankChannel[Done]]) -> None:
        self._lines = lines

    @contextmanager
    def calling(self, calls: Sequence[Call | None]) -> Iterator[list[Done]]:
        """The ranks work during the block. However that ends, the list then has all of their answers."""
        asked = [(line, call) for line, call in zip(self._lines, calls, strict=True) if call]
        answers: list[Done] = []
        with _unless_lost():
            for line, call in asked:
                line.say(call)
        try:
            yield answers
        finally:
            with _unless_lost():
                answers += [line.hear() for line, _ in asked]

    def __len__(self) -> int:
        return len(self._lines)

    def close(self) -> None:
        """It waits until each rank has closed its writer, which would otherwise undo the next connection's."""
        for line in self._lines:
            with line.socket, suppress(OSError):
                line.socket.shutdown(socket.SHUT_WR)
                line.socket.recv(1)

    def nudge(self) -> None:
        """It returns when every rank has shown that it runs."""
        with self.calling([Wake()] * len(self._lines)):
            pass


@dataclass
class _Leading:
    runner: StepRunner
    others: list[socket.socket]

    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        step = frame(Step(plan.without_histories(), hooks is not None))
        with _unless_lost():
            for other in self.others:
                other.sendall(step)
        return self.runner.launch(plan, hooks)


def _watch(rank: _Rank, number: int, lost: Callable[[BatonError], NoReturn]) -> None:
    with suppress(EOFError, ConnectionError):
        while not (begun := rank.steps.hear()).refusal:
            rank.endpoint.set_result(begun.endpoint)
        lost(BatonError(f"{begun.refusal} (rank {number})"))
    lost(process_ended(f"Rank {number}", rank.process.wait()))


@contextmanager
def _unless_lost() -> Iterator[None]:
    """A rank has died, and its watcher is ending this process. Nobody may take that for the end of a WRITE."""
    try:
        yield
    except (EOFError, ConnectionError):
        threading.Event().wait()
