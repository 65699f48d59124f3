"""A WRITE of a whole worker: every rank sends its own heads, and it has ended only when they all have."""

from contextlib import closing

from baton.protocol.job import TransferPath
from baton.protocol.kv_cache_spec import KVCacheSpec, can_share
from baton.transfer.heads import RankWriter, slowest
from baton.transfer.messages import Hello
from baton.transfer.spans import Span
from baton.transfer.transports.base import TransferError, Transport, Writer
from baton.worker.ranks.leader import RankChannels, RankLeader
from baton.worker.ranks.messages import Connect, Disconnect, Done, Write


def connect(transport: Transport, layout: KVCacheSpec, lines: RankChannels, host: str, hello: Hello) -> Writer:
    """It takes the lines over."""
    endpoints, own = [hello.endpoint, *hello.other_endpoints], None
    if len(endpoints) == layout.world_size == hello.identity.layout.world_size == 1:
        return transport.connect(host, hello.endpoint, hello.link)
    try:
        if len(endpoints) != hello.identity.layout.world_size or not can_share(layout.kv_heads, len(endpoints)):
            raise TransferError(f"its {len(endpoints)} endpoints do not fit its world_size and the KV heads")
        with lines.calling([Connect(host, endpoints, hello.link)] * len(lines)) as answers:
            own = RankWriter(transport, layout, 0, host, endpoints, hello.link)
        _check(answers)
    except TransferError:
        lines.close()
        if own:
            own.close()
        raise
    return _WorkerWriter(own, lines)


def disconnect(transport: Transport, ranks: RankLeader, link: str) -> None:
    """On the target. It returns when every rank has."""
    with closing(ranks.open_lines()) as lines, lines.calling([Disconnect(link)] * len(lines)):
        transport.disconnect(link)


class _WorkerWriter:
    def __init__(self, own: RankWriter, lines: RankChannels) -> None:
        self.transport = own.transport
        self.path: TransferPath | None = None
        self._own, self._lines = own, lines

    def write(self, spans: list[Span]) -> None:
        with self._lines.calling([Write(spans)] * len(self._lines)) as answers:
            self._own.write(spans)
        _check(answers)
        self.path = slowest([self._own.path, *(each.path for each in answers)])

    def close(self) -> None:
        self._lines.close()
        self._own.close()


def _check(answers: list[Done]) -> None:
    for number, answer in enumerate(answers, 1):
        if answer.error is not None:
            raise TransferError(f"{answer.error} (rank {number})")
