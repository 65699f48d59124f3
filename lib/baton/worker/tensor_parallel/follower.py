"""A rank other than 0. It loads its shard, runs the leader's steps and serves its RPC channels."""

import socket
from contextlib import ExitStack, suppress
from typing import NoReturn

import torch

from baton.config.settings import WorkerSettings
from baton.engine.loader import ModelLoader
from baton.engine.plan import LayerHooks
from baton.store.weights.checkpoint import Checkpoint
from baton.store.weights.source import open_for_worker
from baton.transfer.descriptors import descriptors_from_bytes
from baton.transfer.head_mapping import RankWriter
from baton.transfer.transports.base import TransferError
from baton.utils.errors import BatonError
from baton.worker.core.memory import MemoryManager
from baton.worker.core.transfer_setup import open_transport
from baton.worker.tensor_parallel.messages import (
    ApplyMemoryState,
    ConnectPeer,
    DisconnectPeer,
    ExecuteStep,
    GatherPages,
    InitRank,
    RankCall,
    RankChannel,
    RankReady,
    RankReply,
    ScatterPages,
    WriteKV,
)


class RankFollower:
    def __init__(self, init: InitRank, settings: WorkerSettings) -> None:
        self._settings, self._rank, self._receives = settings, init.rank, init.receives
        checkpoint = self._open(settings.model, init.fingerprint)
        loader = ModelLoader(settings, checkpoint, init.rank)
        runner = self._runner = loader.load(init.rendezvous_port)
        self._transport = None if init.receives is None else open_transport(settings, runner.memory, init.receives)
        self._memory = MemoryManager(loader, runner, self._transport)

    @property
    def endpoint(self) -> bytes:
        return self._transport.endpoint() if self._transport and self._receives and len(self._runner.pool) else b""

    def follow(self, steps: RankChannel[ExecuteStep | ApplyMemoryState]) -> NoReturn:
        while True:
            if isinstance(step := steps.receive(), ExecuteStep):
                # With hooks, it joins the barrier that the leader enters after each layer.
                self._runner.launch(step.plan, LayerHooks() if step.has_hooks else None)
                continue
            try:
                self._memory.change(step.released, self._open(step.source, step.fingerprint) if step.source else None)
                steps.send(RankReady(self.endpoint))
            except BatonError as error:
                steps.send(RankReady(refusal=str(error)))

    def _open(self, source: str, fingerprint: str | None) -> Checkpoint:
        checkpoint = open_for_worker(self._settings, source, tokenizer=False)
        if fingerprint and checkpoint.fingerprint() != fingerprint:
            raise BatonError(f"{checkpoint.folder} was replaced while this worker loaded it")
        return checkpoint

    def serve(self, connection: socket.socket) -> None:
        """Answers calls until the leader closes the channel."""
        if self._runner.pool.is_cuda:
            torch.cuda.set_device(self._runner.pool.device)
        channel, kv_spec = RankChannel[RankCall](connection, RankCall), self._runner.kv_spec
        with connection, ExitStack() as writers, suppress(EOFError):
            while True:
                done = RankReply()
                try:
                    match channel.receive():
                        case ConnectPeer(host, endpoints, link, pools):
                            assert self._transport
                            writer = RankWriter(self._transport, kv_spec, pools, self._rank, host, endpoints, link)
                            writers.callback(writer.close)
                        case DisconnectPeer(link):
                            assert self._transport
                            self._transport.disconnect(link)
                        case WriteKV(descriptors):
                            writer.write(descriptors_from_bytes(descriptors))
                            done.path = writer.path
                        case GatherPages(pages):
                            chunk = bytearray(len(pages) * kv_spec.of_rank(self._rank).page_bytes)
                            self._memory.chunks.gather(pages, memoryview(chunk))
                            done.content = bytes(chunk)
                        case ScatterPages(layer, blocks):
                            self._memory.chunks.scatter(
                                layer, [(memoryview(bytearray(b)), skip, to) for b, skip, to in blocks]
                            )
                except TransferError as error:
                    done.error = str(error)
                channel.send(done)
