"""Arbitrary bytes and absurd messages, at the room protocol's parser and at each of its real sockets."""

import math
import socket
import tracemalloc
from contextlib import suppress

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from baton.protocol.job import Failed, KVTransferred
from baton.transfer.messages import (
    MAX_HELLO_BYTES,
    MAX_MESSAGE_BYTES,
    Abort,
    Aborted,
    Committed,
    Hello,
    Join,
    PeerIdentity,
    Ping,
    ReceiverMessage,
    Refused,
    SenderMessage,
    Welcome,
    WriteFailed,
)
from baton.utils.framing import MAX_FRAME_BYTES, FrameReader, ProtocolError, frame
from baton.utils.sockets import listen
from tests.support.pool import eventually
from tests.support.rooms import (
    KV,
    KV_SPEC,
    LOOPBACK,
    PAGES,
    Memory,
    ReceiverEnd,
    SenderEnd,
    Wire,
    hand_over,
    whole_pool_join,
)

ROOM = 7
HELLO = Hello(
    name="d",
    token="t",
    identity=PeerIdentity(fingerprint="f", transports=("tcp",), kv_spec=KV_SPEC),
    pool_pages=1,
    endpoint=b"",
)
FROM_RECEIVERS = [whole_pool_join(0, ROOM), whole_pool_join(1, ROOM + 1), Abort(0), Ping()]
FROM_SENDERS = [Committed(0, KVTransferred("tcp", 1, 1)), Aborted(0, Failed("overloaded", "")), WriteFailed(), Ping()]
ANSWERS = [Welcome(), Refused("no")]

edges = st.sampled_from([-(2**63), -1, 0, 1, PAGES - 1, PAGES, 2**31, 2**64 - 1])
absurd = st.one_of(
    edges,
    st.sampled_from([None, True, math.nan, math.inf, -math.inf, -1.0, 1e308, "", "\0", b"", {}, [[]]]),
    st.lists(edges | st.integers(0, PAGES), max_size=PAGES + 1),
    st.lists(st.integers(0, PAGES - 1), min_size=PAGES, max_size=PAGES),
)


def framed(body):
    return len(body).to_bytes(4) + body


@st.composite
def with_an_absurd_field(draw, message, but=()):
    fields = inner = msgspec.msgpack.decode(msgspec.msgpack.encode(message))
    name = draw(st.sampled_from([name for name in fields if name not in but]))
    while isinstance(inner[name], dict) and draw(st.booleans()):
        inner, name = inner[name], draw(st.sampled_from(list(inner[name])))
    inner[name] = draw(absurd)
    return frame(fields)


@st.composite
def with_changed_bytes(draw, message):
    body = bytearray(msgspec.msgpack.encode(message))
    start = draw(st.integers(0, len(body) - 1))
    body[start : start + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return framed(body)


def streams_of(messages):
    known = st.sampled_from(messages)
    spoiled = [known.flatmap(with_an_absurd_field), known.flatmap(with_changed_bytes)]
    pieces = st.one_of(known.map(frame), *spoiled, st.binary().map(framed), st.binary())
    return st.lists(pieces, min_size=1, max_size=5).map(b"".join)


DEEP = framed(b"\x82\xa1x" + b"\x91" * 100_000 + b"\x00\xa4type\xa4Ping")
HOLLOW = framed(b"\x82\xa4type\xa4Join\xa5pages\xdd\xff\xff\xff\xff")  # it claims four billion pages
quick = settings(max_examples=60)


@pytest.fixture(scope="module")
def sender():
    with SenderEnd() as sender:
        yield sender


@pytest.fixture(scope="module")
def receiver():
    with ReceiverEnd() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def target():
    """The pool that a badly behaved receiver names, so that the good one's stays its own."""
    with ReceiverEnd() as receiver:
        yield receiver


def say(wire, stream):
    """Send it, and return once the other end has dealt with it and hung up."""
    with suppress(OSError):
        wire.socket.sendall(stream)
        wire.socket.shutdown(socket.SHUT_WR)
    return wire.rest()


@settings(max_examples=300)
@given(streams_of([HELLO, *FROM_RECEIVERS, *FROM_SENDERS, *ANSWERS]))
@example(DEEP)
@example(HOLLOW)
def test_the_parser_gives_a_message_or_its_own_error_in_little_memory(stream):
    for kinds in (Hello, ReceiverMessage, SenderMessage, Welcome | Refused):
        reader, (ours, theirs) = FrameReader(kinds, MAX_HELLO_BYTES), socket.socketpair()
        with ours, theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_HELLO_BYTES)
            theirs.sendall(stream)
            theirs.close()
            tracemalloc.start()
            try:
                with pytest.raises((ProtocolError, EOFError)):
                    while True:
                        assert isinstance(reader.receive(ours), kinds)
                assert tracemalloc.get_traced_memory()[1] < 2 * MAX_HELLO_BYTES
            finally:
                tracemalloc.stop()


@pytest.mark.parametrize("wait", [math.nan, math.inf, -1.0])
def test_no_join_can_wait_for_ever(wait):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(msgspec.structs.asdict(FROM_RECEIVERS[0]) | {"wait_seconds": wait}, Join)


@quick
@given(streams_of([HELLO, *FROM_RECEIVERS]))
@example(DEEP)
def test_a_sender_outlives_whatever_an_unauthenticated_peer_says(sender, receiver, stream):
    with Wire.to(sender.address) as wire:
        assert frame(Welcome()) not in say(wire, stream)
    assert not sender.crashes
    hand_over(sender, receiver)


@quick
@given(st.data())
def test_a_sender_outlives_an_absurd_hello(sender, receiver, target, data):
    # No spoiled endpoint names a place that could be connected to.
    endpoint = msgspec.msgpack.decode(target.transport.endpoint())
    spoiled = [{"port": 0}, {"port": endpoint["port"] + 65536}, {"host": "\0"}, {"host": 5}, {"key": b""}]
    endpoints = [b"\xc1", DEEP[4:], *(msgspec.msgpack.encode(endpoint | change) for change in spoiled)]
    bad_endpoints = [frame(target.hello(endpoint=each)) for each in endpoints]
    hello = data.draw(with_an_absurd_field(target.hello()) | st.sampled_from(bad_endpoints))
    with Wire.to(sender.address) as wire:
        wire.socket.sendall(hello)
        if hello in bad_endpoints:
            assert "cannot reach" in wire.receive(Refused).reason
        say(wire, frame(FROM_RECEIVERS[0]))
    assert not sender.crashes
    hand_over(sender, receiver)


@quick
@given(streams_of(FROM_RECEIVERS))
@example(DEEP)
@example(HOLLOW)
def test_a_sender_outlives_whatever_a_receiver_says_and_keeps_nothing_of_it(sender, receiver, target, stream):
    key = sender.offer(ROOM)
    with Wire.to(sender.address) as wire:
        wire.send(target.hello())
        wire.receive(Welcome)
        say(wire, stream)
    sender.server.withdraw(key)
    sender.outcome()
    eventually(lambda: key in sender.released and not len(sender.server._sender), interval=0.001)
    assert not sender.crashes
    hand_over(sender, receiver)


def test_a_sender_stops_reading_from_a_receiver_that_reads_no_answers(sender, receiver, target):
    refused = frame(msgspec.structs.replace(FROM_RECEIVERS[0], pages=[PAGES])) * 1000
    with Wire.to(sender.address) as wire:
        wire.send(target.hello())
        wire.socket.settimeout(0.5)
        with pytest.raises(TimeoutError):
            for _ in range(MAX_FRAME_BYTES // len(refused)):
                wire.socket.sendall(refused)
        hand_over(sender, receiver)
        buffered = sender.server._links["by hand"].stream.transport.get_write_buffer_size()
        assert buffered < 1 << 20


def test_a_message_over_the_limit_is_refused_from_its_header(sender, target):
    with Wire.to(sender.address) as stranger, Wire.to(sender.address) as member:
        member.send(target.hello(name="member"))
        member.receive(Welcome)
        for wire, limit in [(member, MAX_MESSAGE_BYTES), (stranger, MAX_HELLO_BYTES)]:
            wire.socket.settimeout(3)
            wire.socket.sendall((limit + 1).to_bytes(4))
            wire.rest()


@settings(max_examples=40)
@given(answer=st.just(frame(Welcome())) | streams_of(ANSWERS), stream=streams_of(FROM_SENDERS))
@example(answer=frame(Welcome()), stream=DEEP)
def test_a_receiver_outlives_whatever_a_sender_says_and_ends_the_room_once(sender, answer, stream):
    with ReceiverEnd() as receiver, listen(LOOPBACK, 0) as listener:
        join_id = receiver.join(listener.getsockname(), ROOM)
        with Wire(listener.accept()[0]) as wire:
            say(wire, answer + stream)
        receiver.outcome()
        hand_over(sender, receiver)
        assert receiver.outcomes.empty() and join_id in receiver.released | receiver.quarantined


ranges = st.lists(edges | st.just(Memory.size), max_size=6).map(
    lambda numbers: b"".join((number % 2**64).to_bytes(8, "little") for number in numbers)
)


@quick
@given(with_key=st.booleans(), stream=ranges.map(frame) | streams_of([{"ranges": [0, 1]}]))
@example(with_key=True, stream=DEEP)
@example(with_key=True, stream=framed(b"\xdd\xff\xff\xff\xff"))
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_tcp_listener_outlives_any_bytes_and_takes_none_without_its_key(sender, receiver, with_key, stream):
    endpoint, before = msgspec.msgpack.decode(receiver.transport.endpoint()), bytes(receiver.memory.bytes)
    with Wire.to((LOOPBACK, endpoint["port"])) as wire:
        say(wire, (endpoint["key"] + bytes(32)) * with_key + stream + KV[::-1][:64])
    assert with_key or receiver.memory.bytes == before
    hand_over(sender, receiver)
