"""A room for which no offer will come."""

import pytest

from baton.protocol.job import Failed
from baton.transfer import sender as hosting
from baton.transfer.messages import Aborted
from tests.transfer.test_rooms import IDENTITY, JOIN, OFFER, Effects

WHY = Failed("context_length_exceeded", "Too long.")
TOLD = [("send", "d", Aborted(JOIN.ticket, WHY))]


@pytest.fixture
def effects():
    return Effects()


@pytest.fixture
def host(effects):
    host = hosting.KVSender(IDENTITY, 10, effects)
    host.connected("d", 20, "tcp")
    return host


@pytest.mark.parametrize("joins_first", [False, True])
def test_a_guest_is_told_why_whichever_comes_first(host, effects, joins_first):
    steps = [lambda: host.close([1, JOIN.room], WHY, expires=5), lambda: host.join("d", JOIN, now=0)]
    for step in reversed(steps) if joins_first else steps:
        step()
    assert effects.take() == TOLD and not len(host)


@pytest.mark.parametrize("offered_first", [False, True])
def test_another_requests_offer_is_unharmed(host, effects, offered_first):
    steps = [lambda: host.close([OFFER.room], WHY, expires=5), lambda: host.offer(OFFER, expires=10)]
    for step in reversed(steps) if offered_first else steps:
        step()
    host.join("d", JOIN, now=0)
    assert effects.take() == [("start", OFFER.key, JOIN.first_page)]


def test_closed_rooms_are_bounded_in_number_and_in_time(host, effects, monkeypatch):
    monkeypatch.setattr(hosting, "MAX_CLOSED_ROOMS", 1)
    host.close([1, JOIN.room], WHY, expires=5)
    host.join("d", JOIN, now=0)
    assert not effects.take()
    host.abort("d", JOIN.ticket)
    host.tick(5)
    effects.take()
    host.close([JOIN.room], WHY, expires=10)
    host.join("d", JOIN, now=5)
    assert effects.take() == TOLD
