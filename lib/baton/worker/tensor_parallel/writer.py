"""A KV WRITE under tensor parallelism. Every rank sends its own heads, and the WRITE ends when all have finished."""

from contextlib import closing

from baton.protocol.job import TransferPath
from baton.protocol.kv_cache_spec import KVCacheSpec, can_share
from baton.transfer.copy_ranges import KVPoolPair
from baton.transfer.descriptors import Descriptors
from baton.transfer.head_mapping import RankWriter
from baton.transfer.messages import Hello
from baton.transfer.transports.base import TransferError, Transport, Writer
from baton.transfer.transports.path_probe import slowest
from baton.worker.tensor_parallel.leader import RankChannels, RankLeader
from baton.worker.tensor_parallel.messages import ConnectPeer, DisconnectPeer, RankReply, WriteKV


def connect(
    transport: Transport, kv_spec: KVCacheSpec, pool_pages: int, channels: RankChannels, host: str, hello: Hello
) -> Writer:
    """Connect every rank to a decode worker. The returned writer owns `channels`."""
    pools = KVPoolPair(kv_spec.layer_page_bytes, pool_pages, hello.pool_pages)
    endpoints, own = [hello.endpoint, *hello.other_endpoints], None
    if len(endpoints) == kv_spec.world_size == hello.identity.kv_spec.world_size == 1:
        return transport.connect(host, hello.endpoint, hello.link)
    try:
        if len(endpoints) != hello.identity.kv_spec.world_size or not can_share(kv_spec.kv_heads, len(endpoints)):
            raise TransferError(f"its {len(endpoints)} endpoints do not fit its world_size and the KV heads")
        if kv_spec.state and kv_spec.state.groups % len(endpoints):
            raise TransferError(f"its {len(endpoints)} endpoints do not fit the groups of the recurrent state")
        with channels.calling([ConnectPeer(host, endpoints, hello.link, pools)] * len(channels)) as answers:
            own = RankWriter(transport, kv_spec, pools, 0, host, endpoints, hello.link)
        _check(answers)
    except TransferError:
        channels.close()
        if own:
            own.close()
        raise
    return _WorkerWriter(own, channels)


def disconnect(transport: Transport, ranks: RankLeader, link: str) -> None:
    """Close a link on every rank of the receiving worker, and return when all have closed it."""
    with closing(ranks.open_channels()) as channels, channels.calling([DisconnectPeer(link)] * len(channels)):
        transport.disconnect(link)


class _WorkerWriter:
    def __init__(self, own: RankWriter, channels: RankChannels) -> None:
        self.transport = own.transport
        self.path: TransferPath | None = None
        self._own, self._channels = own, channels

    def write(self, descriptors: Descriptors) -> None:
        with self._channels.calling([WriteKV(descriptors.tobytes())] * len(self._channels)) as answers:
            self._own.write(descriptors)
        _check(answers)
        self.path = slowest([self._own.path, *(each.path for each in answers)])

    def close(self) -> None:
        self._channels.close()
        self._own.close()


def _check(answers: list[RankReply]) -> None:
    for number, answer in enumerate(answers, 1):
        if answer.error is not None:
            raise TransferError(f"{answer.error} (rank {number})")
