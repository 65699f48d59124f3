"""Baton's NIXL transport against bare NIXL, in turn, between the same two pools in two processes.

Bare NIXL has every advantage: descriptors prepared beforehand, indices in arrays, no locks, and both sides spinning.
"""

import importlib
import mmap
import os
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.transfer.copy_ranges import KVPoolPair
from baton.transfer.descriptors import descriptors_of
from baton.transfer.transports.nixl import NixlTransport, installed_variant
from baton.utils.errors import BatonError
from baton.worker.core.kv_memory import HostMemory
from benchmarks.harness.process_pair import run_pair

LAYOUT = KVCacheSpec(layers=30, kv_heads=3, head_size=64, page_size=16, dtype="bfloat16")  # SmolLM2-135M's
PAGES = LAYOUT.pages_for(1536)
POOL_PAGES = 2 * PAGES
SILENCE_SECONDS = 120

# Every other page, shuffled: no two are adjacent, so nothing merges.
SOURCES, TARGETS = (2 * np.random.default_rng(seed).permutation(PAGES) for seed in (0, 1))

Rates = dict[str, list[float]]  # bytes a second, of "baton" and of "bare"


def compare(ucx_tls: str, repeats: int, turns: int) -> Rates:
    """Each figure is from the median of `turns` prompts, each sent as one WRITE for each layer."""
    if not (variant := installed_variant(None)):
        raise BatonError("NIXL is not installed. It comes with [cpu] and [cuda], on Linux.")
    sender = partial(_run_sender, variant, ucx_tls, repeats=repeats, turns=turns)
    rates: Rates = run_pair("bandwidth", partial(_run_target, variant, ucx_tls), sender, SILENCE_SECONDS)
    return rates


class _Side:
    """A pool, which both Baton's transport and a bare agent have registered."""

    def __init__(self, name: str, variant: str, ucx_tls: str) -> None:
        os.environ.update(UCX_TLS=ucx_tls, UCX_NET_DEVICES="lo")
        self.size = POOL_PAGES * LAYOUT.page_bytes
        mapping = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)  # as a worker's pool is
        self.pool = np.frombuffer(mapping, np.uint32).reshape(LAYOUT.layers, POOL_PAGES, -1)
        self.address = self.pool.ctypes.data
        memory = HostMemory(torch.frombuffer(mapping, dtype=torch.uint8))
        self.transport = NixlTransport(memory, variant, "ucx", receives=name == "target")

        self.nixl = nixl = importlib.import_module(f"{variant}._bindings")
        config = nixl.nixlAgentConfig()
        config.useProgThread = False
        self.agent = nixl.nixlAgent(name, config)
        self.agent.createBackend("UCX", {})
        self.agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(self.address, self.size, 0, "")]))

    def prepare(self, owner: str, address: int) -> Any:
        """A descriptor for each page of each layer."""
        size = LAYOUT.layer_page_bytes
        pages = [(page, size, 0) for page in range(address, address + self.size, size)]
        return self.agent.prepXferDlist(owner, self.nixl.nixlXferDList(self.nixl.DRAM_SEG, pages))


def _contents() -> Any:
    return np.arange(1, POOL_PAGES * LAYOUT.page_bytes // 4 + 1, dtype=np.uint32).reshape(LAYOUT.layers, POOL_PAGES, -1)


def _run_target(variant: str, ucx_tls: str, sender: Connection) -> None:
    side, expected = _Side("target", variant, ucx_tls), _contents()[:, SOURCES]
    sender.send((side.transport.endpoint(), side.agent.getLocalMD(), side.address))
    while True:
        side.pool[:, TARGETS, 0] = 0
        sender.send("ready")
        if sender.recv() == "bare":
            while not sender.poll():
                for _ in range(1000):
                    side.agent.getNotifs({})  # drives UCX
        sender.recv()
        if not np.array_equal(side.pool[:, TARGETS], expected):
            raise BatonError("The target's pages differ from those that were sent")


def _run_sender(variant: str, ucx_tls: str, target: Connection, report: Connection, repeats: int, turns: int) -> None:
    side = _Side("sender", variant, ucx_tls)
    side.pool[:] = _contents()
    endpoint, metadata, address = target.recv()
    senders = {"baton": _through_baton(side, endpoint), "bare": _bare(side, metadata, address)}
    target.recv()

    def seconds(name: str) -> float:
        target.send(name)
        start = time.perf_counter()
        senders[name]()
        elapsed = time.perf_counter() - start
        target.send("sent")
        target.recv()
        return elapsed

    for name in senders:
        seconds(name)  # connects, and touches the pages
    times = np.median([[[seconds(name) for name in senders] for _ in range(turns)] for _ in range(repeats)], axis=1)
    report.send(dict(zip(senders, (PAGES * LAYOUT.page_bytes / times.T).tolist(), strict=True)))
    time.sleep(SILENCE_SECONDS)  # until it is killed, since leaving would break the target's pipe


def _through_baton(side: _Side, endpoint: bytes) -> Callable[[], None]:
    writer = side.transport.connect("127.0.0.1", endpoint)
    pools, sources, targets = (
        KVPoolPair(LAYOUT.layer_page_bytes, POOL_PAGES, POOL_PAGES),
        SOURCES.tolist(),
        TARGETS.tolist(),
    )

    def send() -> None:
        for layer in range(LAYOUT.layers):
            writer.write(descriptors_of(pools.spans(range(layer, layer + 1), sources, targets)))

    return send


def _bare(side: _Side, metadata: bytes, address: int) -> Callable[[], None]:
    nixl, agent = side.nixl, side.agent
    ours, theirs = side.prepare(nixl.NIXL_INIT_AGENT, side.address), side.prepare(agent.loadRemoteMD(metadata), address)
    layers = [(np.stack([SOURCES, TARGETS]) + layer * POOL_PAGES).astype(np.int32) for layer in range(LAYOUT.layers)]

    def send() -> None:
        for sources, targets in layers:
            request = agent.makeXferReq(nixl.NIXL_WRITE, ours, sources, theirs, targets)
            status = agent.postXferReq(request)
            while status == nixl.NIXL_IN_PROG:
                status = agent.getXferStatus(request)
            agent.releaseXferReq(request)

    return send
