"""The same tests for every transport, on host memory and on a GPU's."""

import socket
import time

import msgspec
import pytest
import torch

from baton.config.settings import WorkerSettings
from baton.transfer.copy_ranges import KVPoolPair
from baton.transfer.descriptors import descriptors_of
from baton.transfer.transports.base import TransferError
from baton.utils.errors import BatonError
from baton.utils.sockets import listen
from baton.worker.core.kv_memory import memory_of
from baton.worker.core.transfer_setup import open_transport
from tests.support.pool import TRANSPORTS
from tests.support.rooms import Wire, one_range

PAGE_BYTES = 12288
on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


def transport(name, pool, receives=False):
    opened = open_transport(WorkerSettings(model="", transport=name), pool, receives)
    assert name == "auto" or opened.names == (name,)
    return opened


def random_pool(pages, device="cpu"):
    generator = torch.Generator().manual_seed(pages)
    return torch.randint(256, (4, pages, PAGE_BYTES), dtype=torch.uint8, generator=generator).to(device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])
@pytest.mark.parametrize("name", [*TRANSPORTS, "auto"])
def test_a_write_has_landed_when_it_returns_and_touches_nothing_else(name, device, monkeypatch):
    monkeypatch.setattr("baton.transfer.transports.nixl_agent.MAX_REQUEST_DESCRIPTORS", 3)  # a WRITE has 4 or 8
    source, target = random_pool(300, device), random_pool(400, device)
    sender, receiver = transport(name, source), transport(name, target, True)
    writer = sender.connect("127.0.0.1", receiver.endpoint())
    sources, targets = [*range(200), 299, 250, 251], [*range(100, 300), 0, 399, 7]
    expected = target.clone()
    for layers in (range(1), range(2, 4)):
        writer.write(descriptors_of(KVPoolPair(PAGE_BYTES, 300, 400).spans(layers, sources, targets)))
        for layer in layers:
            expected[layer, targets] = source[layer, sources]
        assert torch.equal(target, expected)
    writer.close()


@pytest.mark.parametrize("name", [*TRANSPORTS, "auto"])
def test_a_write_beyond_the_pool_fails_and_a_new_connection_works(name):
    source, target = random_pool(2), random_pool(3)
    sender, receiver, before = transport(name, source), transport(name, target, True), target.clone()
    writer = sender.connect("127.0.0.1", receiver.endpoint())
    with pytest.raises(TransferError):
        writer.write(one_range(0, target.numel() - 1, 2))
    writer.close()
    assert torch.equal(target, before)
    sender.connect("127.0.0.1", receiver.endpoint()).write(one_range(0, 0, PAGE_BYTES))
    assert torch.equal(target[0, 0], source[0, 0])


@pytest.mark.parametrize("name", [*TRANSPORTS, "auto"])
def test_a_garbled_endpoint_is_a_transfer_error(name):
    with pytest.raises(TransferError):
        transport(name, random_pool(1)).connect("127.0.0.1", b"\xc1")


@pytest.mark.parametrize("interrupted", [False, True])
def test_tcp_moves_more_ranges_than_one_system_call_takes(interrupted, monkeypatch):
    if interrupted:  # A signal can end a call within any range.
        send, receive = socket.socket.sendmsg, socket.socket.recvmsg_into
        monkeypatch.setattr(
            socket.socket,
            "sendmsg",
            lambda own, pieces: send(own, [*pieces[:99], pieces[99][:3]] if pieces[99:] else pieces),
        )
        monkeypatch.setattr(socket.socket, "recvmsg_into", lambda own, pieces, *_: receive(own, pieces))
    source, target, pages = random_pool(1).view(-1, 16), torch.zeros(3072, 16, dtype=torch.uint8), range(3072)
    receiver = transport("tcp", target, True)
    writer = transport("tcp", source).connect("127.0.0.1", receiver.endpoint())
    writer.write(descriptors_of(KVPoolPair(16, 3072, 3072).spans(range(1), pages, pages[::-1])))
    assert torch.equal(target, source.flip(0))


def test_tcp_takes_no_write_without_the_endpoints_key():
    target = random_pool(3)
    receiver, before = transport("tcp", target, True), target.clone()
    endpoint = msgspec.msgpack.encode(msgspec.msgpack.decode(receiver.endpoint()) | {"key": bytes(32)})
    with pytest.raises(TransferError):
        transport("tcp", random_pool(2)).connect("127.0.0.1", endpoint).write(one_range(0, 0, PAGE_BYTES))
    assert torch.equal(target, before)


def test_tcp_sends_nothing_to_a_stranger_and_does_not_wait_for_one_that_trickles(monkeypatch):
    monkeypatch.setattr("baton.transfer.transports.tcp.HELLO_SECONDS", 0.2)
    receiver = transport("tcp", random_pool(3), True)
    address = "127.0.0.1", msgspec.msgpack.decode(receiver.endpoint())["port"]
    with Wire.to(address) as wrong, Wire.to(address) as slow:
        wrong.socket.sendall(bytes(64))
        assert wrong.rest() == b""
        with pytest.raises(ConnectionError):
            for _ in range(60):
                slow.socket.sendall(b"\0")
                time.sleep(0.05)


def test_tcp_shuts_only_the_link_that_is_named():
    target = torch.zeros(PAGE_BYTES, dtype=torch.uint8)
    sender, receiver = transport("tcp", random_pool(2)), transport("tcp", target, True)
    ended, other = (sender.connect("127.0.0.1", receiver.endpoint(), link) for link in ("ended", "other"))
    receiver.disconnect("ended")
    with pytest.raises(TransferError):
        ended.write(one_range(0, 0, PAGE_BYTES))
    assert not target.any()
    other.write(one_range(0, 0, PAGE_BYTES))
    assert target.any()


def test_without_nixl_auto_is_tcp_and_nixl_is_refused(monkeypatch):
    monkeypatch.setattr("baton.worker.core.transfer_setup.installed_variant", lambda _: None)
    assert open_transport(WorkerSettings(model=""), random_pool(1), True).names == ("tcp",)
    with pytest.raises(BatonError, match="NIXL is not installed"):
        transport("nixl", random_pool(1))


def test_an_earlier_tcp_connection_cannot_write_to_the_pool_that_takes_the_place_of_its_own():
    receiver, successor = transport("tcp", random_pool(3), True), torch.zeros(PAGE_BYTES, dtype=torch.uint8)
    writer = transport("tcp", random_pool(2)).connect("127.0.0.1", receiver.endpoint())
    writer.write(one_range(0, 0, PAGE_BYTES))
    receiver.detach()
    receiver.attach(memory_of(successor))
    with pytest.raises(TransferError):
        writer.write(one_range(0, 0, PAGE_BYTES))
    assert not successor.any()


@pytest.mark.skipif("nixl" not in TRANSPORTS, reason="needs NIXL")
def test_other_tcp_traffic_during_a_write_is_not_taken_for_its_path():
    receiver = transport("nixl", random_pool(3), True)
    writer = transport("nixl", random_pool(2)).connect("127.0.0.1", receiver.endpoint())
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()) as other:
        post, (reader, _) = writer._post, listener.accept()

        def post_beside_other_traffic(descriptors):
            for _ in range(8):
                other.sendall(bytes(PAGE_BYTES))
                reader.recv(PAGE_BYTES, socket.MSG_WAITALL)
            return post(descriptors)

        writer._post = post_beside_other_traffic
        with reader:
            writer.write(one_range(0, 0, 4 * PAGE_BYTES))
    assert writer.path == "shared-memory"
