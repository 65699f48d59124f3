"""A room for which no offer will come."""

import pytest

from baton.protocol.job import Failed
from baton.transfer import sender as sender_module
from baton.transfer.messages import Aborted
from tests.transfer.test_rooms import IDENTITY, JOIN, OFFER, Effects

WHY = Failed("context_length_exceeded", "Too long.")
TOLD = [("send", "d", Aborted(JOIN.join_id, WHY))]


@pytest.fixture
def effects():
    return Effects()


@pytest.fixture
def sender(effects):
    sender = sender_module.KVSender(IDENTITY, 10, effects, effects)
    sender.connected("d", 20, "tcp")
    return sender


@pytest.mark.parametrize("joins_first", [False, True])
def test_a_receiver_is_told_why_whichever_comes_first(sender, effects, joins_first):
    steps = [lambda: sender.reject([1, JOIN.room], WHY, expires=5), lambda: sender.join("d", JOIN, now=0)]
    for step in reversed(steps) if joins_first else steps:
        step()
    assert effects.take() == TOLD and not len(sender)


@pytest.mark.parametrize("offered_first", [False, True])
def test_another_requests_offer_is_unharmed(sender, effects, offered_first):
    steps = [lambda: sender.reject([OFFER.room], WHY, expires=5), lambda: sender.offer(OFFER, expires=10)]
    for step in reversed(steps) if offered_first else steps:
        step()
    sender.join("d", JOIN, now=0)
    assert effects.take() == [("start", OFFER.id, JOIN.first_pages)]


def test_rejected_rooms_are_bounded_in_number_and_in_time(sender, effects, monkeypatch):
    monkeypatch.setattr(sender_module, "MAX_REJECTED_ROOMS", 1)
    sender.reject([1, JOIN.room], WHY, expires=5)
    sender.join("d", JOIN, now=0)
    assert not effects.take()
    sender.abort("d", JOIN.join_id)
    sender.tick(5)
    effects.take()
    sender.reject([JOIN.room], WHY, expires=10)
    sender.join("d", JOIN, now=5)
    assert effects.take() == TOLD
