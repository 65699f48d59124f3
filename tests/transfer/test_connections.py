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
from baton.transfer.spans import Span
from baton.transfer.transports.base import TransferError
from baton.utils.sockets import listen
from baton_prefill import room_server
from tests.support.pool import TRANSPORTS, eventually
from tests.support.rooms import KV, LOOPBACK, Guest, Host, Wire, hand_over, whole_pool_join
from tests.support.tools import ROOT


@pytest.fixture
def host():
    with Host() as host:
        yield host


@pytest.fixture
def guest():
    with Guest() as guest:
        yield guest


@contextmanager
def holding_writes(guest):
    """Yield an event that is set once a WRITE has begun. None lands before the block ends."""
    begun, over, fill = threading.Event(), threading.Event(), guest.memory.fill

    def held(*arguments):
        begun.set()
        over.wait()
        fill(*arguments)

    guest.memory.fill = held
    try:
        yield begun
    finally:
        over.set()


def test_only_a_refusal_that_will_be_repeated_is_lasting(host, monkeypatch):
    def failure(address, **guest):
        with Guest(**guest) as guest:
            guest.join(address, 1)
            return guest.outcome()

    def out_of_reach(*_):
        raise TransferError("timed out")

    assert failure(host.address, token="wrong").lasting
    with socket.socket() as deaf:
        deaf.bind((LOOPBACK, 0))
        assert not failure(deaf.getsockname()).lasting
    monkeypatch.setattr(host.transport, "connect", out_of_reach)
    refusal = failure(host.address)
    assert "cannot reach" in refusal.message and not refusal.lasting


def test_a_host_that_never_answers_fails_the_room(guest, monkeypatch):
    monkeypatch.setattr("baton_decode.room_client.HELLO_SECONDS", 0.1)
    with listen(LOOPBACK, 0) as listener:
        join_id = guest.join(listener.getsockname(), 1)
        failure = guest.outcome()
    assert "does not answer" in failure.message and not failure.lasting
    eventually(lambda: join_id in guest.released)


def test_a_reset_frees_nothing_until_a_reconnect_is_refused(guest):
    with listen(LOOPBACK, 0) as listener:
        join_id = guest.join(listener.getsockname(), 1)
        with Wire(listener.accept()[0]) as wire:
            wire.receive(Hello)
            wire.send(Welcome())
            wire.receive(Join)
            wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert guest.outcome().code == "worker_lost"
        listener.accept()[0].close()  # To hang up without an answer proves nothing either.
    closed = time.monotonic()
    eventually(lambda: join_id in guest.released)
    assert join_id in guest.quarantined and time.monotonic() - closed > SETTLE_SECONDS


def test_the_hello_of_an_abandoned_connection_does_not_end_a_newer_one(host, guest):
    with Wire.to(host.address) as old, Wire.to(host.address) as new:
        new.send(guest.hello(attempt=2))
        new.receive(Welcome)
        old.send(guest.hello(attempt=1))
        assert old.rest() == b""
        host.offer(7)
        new.send(whole_pool_join(0, 7))
        new.receive(Committed)


def test_a_reconnect_gets_no_answer_while_a_write_is_in_flight_and_is_not_kept_for_ever(host, guest, monkeypatch):
    with Wire.to(host.address) as first, Wire.to(host.address) as second, Wire.to(host.address) as third:
        first.send(guest.hello(attempt=1))
        first.receive(Welcome)
        with holding_writes(guest) as begun:
            host.offer(7)
            first.send(whole_pool_join(0, 7))
            assert begun.wait(20)
            with monkeypatch.context() as patch:
                patch.setattr(room_server, "HELLO_SECONDS", PING_SECONDS)
                second.send(guest.hello(attempt=2))
                assert second.rest() == b""
            third.send(guest.hello(attempt=3))
            assert not host.released
        third.receive(Welcome)
        assert host.released == {0} and guest.memory.bytes == KV


def test_a_guest_may_know_one_host_by_two_addresses(host, guest):
    guest.join(host.address, 1)
    hand_over(host, guest, ("localhost", host.address[1]))
    host.offer(1)
    assert guest.outcome().bytes == len(KV)


def test_unauthenticated_are_bounded_and_a_guest_that_is_in_is_served_meanwhile(host, guest, monkeypatch):
    monkeypatch.setattr(room_server, "MAX_UNAUTHENTICATED", 3)
    hand_over(host, guest)
    with ExitStack() as wires:
        *admitted, last = [wires.enter_context(Wire.to(host.address)) for _ in range(4)]
        assert last.rest() == b""
        hand_over(host, guest)
        admitted[0].send(guest.hello(token="wrong"))
        admitted[0].receive(Refused)


@pytest.mark.skipif("nixl" not in TRANSPORTS, reason="needs NIXL")
def test_a_host_drops_the_nixl_agent_of_a_guest_that_has_left():
    with Host("nixl") as host, Guest("nixl") as guest:
        agent, nixl = host.transport._agent, host.transport._nixl
        name = agent.loadRemoteMD(msgspec.msgpack.decode(guest.transport.endpoint())["metadata"])

        def known():
            return agent.checkRemoteMD(name, nixl.nixlXferDList(nixl.DRAM_SEG)) == nixl.NIXL_SUCCESS

        for room in range(3):
            with Wire.to(host.address) as wire:
                host.offer(room)
                wire.send(guest.hello(), whole_pool_join(0, room))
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
@pytest.mark.parametrize(("staying", "restarted"), [("host", "guest"), ("guest", "host")])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_peer_that_is_killed_and_restarted_many_times_leaks_nothing(transport, staying, restarted):
    with listen(LOOPBACK, 0) as listener:
        port = listener.getsockname()[1]

    def restart(rooms):
        for room in rooms:
            with running(restarted, transport, port) as peer:
                for process in (survivor, peer):
                    print(room, file=process.stdin, flush=True)
                assert survivor.stdout.readline() == peer.stdout.readline() == "HandedOver True 0\n"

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
    with running("host", "tcp", port) as host, running("guest", "tcp", port) as guest:
        for process in (host, guest):
            print(1, file=process.stdin, flush=True)
        assert host.stdout.readline() == guest.stdout.readline() == "HandedOver True 0\n"
        for process in (guest, host):  # so the host's WRITE finds the guest stopped
            print(2, file=process.stdin, flush=True)
            time.sleep(0.5)
            process.send_signal(signal.SIGSTOP)
        time.sleep(11)
        for process in (host, guest):
            process.send_signal(signal.SIGCONT)
            time.sleep(0.7)
        assert host.stdout.readline() == guest.stdout.readline() == "HandedOver True 0\n"


def test_tcp_bytes_that_a_proxy_delivers_after_the_hosts_death_land_nowhere(host, guest):
    with listen(LOOPBACK, 0) as listener:
        join_id = guest.join(listener.getsockname(), 1)
        with Wire(listener.accept()[0]) as wire:
            hello = wire.receive(Hello)
            late = host.transport.connect(LOOPBACK, hello.endpoint, hello.link)
            wire.send(Welcome())
            wire.receive(Join)
    assert guest.outcome().code == "worker_lost"
    eventually(lambda: join_id in guest.released, 5)
    with pytest.raises(TransferError):
        late.write([Span(0, 0, len(KV))])
    assert not any(guest.memory.bytes)
    hand_over(host, guest)
