"""A job's choices share one prompt, whether it is computed here or comes through a room."""

from unittest import mock

import pytest

from baton.engine.plan import SequenceSegment, StepPlan
from baton.protocol.job import Admitted, Failed, Job, KVTransferred, Tokens
from baton.protocol.wire import JobDispatch
from baton.worker.core.engine_core import EngineCore
from baton_decode.connector import DecodeConnector
from tests.support.scheduling import Bench, answer

PROMPT = list(range(42))  # ten pages and two tokens
HANDED_OVER = KVTransferred("tcp", 1, 0)
either_cache = pytest.mark.parametrize("prefix_cache", [False, True])


def choices(count):
    return [[] for _ in range(count)]


@either_cache
@pytest.mark.parametrize(("max_tokens", "requests"), [(5, 8), (1, 8), (5, 1)])
def test_a_prompt_is_computed_once_even_if_its_leader_ends_first(prefix_cache, max_tokens, requests):
    bench = Bench(prefix_cache=prefix_cache, requests=requests)
    leader = bench.add(PROMPT, max_tokens, choices=choices(6))
    bench.finish()
    assert [bench.tokens(leader, n) for n in range(6)] == [answer(leader.job, choice=n) for n in range(6)]
    assert bench.scheduler.load().prompt_tokens_computed == 42 + 5 * 2


def test_choices_run_together_on_one_copy_of_the_prompt_and_queue_as_one():
    bench = Bench(batch=64)
    bench.add(PROMPT, 5, choices=choices(6))
    assert bench.scheduler.load().queued_tokens == 42
    bench.step()
    assert bench.scheduler.load().queued_tokens == 2
    bench.step()
    assert (len(bench.last_step()), bench.scheduler.load().pages.in_use) == (6, 10 + 6)


def test_without_a_prefix_cache_no_other_job_finds_the_shared_pages():
    bench = Bench(prefix_cache=False)
    first = bench.add(PROMPT, 20, choices=choices(2))
    while not bench.tokens(first, 1):
        bench.step()
    second = bench.add(PROMPT, 20, choices=choices(2))
    bench.finish()
    assert bench.of(second, Admitted) == [Admitted(cached_tokens=0)]
    assert bench.scheduler.load().pages.free == 64


class Decode(Bench):
    """A decode worker with one job, and a peer that the test plays."""

    def __init__(self, prefix_cache=True, **fields):
        super().__init__(prefix_cache=prefix_cache)
        self.rooms, open_rooms = mock.Mock(), mock.Mock()
        open_rooms.return_value = self.rooms
        connector = DecodeConnector(self.scheduler, self.inbox, open_rooms)
        self.engine = EngineCore(self.scheduler, self.runner, self.publish, self.inbox, None, connector)
        [self.peer] = open_rooms.call_args.args
        self.job = Job(**{"id": "job", "fingerprint": "", "prompt": PROMPT, "max_tokens": 5} | fields)
        self.engine.add_request(JobDispatch(job=self.job, bootstrap_host="host", bootstrap_port=1, bootstrap_room=7))

    def close_room(self, outcome):
        [(_, join)] = [call.args for call in self.rooms.join.call_args_list]
        self.runner.launch(StepPlan([SequenceSegment(-1, 0, self.job.tokens()[:-1], [join.pages])]))()
        self.peer.finish(join.join_id, outcome)
        self.peer.release(join.join_id)
        self.finish()


@either_cache
@pytest.mark.parametrize("leader_ends", ["never", "before it is admitted", "in the room"])
def test_one_room_serves_every_choice(prefix_cache, leader_ends):
    decode = Decode(prefix_cache, choices=[[1], [2, 3], [], [1]], ended=[0])
    if leader_ends == "before it is admitted":
        decode.engine.end_choice("job", 1)
    decode.finish()
    if leader_ends == "in the room":
        decode.engine.end_choice("job", 1)
    for job_id, choice in [("job", 0), ("job", -1), ("job", 4), ("other", 2)]:
        decode.engine.end_choice(job_id, choice)
    decode.finish()
    assert not decode.runner.plans
    decode.close_room(HANDED_OVER)

    wanted = [1, 2, 3] if leader_ends == "never" else [2, 3]
    expected = [answer(decode.job, choice=n) if n in wanted else [] for n in range(4)]
    assert [decode.tokens(decode, n) for n in range(4)] == expected
    assert [event for _, event in decode.events if not isinstance(event, Tokens)] == [Admitted(0), HANDED_OVER]
    load = decode.scheduler.load()
    assert (load.prompt_tokens_computed, load.pages.in_use) == (2 * 2, 0)


def test_a_failed_handover_ends_every_choice():
    decode, failure = Decode(choices=choices(3)), Failed("transfer_failed", "")
    decode.finish()
    decode.close_room(failure)
    assert decode.of(decode, object) == [Admitted(0), failure]
    load = decode.scheduler.load()
    assert (load.running, load.waiting, load.pages.free) == (0, 0, 64)
