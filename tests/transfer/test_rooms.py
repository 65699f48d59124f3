"""The two state machines of the room protocol, event by event."""

import pytest
from msgspec import structs

from baton.core.job import Failed, HandedOver
from baton.core.layout import KVLayout
from baton.transfer.guest import RoomGuest
from baton.transfer.host import Offer, RoomHost
from baton.transfer.messages import Abort, Aborted, Committed, Identity, Join, Ping, WriteFailed, differences
from baton.transfer.spans import PoolPair, Span

LAYOUT = KVLayout(layers=3, kv_heads=1, head_size=1, page_size=1, dtype="float16")  # 4 bytes to a page of a layer
IDENTITY = Identity(fingerprint="f", transport="tcp", layout=LAYOUT)
OFFER = Offer(key=1, room=77, prompt_digest=b"p", pages=3)
JOIN = Join(ticket=5, room=77, prompt_digest=b"p", first_page=1, pages=[6, 7], wait_seconds=10)
REPORT = HandedOver("tcp", 24, 4)


class Effects:
    """Records every call."""

    def __init__(self):
        self._calls = []

    def __getattr__(self, name):
        return lambda *arguments: self._calls.append((name, *arguments))

    def take(self):
        calls, self._calls = self._calls, []
        return calls

    def names(self):
        return [call[0] for call in self.take()]


@pytest.fixture
def effects():
    return Effects()


@pytest.fixture
def host(effects):
    host = RoomHost(IDENTITY, 10, effects)
    host.connected("d", 20)
    return host


@pytest.fixture
def writing_host(host, effects):
    """The first layer is in flight, and the second waits for it."""
    host.offer(OFFER, expires=10)
    host.join("d", JOIN, now=0)
    host.produce(1, range(1), 1, [2, 3], now=1)
    host.produce(1, range(1, 2), 1, [2, 3], now=1)
    assert effects.take() == [("start", 1, 1), ("write", "d", [Span(8, 24, 8)])]
    return host


@pytest.fixture
def guest(effects):
    """It has joined, and last heard from the host at 0."""
    guest = RoomGuest(effects)
    guest.join(JOIN, 0)
    guest.connected(0)
    assert effects.take() == [("send", JOIN)]
    return guest


def test_pages_merge_only_where_they_are_adjacent_on_both_sides():
    spans = PoolPair(10, 100, 200).spans(range(1, 2), [0, 1, 2, 3, 9], [5, 6, 8, 9, 10])
    assert spans == [Span(1000, 2050, 20), Span(1020, 2080, 20), Span(1090, 2100, 10)]


def test_every_difference_is_named():
    other = Identity(fingerprint="g", transport="tcp", layout=structs.replace(LAYOUT, page_size=2))
    assert differences(IDENTITY, IDENTITY) == []
    assert differences(IDENTITY, other) == [
        "fingerprint is f on prefill and g on decode",
        "page_size is 1 on prefill and 2 on decode",
    ]


def test_a_room_commits_only_when_its_last_write_has_landed(writing_host, effects):
    writing_host.landed("d", now=3)
    writing_host.produce(1, range(2, 3), 1, [2, 3], now=1)
    writing_host.landed("d", now=3)
    assert effects.take() == [("write", "d", [Span(48, 104, 8)]), ("write", "d", [Span(88, 184, 8)])]
    writing_host.landed("d", now=3)
    report = HandedOver("tcp", bytes=24, overlapped_bytes=8, exposed_seconds=2)
    assert effects.take() == [("send", "d", Committed(5, report)), ("finish", 1, report), ("release", 1)]
    assert len(writing_host) == 0


def test_layers_that_finish_during_a_write_go_together(writing_host, effects):
    writing_host.produce(1, range(2, 3), 1, [2, 3], now=1)
    writing_host.landed("d", now=3)
    assert effects.take() == [("write", "d", [Span(48, 104, 8), Span(88, 184, 8)])]


@pytest.mark.parametrize("end", [lambda h: h.abort("d", 5), lambda h: h.withdraw(1), lambda h: h.disconnected("d")])
def test_an_abort_stops_posting_and_is_acknowledged_only_after_what_is_in_flight(writing_host, effects, end):
    end(writing_host)
    writing_host.produce(1, range(2, 3), 1, [2, 3], now=1)
    writing_host.expire(now=1e9)
    assert effects.names() == ["finish"]
    writing_host.landed("d", now=3)
    (_, _, answer), release = effects.take()
    assert isinstance(answer, Aborted) and release == ("release", 1)
    writing_host.abort("d", 5)
    assert effects.take() == []


def test_a_failed_write_is_never_acknowledged(writing_host, effects):
    writing_host.write_failed("d", "reset")
    writing_host.disconnected("d")
    writing_host.forget("d")
    warning, *rest = effects.take()
    assert warning == ("send", "d", WriteFailed())
    assert [call[0] for call in rest] == ["finish", "release"] and len(writing_host) == 0


def test_an_open_room_never_expires(writing_host, effects):
    writing_host.expire(now=1e9)
    assert effects.take() == []


def test_a_guest_that_lacks_nothing_costs_no_computation(host, effects):
    host.join("d", structs.replace(JOIN, first_page=3, pages=[]), now=0)
    host.offer(OFFER, expires=10)
    assert effects.take()[0] == ("send", "d", Committed(5, HandedOver("tcp", 0, 0)))


@pytest.mark.parametrize("wrong", [{"pages": [6, 20]}, {"pages": [6]}, {"prompt_digest": b"q"}])
def test_a_join_that_does_not_fit_starts_nothing(host, effects, wrong):
    host.offer(OFFER, expires=10)
    host.join("d", structs.replace(JOIN, **wrong), now=0)
    calls = effects.take()
    assert "start" not in [call[0] for call in calls] and any(isinstance(call[-1], Aborted) for call in calls)


def test_a_commit_releases_the_pages_to_their_sequence(guest, effects):
    guest.received(Committed(5, REPORT), 1)
    assert effects.take() == [("finish", 5, REPORT), ("release", 5)]


@pytest.mark.parametrize("answer", [Committed(5, REPORT), Aborted(5, Failed("transfer_failed", ""))])
def test_no_time_frees_an_aborted_room_but_an_answer_does(guest, effects, answer):
    guest.abort(5, 0)
    guest.tick(1)
    assert effects.take() == [("send", Abort(5))]
    for now in (3, 1e3, 1e9):
        guest.tick(now)
    assert effects.take() == [("quarantine", 5)]
    guest.received(answer, 1e9)
    assert effects.take() == [("release", 5)]


def test_silence_fails_the_request_and_frees_nothing(guest, effects):
    guest.tick(11)
    guest.tick(1e9)
    assert effects.names() == ["finish", "send", "quarantine"]
    guest.join(structs.replace(JOIN, ticket=6), 1e9)
    assert effects.names() == ["finish", "release"]


def test_a_broken_connection_is_no_proof_of_death(guest, effects):
    guest.disconnected()
    guest.unreachable("timed out")
    guest.tick(1e9)
    assert effects.names() == ["finish", "quarantine"] and guest.needs_connection


@pytest.mark.parametrize("proof", [RoomGuest.host_gone, RoomGuest.connected])
@pytest.mark.parametrize(("last", "at", "free_at"), [(Ping(), 1, 3), (Ping(), 30, 150), (WriteFailed(), 1, 121)])
def test_a_dead_hosts_pages_wait_for_its_last_bytes(guest, effects, proof, last, at, free_at):
    guest.received(last, at)
    guest.disconnected()
    proof(guest, at)
    guest.tick(free_at - 0.1)
    assert effects.names() == ["finish", "quarantine"]
    guest.tick(free_at)
    assert effects.take() == [("release", 5)]


def test_a_gap_does_not_count_against_rooms_that_were_joined_after_it(guest, effects):
    guest.received(Committed(5, REPORT), 30)
    guest.join(structs.replace(JOIN, ticket=6), 30)
    guest.disconnected()
    guest.host_gone(31)
    guest.tick(33)
    assert effects.take()[-1] == ("release", 6)


def test_a_join_that_was_never_sent_is_released_at_once(effects):
    guest = RoomGuest(effects)
    guest.join(JOIN, 0)
    guest.abort(5, 0)
    guest.connected(0)
    assert effects.take() == [("release", 5)]
