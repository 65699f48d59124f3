"""The room protocol's connections, as they break, come late and are made again."""

import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import msgspec
import psutil
import pytest

from baton.transfer.messages import PING_SECONDS, Committed, Hello, Join, Refused, Welcome
from baton.transfer.receiver import SETTLE_SECONDS
from baton.transfer.transports.base import TransferError
from baton.utils.sockets import listen
from baton_prefill import bootstrap_server
from tests.support.pool import TRANSPORTS, eventually
from tests.support.rooms import KV, LOOPBACK, ReceiverEnd, SenderEnd, Wire, hand_over, one_range, whole_pool_join
from tests.support.tools import ROOT


@pytest.fixture
def sender():
    with SenderEnd() as sender:
        yield sender


@pytest.fixture
def receiver():
    with ReceiverEnd() as receiver:
        yield receiver


@contextmanager
def holding_writes(receiver):
    """Yield an event that is set once a WRITE has begun. None lands before the block ends."""
    begun, over, fill = threading.Event(), threading.Event(), receiver.memory.fill

    def held(*arguments):
        begun.set()
        over.wait()
        fill(*arguments)

    receiver.memory.fill = held
    try:
        yield begun
    finally:
        over.set()


def test_only_a_refusal_that_will_be_repeated_is_lasting(sender, monkeypatch):
    def failure(address, **receiver):
        with ReceiverEnd(**receiver) as receiver:
            receiver.join(address, 1)
            return receiver.outcome()

    def out_of_reach(*_):
        raise TransferError("timed out")

    assert failure(sender.address, token="wrong").lasting
    with socket.socket() as deaf:
        deaf.bind((LOOPBACK, 0))
        assert not failure(deaf.getsockname()).lasting
    monkeypatch.setattr(sender.transport, "connect", out_of_reach)
    refusal = failure(sender.address)
    assert "cannot reach" in refusal.message and not refusal.lasting


def test_a_sender_that_never_answers_fails_the_room(receiver, monkeypatch):
    monkeypatch.setattr("baton_decode.bootstrap_client.HELLO_SECONDS", 0.1)
    with listen(LOOPBACK, 0) as listener:
        join_id = receiver.join(listener.getsockname(), 1)
        failure = receiver.outcome()
    assert "does not answer" in failure.message and not failure.lasting
    eventually(lambda: join_id in receiver.released)


def test_a_reset_frees_nothing_until_a_reconnect_is_refused(receiver):
    with listen(LOOPBACK, 0) as listener:
        join_id = receiver.join(listener.getsockname(), 1)
        with Wire(listener.accept()[0]) as wire:
            wire.receive(Hello)
            wire.send(Welcome())
            wire.receive(Join)
            wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert receiver.outcome().code == "worker_lost"
        listener.accept()[0].close()  # To hang up without an answer proves nothing either.
    closed = time.monotonic()
    eventually(lambda: join_id in receiver.released)
    assert join_id in receiver.quarantined and time.monotonic() - closed > SETTLE_SECONDS


def test_the_hello_of_an_abandoned_connection_does_not_end_a_newer_one(sender, receiver):
    with Wire.to(sender.address) as old, Wire.to(sender.address) as new:
        new.send(receiver.hello(attempt=2))
        new.receive(Welcome)
        old.send(receiver.hello(attempt=1))
        assert old.rest() == b""
        sender.offer(7)
        new.send(whole_pool_join(0, 7))
        new.receive(Committed)


def test_a_reconnect_gets_no_answer_while_a_write_is_in_flight_and_is_not_kept_for_ever(sender, receiver, monkeypatch):
    with Wire.to(sender.address) as first, Wire.to(sender.address) as second, Wire.to(sender.address) as third:
        first.send(receiver.hello(attempt=1))
        first.receive(Welcome)
        with holding_writes(receiver) as begun:
            sender.offer(7)
            first.send(whole_pool_join(0, 7))
            assert begun.wait(20)
            with monkeypatch.context() as patch:
                patch.setattr(bootstrap_server, "HELLO_SECONDS", PING_SECONDS)
                second.send(receiver.hello(attempt=2))
                assert second.rest() == b""
            third.send(receiver.hello(attempt=3))
            assert not sender.released
        third.receive(Welcome)
        assert sender.released == {0} and receiver.memory.bytes == KV


def test_a_receiver_may_know_one_sender_by_two_addresses(sender, receiver):
    receiver.join(sender.address, 1)
    hand_over(sender, receiver, ("localhost", sender.address[1]))
    sender.offer(1)
    assert receiver.outcome().bytes == len(KV)


def test_unauthenticated_connections_are_bounded_and_a_receiver_that_is_in_is_served_meanwhile(
    sender, receiver, monkeypatch
):
    monkeypatch.setattr(bootstrap_server, "MAX_UNAUTHENTICATED", 3)
    hand_over(sender, receiver)
    with ExitStack() as wires:
        *admitted, last = [wires.enter_context(Wire.to(sender.address)) for _ in range(4)]
        assert last.rest() == b""
        hand_over(sender, receiver)
        admitted[0].send(receiver.hello(token="wrong"))
        admitted[0].receive(Refused)


@pytest.mark.skipif("nixl" not in TRANSPORTS, reason="needs NIXL")
def test_a_sender_drops_the_nixl_agent_of_a_receiver_that_has_left():
    with SenderEnd("nixl") as sender, ReceiverEnd("nixl") as receiver:
        agent, nixl = sender.transport.agent._agent, sender.transport.agent.bindings
        name = agent.loadRemoteMD(msgspec.msgpack.decode(receiver.transport.endpoint())["metadata"])

        def known():
            return agent.checkRemoteMD(name, nixl.nixlXferDList(nixl.DRAM_SEG)) == nixl.NIXL_SUCCESS

        for room in range(3):
            with Wire.to(sender.address) as wire:
                sender.offer(room)
                wire.send(receiver.hello(), whole_pool_join(0, room))
                wire.receive(Welcome)
                wire.receive(Committed)
                assert known()
            eventually(lambda: not known())


@contextmanager
def running(side, transport, port):
    command = [sys.executable, "-m", "tests.support.rooms", side, transport, str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(("staying", "restarted"), [("sender", "receiver"), ("receiver", "sender")])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_peer_that_is_killed_and_restarted_many_times_leaks_nothing(transport, staying, restarted):
    with listen(LOOPBACK, 0) as listener:
        port = listener.getsockname()[1]

    def restart(rooms):
        for room in rooms:
            with running(restarted, transport, port) as peer:
                for process in (survivor, peer):
                    print(room, file=process.stdin, flush=True)
                assert survivor.stdout.readline() == peer.stdout.readline() == "KVTransferred True 0\n"

    with running(staying, transport, port) as survivor:
        process = psutil.Process(survivor.pid)
        restart(range(2))
        time.sleep(2 * PING_SECONDS)
        threads, descriptors, memory = process.num_threads(), process.num_fds(), process.memory_info().rss
        restart(range(2, 12))
        eventually(lambda: process.num_threads() <= threads and process.num_fds() <= descriptors, 5)
        assert process.memory_info().rss - memory < 256 << 10


@pytest.mark.slow
def test_a_pause_of_the_machine_with_a_write_in_flight_fails_no_room():
    with listen(LOOPBACK, 0) as listener:
        port = listener.getsockname()[1]
    with running("sender", "tcp", port) as sender, running("receiver", "tcp", port) as receiver:
        for process in (sender, receiver):
            print(1, file=process.stdin, flush=True)
        assert sender.stdout.readline() == receiver.stdout.readline() == "KVTransferred True 0\n"
        for process in (receiver, sender):  # so the sender's WRITE finds the receiver stopped
            print(2, file=process.stdin, flush=True)
            time.sleep(0.5)
            process.send_signal(signal.SIGSTOP)
        time.sleep(11)
        for process in (sender, receiver):
            process.send_signal(signal.SIGCONT)
            time.sleep(0.7)
        assert sender.stdout.readline() == receiver.stdout.readline() == "KVTransferred True 0\n"


def test_tcp_bytes_that_a_proxy_delivers_after_the_senders_death_land_nowhere(sender, receiver):
    with listen(LOOPBACK, 0) as listener:
        join_id = receiver.join(listener.getsockname(), 1)
        with Wire(listener.accept()[0]) as wire:
            hello = wire.receive(Hello)
            late = sender.transport.connect(LOOPBACK, hello.endpoint, hello.link)
            wire.send(Welcome())
            wire.receive(Join)
    assert receiver.outcome().code == "worker_lost"
    eventually(lambda: join_id in receiver.released, 5)
    with pytest.raises(TransferError):
        late.write(one_range(0, 0, len(KV)))
    assert not any(receiver.memory.bytes)
    hand_over(sender, receiver)
