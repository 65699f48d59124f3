"""Baton's TCP transport with staging against a bare socket, in turn, between the same two processes on loopback.

Baton sends scattered pages from the device, as one WRITE for each layer. The bare socket sends as many bytes from one
array in host memory to another, in one call.
"""

import socket
import statistics
import time
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import torch

from baton.transfer.copy_ranges import KVPoolPair
from baton.transfer.descriptors import descriptors_of
from baton.transfer.transports.tcp import TcpTransport
from baton.utils.errors import BatonError
from baton.utils.framing import receive_into
from baton.utils.sockets import listen
from baton.worker.core.kv_memory import StagedMemory
from benchmarks.harness.process_pair import run_pair
from benchmarks.transfer.descriptors import LLAMA_8B, scattered_pages

LOOPBACK = "127.0.0.1"
SILENCE_SECONDS = 60


def compare(device: str, tokens: int = 8192, turns: int = 3) -> dict[str, float]:
    """The median bytes a second of "baton" and of "bare". On a CPU the staging runs too, which a worker skips."""
    sides = partial(_run_target, device, tokens), partial(_run_sender, device, tokens, turns=turns)
    rates: dict[str, float] = run_pair("staging", *sides, SILENCE_SECONDS)
    return rates


class _Side:
    def __init__(self, device: str, tokens: int) -> None:
        torch.set_num_threads(1)
        pages = LLAMA_8B.pages_for(tokens)
        self.sources, self.targets = scattered_pages(pages, 0), scattered_pages(pages, 1)
        self.pools = KVPoolPair(LLAMA_8B.layer_page_bytes, 2 * pages, 2 * pages)
        shape = LLAMA_8B.layers, 2 * pages, LLAMA_8B.layer_page_bytes // 8
        self.pool = torch.zeros(shape, dtype=torch.int64, device=device)
        self.transport = TcpTransport(StagedMemory(self.pool), lambda: listen(LOOPBACK, 0))
        self.bare = np.ones(pages * LLAMA_8B.page_bytes, np.uint8).data

    def contents(self, layer: int) -> torch.Tensor:
        """Of the prompt's pages. No two words of a prompt are equal."""
        words = len(self.sources) * self.pool.shape[2]
        return torch.arange(layer * words + 1, (layer + 1) * words + 1, device=self.pool.device).view(
            len(self.sources), -1
        )

    def synchronize(self) -> None:
        if self.pool.is_cuda:
            torch.cuda.synchronize()


def _run_target(device: str, tokens: int, sender: Connection) -> None:
    side, listener = _Side(device, tokens), listen(LOOPBACK, 0)
    listener.setblocking(True)
    sender.send((side.transport.endpoint(), listener.getsockname()))
    connection, _ = listener.accept()
    while True:
        side.pool.zero_()
        side.synchronize()
        sender.send("ready")
        sender.recv()
        if not all(torch.equal(pages[side.targets], side.contents(layer)) for layer, pages in enumerate(side.pool)):
            raise BatonError("The target's pages differ from those that were sent")
        sender.send("checked")
        receive_into(connection, side.bare)
        connection.sendall(b"\1")


def _run_sender(device: str, tokens: int, target: Connection, report: Connection, turns: int) -> None:
    side = _Side(device, tokens)
    for layer, pages in enumerate(side.pool):
        pages[side.sources] = side.contents(layer)
    side.synchronize()
    endpoint, address = target.recv()
    writer, connection = side.transport.connect(LOOPBACK, endpoint), socket.create_connection(address)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    seconds: dict[str, list[float]] = {"baton": [], "bare": []}
    for _ in range(turns + 1):  # The first turn allocates buffers and loads kernels.
        target.recv()
        began = time.perf_counter()
        for layer in range(LLAMA_8B.layers):
            writer.write(descriptors_of(side.pools.spans(range(layer, layer + 1), side.sources, side.targets)))
        seconds["baton"].append(time.perf_counter() - began)
        target.send("sent")
        target.recv()
        began = time.perf_counter()
        connection.sendall(side.bare)
        receive_into(connection, memoryview(bytearray(1)))
        seconds["bare"].append(time.perf_counter() - began)
    report.send({name: len(side.bare) / statistics.median(times[1:]) for name, times in seconds.items()})
    time.sleep(SILENCE_SECONDS)  # until it is killed, since leaving would break the target's pipe
