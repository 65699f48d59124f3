"""The two state machines of the room protocol, event by event."""

import pytest
from msgspec import structs

from baton.protocol.job import Failed, KVTransferred
from baton.protocol.kv_cache_spec import KVCacheSpec, StateSpec
from baton.transfer.copy_ranges import KVPoolPair
from baton.transfer.messages import Abort, Aborted, Committed, Join, PeerIdentity, Ping, WriteFailed, differences
from baton.transfer.receiver import KVReceiver
from baton.transfer.sender import KVSender, PageRange, SendRequest, StateSource

KV_SPEC = KVCacheSpec(layers=3, kv_heads=1, head_size=1, page_size=1, dtype="float16")  # 4 bytes to a page of a layer
IDENTITY = PeerIdentity(fingerprint="f", transports=("tcp",), kv_spec=KV_SPEC)
OFFER = SendRequest(id=1, room=77, prompt_digest=b"p", tokens=3)
JOIN = Join(join_id=5, room=77, prompt_digest=b"p", first_pages=[1], pages=[6, 7], wait_seconds=10)
REPORT = KVTransferred("tcp", 24, 4)


class Effects:
    """Records every call."""

    def __init__(self):
        self._calls = []

    def __getattr__(self, name):
        return lambda *arguments: self._calls.append((name, *arguments))

    def write(self, peer, spans):
        self._calls.append(("write", peer, [each for span in spans for each in span.ranges()]))

    def take(self):
        calls, self._calls = self._calls, []
        return calls

    def names(self):
        return [call[0] for call in self.take()]

    def but_pings(self):
        return [call for call in self.take() if not isinstance(call[-1], Ping)]


def run(receiver, start, end):
    """Time passes for a receiver that is not frozen."""
    for step in range(round(10 * start), round(10 * end) + 1):
        receiver.tick(step / 10)


@pytest.fixture
def effects():
    return Effects()


@pytest.fixture
def sender(effects):
    sender = KVSender(IDENTITY, 10, effects, effects)
    sender.connected("d", 20, "tcp")
    return sender


@pytest.fixture
def writing_sender(sender, effects):
    """The first layer is in flight, and the second waits for it."""
    sender.offer(OFFER, expires=10)
    sender.join("d", JOIN, now=0)
    sender.send_layers(range(1), PageRange(1, 0, 1, [2, 3]), now=1)
    sender.send_layers(range(1, 2), PageRange(1, 0, 1, [2, 3]), now=1)
    assert effects.take() == [("start", 1, [1]), ("write", "d", [(8, 24, 8)])]
    return sender


@pytest.fixture
def receiver(effects):
    """It has joined, and last heard from the sender at 0."""
    receiver = KVReceiver(effects.send, effects, retransmits=False)
    receiver.join(JOIN, 0)
    receiver.connected(0)
    assert effects.take() == [("send", JOIN)]
    return receiver


def test_pages_merge_only_where_they_are_adjacent_on_both_sides():
    (span,) = KVPoolPair(10, 100, 200).spans(range(1, 2), [0, 1, 2, 3, 9], [5, 6, 8, 9, 10])
    assert list(span.ranges()) == [(1000, 2050, 20), (1020, 2080, 20), (1090, 2100, 10)]


def test_every_difference_is_named():
    other = PeerIdentity(fingerprint="g", transports=("tcp",), kv_spec=structs.replace(KV_SPEC, page_size=2))
    assert differences(IDENTITY, IDENTITY) == []
    assert differences(IDENTITY, other) == [
        "fingerprint is f on prefill and g on decode",
        "page_size is 1 on prefill and 2 on decode",
    ]


def test_peers_need_one_transport_in_common():
    nixl, both = (structs.replace(IDENTITY, transports=each) for each in [("nixl",), ("nixl", "tcp")])
    assert differences(both, nixl) == differences(IDENTITY, both) == []
    assert differences(nixl, IDENTITY) == ["transport is nixl on prefill and tcp on decode"]


def test_a_room_commits_only_when_its_last_write_has_landed(writing_sender, effects):
    writing_sender.write_done("d", now=3)
    writing_sender.send_layers(range(2, 3), PageRange(1, 0, 1, [2, 3]), now=1)
    writing_sender.write_done("d", now=3)
    assert effects.take() == [("write", "d", [(48, 104, 8)]), ("write", "d", [(88, 184, 8)])]
    writing_sender.write_done("d", now=3)
    report = KVTransferred("tcp", bytes=24, overlapped_bytes=8, exposed_seconds=2)
    assert effects.take() == [("send", "d", Committed(5, report)), ("finish", 1, report), ("release", 1)]
    assert len(writing_sender) == 0


def test_layers_that_finish_during_a_write_go_together(writing_sender, effects):
    writing_sender.send_layers(range(2, 3), PageRange(1, 0, 1, [2, 3]), now=1)
    writing_sender.write_done("d", now=3)
    assert effects.take() == [("write", "d", [(48, 104, 8), (88, 184, 8)])]


@pytest.mark.parametrize("end", [lambda h: h.abort("d", 5), lambda h: h.withdraw(1), lambda h: h.disconnected("d")])
def test_an_abort_stops_posting_and_is_acknowledged_only_after_what_is_in_flight(writing_sender, effects, end):
    end(writing_sender)
    writing_sender.send_layers(range(2, 3), PageRange(1, 0, 1, [2, 3]), now=1)
    assert effects.names() == ["finish"]
    writing_sender.write_done("d", now=3)
    (_, _, answer), release = effects.take()
    assert isinstance(answer, Aborted) and release == ("release", 1)
    writing_sender.abort("d", 5)
    assert effects.take() == []


def test_a_failed_write_is_never_acknowledged(writing_sender, effects):
    writing_sender.write_failed("d", "reset")
    writing_sender.disconnected("d")
    writing_sender.forget("d")
    warning, *rest = effects.take()
    assert warning == ("send", "d", WriteFailed())
    assert [call[0] for call in rest] == ["finish", "release"] and len(writing_sender) == 0


def test_an_open_room_never_expires(sender, effects):
    sender.offer(OFFER, expires=10)
    sender.join("d", JOIN, now=0)
    sender.tick(now=1e9)
    assert effects.take() == [("start", 1, [1]), ("send", "d", Ping())]


def test_pings_warn_of_a_write_for_as_long_as_it_is_overdue(writing_sender, effects):
    writing_sender.tick(now=1.4)
    writing_sender.tick(now=1.6)
    writing_sender.write_done("d", now=2)
    writing_sender.tick(now=2.1)
    assert [call[2].overdue for call in effects.take() if call[0] == "send"] == [False, True, False]


def test_a_stalled_write_fails_its_peers_rooms_and_no_others_until_it_lands(writing_sender, effects):
    def join(peer, number):
        writing_sender.join(peer, structs.replace(JOIN, join_id=number, room=number, pages=[number]), now=1)

    writing_sender.connected("other", 20, "tcp")
    join("d", 8)
    join("other", 9)
    writing_sender.tick(now=4.9)
    assert effects.but_pings() == []
    writing_sender.tick(now=5.1)
    (_, key, failure), answer = effects.but_pings()
    assert (key, failure.code, failure.lasting) == (1, "transfer_failed", False)
    assert answer == ("send", "d", Aborted(8, failure))  # and none for the room that is being written
    join("d", 10)
    assert effects.take() == [("send", "d", Aborted(10, failure))]

    writing_sender.write_done("d", now=6)
    join("d", 11)
    writing_sender.tick(now=7)
    assert effects.but_pings() == [("send", "d", Aborted(5, failure)), ("release", 1)] and len(writing_sender) == 2


def test_a_large_write_is_allowed_longer(effects):
    sender = KVSender(
        structs.replace(IDENTITY, kv_spec=structs.replace(KV_SPEC, head_size=25_000_000)), 10, effects, effects
    )
    sender.connected("d", 20, "tcp")
    sender.offer(OFFER, expires=10)
    sender.join("d", JOIN, now=0)
    sender.send_layers(range(1), PageRange(1, 0, 1, [2, 3]), now=0)  # 200 MB
    sender.tick(now=11.9)
    assert effects.names() == ["start", "write", "send"]
    sender.tick(now=12.1)
    assert effects.names() == ["finish", "send"]


def test_no_time_frees_the_source_of_a_write_but_it_comes_to_count_as_quarantined(writing_sender, effects):
    writing_sender.withdraw(1)
    writing_sender.tick(now=1)
    writing_sender.tick(now=2.9)
    assert [call[0] for call in effects.but_pings()] == ["finish"]
    for now in (3, 1e3, 1e9):
        writing_sender.tick(now)
    assert effects.but_pings() == [("quarantine", 1)]
    writing_sender.write_done("d", now=1e9)
    assert effects.names() == ["send", "release"]


def test_a_receiver_that_lacks_nothing_costs_no_computation(sender, effects):
    sender.join("d", structs.replace(JOIN, first_pages=[3], pages=[]), now=0)
    sender.offer(OFFER, expires=10)
    assert effects.take()[0] == ("send", "d", Committed(5, KVTransferred("tcp", 0, 0)))


@pytest.mark.parametrize("wrong", [{"pages": [6, 20]}, {"pages": [6, 6]}, {"pages": [6]}, {"prompt_digest": b"q"}])
def test_a_join_that_does_not_fit_starts_nothing(sender, effects, wrong):
    sender.offer(OFFER, expires=10)
    sender.join("d", structs.replace(JOIN, **wrong), now=0)
    calls = effects.take()
    assert "start" not in [call[0] for call in calls] and any(isinstance(call[-1], Aborted) for call in calls)


def test_a_receiver_cannot_have_more_pages_in_its_rooms_than_in_its_pool(sender, effects):
    for join_id in (1, 2):
        sender.join("d", structs.replace(JOIN, join_id=join_id, room=join_id, pages=[*range(11)]), now=0)
    assert [call[2].join_id for call in effects.take()] == [2]
    sender.abort("d", 1)
    sender.join("d", structs.replace(JOIN, pages=[*range(20)]), now=0)
    assert [call[2].join_id for call in effects.take()] == [1]


def test_a_commit_releases_the_pages_to_their_sequence(receiver, effects):
    receiver.received(Committed(5, REPORT), 1)
    assert effects.take() == [("finish", 5, REPORT), ("release", 5)]


@pytest.mark.parametrize("answer", [Committed(5, REPORT), Aborted(5, Failed("transfer_failed", ""))])
def test_no_time_frees_an_aborted_room_but_an_answer_does(receiver, effects, answer):
    receiver.abort(5, 0)
    receiver.tick(1)
    assert effects.take() == [("send", Abort(5))]
    for now in (3, 1e3, 1e9):
        receiver.tick(now)
    assert effects.take() == [("quarantine", 5)]
    receiver.received(answer, 1e9)
    assert effects.take() == [("release", 5)]


def test_silence_fails_the_request_and_frees_nothing(receiver, effects):
    run(receiver, 0, 4)
    assert effects.take() == []
    run(receiver, 4, 4.1)
    assert effects.names() == ["finish", "send"]
    run(receiver, 4.1, 300)
    assert effects.names() == ["quarantine"]
    receiver.join(structs.replace(JOIN, join_id=6), 300)
    assert effects.names() == ["finish", "release"]


def test_a_receivers_own_freeze_is_not_the_senders_silence(receiver, effects):
    receiver.tick(60)
    receiver.join(structs.replace(JOIN, join_id=6), 60)
    receiver.received(Committed(5, REPORT), 60)
    assert effects.names() == ["send", "finish", "release"]


def test_a_dead_senders_last_bytes_cannot_land_while_the_receiver_is_frozen(receiver, effects):
    receiver.disconnected()
    receiver.sender_gone(0)
    run(receiver, 60, 61.9)
    assert effects.names() == ["finish", "quarantine"]
    receiver.tick(62)
    assert effects.take() == [("release", 5)]


def test_nor_can_they_while_another_of_its_ranks_is(receiver, effects):
    receiver.disconnected()
    receiver.sender_gone(0)
    run(receiver, 0, 1.9)
    receiver.extend_settling(1.9)
    run(receiver, 2, 3.8)
    assert effects.names() == ["finish", "quarantine"]
    receiver.tick(4)
    assert effects.take() == [("release", 5)]


def test_a_broken_connection_is_no_proof_of_death(receiver, effects):
    receiver.disconnected()
    receiver.unreachable("timed out")
    receiver.tick(1e9)
    assert effects.names() == ["finish", "quarantine"] and receiver.needs_connection


@pytest.mark.parametrize(
    ("last", "at", "proof", "free_at"),
    [
        ([Ping()], 1, KVReceiver.sender_gone, 3),
        ([Ping()], 30, KVReceiver.sender_gone, 150),
        ([WriteFailed()], 1, KVReceiver.sender_gone, 121),
        ([Ping(overdue=True)], 1, KVReceiver.sender_gone, 121),
        ([Ping(overdue=True), Ping()], 1, KVReceiver.sender_gone, 3),
        ([Ping()], 1, KVReceiver.connected, 121),
    ],
)
def test_a_dead_senders_pages_wait_for_its_last_bytes(receiver, effects, last, at, proof, free_at):
    for message in last:
        receiver.received(message, at)
    receiver.disconnected()
    proof(receiver, at)
    run(receiver, at, free_at - 0.1)
    assert effects.names() == ["finish", "quarantine"]
    receiver.tick(free_at)
    assert effects.take() == [("release", 5)]


def test_where_a_dead_senders_kernel_retransmits_the_long_wait_needs_no_sign_of_trouble(effects):
    receiver = KVReceiver(effects.send, effects, retransmits=True)
    receiver.join(JOIN, 0)
    receiver.connected(0)
    receiver.disconnected()
    receiver.sender_gone(0)
    run(receiver, 0, 119.9)
    assert effects.names() == ["send", "finish", "quarantine"]
    receiver.tick(120)
    assert effects.take() == [("release", 5)]


def test_a_gap_does_not_count_against_rooms_that_were_joined_after_it(receiver, effects):
    receiver.received(Committed(5, REPORT), 30)
    receiver.join(structs.replace(JOIN, join_id=6), 30)
    receiver.disconnected()
    receiver.sender_gone(31)
    run(receiver, 31, 33)
    assert effects.take()[-1] == ("release", 6)


def test_a_join_that_was_never_sent_is_released_at_once(effects):
    receiver = KVReceiver(effects.send, effects, retransmits=False)
    receiver.join(JOIN, 0)
    receiver.abort(5, 0)
    receiver.connected(0)
    assert effects.take() == [("release", 5)]


def hybrid_room(effects, first_pages, pages):
    """Layer 1 has full attention, and layers 0 and 2 need one page before their own."""
    identity = structs.replace(IDENTITY, kv_spec=structs.replace(KV_SPEC, windows=(2, 0, 2)))
    sender = KVSender(identity, 10, effects, effects)
    sender.connected("d", 20, "tcp")
    sender.offer(OFFER, expires=10)
    sender.join("d", structs.replace(JOIN, first_pages=first_pages, pages=pages), now=0)
    return sender


def test_a_room_commits_when_every_cache_group_has_its_pages(effects):
    sender = hybrid_room(effects, [1, 2, 2], [6, 7, 9, 4])
    for layer, pages in enumerate([PageRange(1, 1, 2, [5]), PageRange(1, 0, 1, [2, 3]), PageRange(1, 2, 2, [8])]):
        sender.send_layers(range(layer, layer + 1), pages, now=1)
        sender.write_done("d", now=1)
    start, *writes, commit, _, _ = effects.take()
    assert [spans for _, _, spans in writes] == [[(20, 36, 4)], [(8, 24, 8)], [(32, 16, 4)]]
    assert start == ("start", 1, [1, 2, 2]) and commit[-1].report.bytes == 16


@pytest.mark.parametrize(
    ("first_pages", "pages"),
    [([1], 2), ([1, 2, 2, 3], 4), ([1, 1, 2], 5), ([1, 2, 2], 3), ([0, 4, 2], 3)],
    ids=["too few groups", "too many", "before the window", "too few pages", "beyond the prompt"],
)
def test_a_join_that_does_not_fit_the_cache_groups_is_refused(effects, first_pages, pages):
    hybrid_room(effects, first_pages, [*range(pages)])
    assert effects.names() == ["finish", "send", "release"]


@pytest.fixture
def recurrent_sender(effects):
    """Its model also has two recurrent layers, of 20 bytes each. It has 4 slots, and its peer 6."""
    identity = structs.replace(IDENTITY, kv_spec=structs.replace(KV_SPEC, state=StateSpec(2, 1, 5)))
    sender = KVSender(identity, 10, effects, effects, state_slots=4)
    sender.connected("d", 20, "tcp", state_slots=6)
    sender.offer(OFFER, expires=10)
    return sender


def test_a_state_crosses_even_if_decode_has_every_page(recurrent_sender, effects):
    recurrent_sender.join("d", structs.replace(JOIN, first_pages=[3], pages=[], state_slot=5), now=0)
    recurrent_sender.send_layers(range(1), StateSource(1, 2), now=1)
    recurrent_sender.write_done("d", 2)
    assert effects.take() == [("start", 1, [3]), ("write", "d", [(120 + 2 * 20, 240 + 5 * 20, 20)])]
    recurrent_sender.send_layers(range(1, 2), StateSource(1, 2), now=2)
    recurrent_sender.write_done("d", 3)
    assert effects.names() == ["write", "send", "finish", "release"]


@pytest.mark.parametrize("slot", [None, 6])
def test_a_join_must_name_a_state_slot_of_its_pool(recurrent_sender, effects, slot):
    recurrent_sender.join("d", structs.replace(JOIN, state_slot=slot), now=0)
    failure = Failed("transfer_failed", "The decode worker named no state slot of its pool.")
    assert effects.take() == [("send", "d", Aborted(5, failure))]
