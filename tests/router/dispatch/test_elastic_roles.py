import pytest
from msgspec import structs

from baton.protocol.job import Admitted, Failed, KVTransferred, Media, PlaceholderRange, PrefilledLocally, Tokens
from baton.protocol.step_cost import NO_TARGET, StepCostModel
from baton.protocol.wire import EngineLoad, PageCounts
from baton_router.dispatch.moves import MAX_INCOMING, MOVE_SECONDS, RETRY_SECONDS
from tests.router.harness import ROOT, UNREACHABLE, RecordingSender, Router, failure, route_of

COST = StepCostModel(step_seconds=0.01, token_seconds=0.001)
PROMPT = list(range(100))


class KeepingSender(RecordingSender):
    def open(self, call, dispatch):
        super().open(call, dispatch)
        self.last = dispatch


class Pool(Router):
    """Each step takes 10 ms, and 1 ms more for each further stream."""

    def __init__(self, *names, **policy):
        super().__init__(*names, **policy)
        self.wait(0.25)

    def add(self, name, **fields):
        usual = {"root_hash": ROOT, "idle_step_seconds": 0.01, "load": EngineLoad(step_cost=COST)}
        super().add(name, **usual | {"streams": 0 if name.startswith("p") else None} | fields)
        self.workers[name].sender = KeepingSender()

    def load(self, name, streams=0, **fields):
        cost = structs.replace(COST, step_seconds=0.01 + 0.001 * streams)
        self.report(name, load=EngineLoad(running=streams, step_cost=cost, **fields))

    def lend(self, count=1, **fields):
        """Streams that a prefill worker took while the decode workers were full, which they no longer are."""
        decodes = [name for name in self.workers if name.startswith("d")]
        for name in decodes:
            self.load(name, 200)
        requests = [self.stream(prompt=PROMPT, **fields) for _ in range(count)]
        for name in decodes:
            self.load(name)
        assert all(each.route[1].startswith("p") for each in requests)
        return requests

    def recall(self, name="p", tokens=50_000):
        self.load(name, queued_tokens=tokens)
        self.wait(0.25)

    def copy(self, request):
        """Lets the stream run until its KV is on the way."""
        for _ in range(16):
            if request.attempt.move.copies:
                return request.attempt.move
            self.emit(request, *(Tokens([7], choice=choice) for choice in request.job.open_choices))
        pytest.fail("No copy began within a page")

    def tell(self, worker, call, event):
        self.dispatcher.on_event(worker, call, event, self.now)

    def land(self, move):
        for call in list(move.copies):
            self.tell(move.target, call, KVTransferred("tcp", 1000, 0))

    def assert_left_alone(self, request):
        """It runs on where it was, and nothing is left of its move."""
        assert route_of(request) == (None, "p") and not request.attempt.move and not self.dispatcher.resumptions
        assert len(self.jobs("p")) == 1 and self.dispatcher.moves.outcomes == {"abandoned": 1}
        assert not any(each.copies or each.incoming_choices for each in self.workers.values())


def test_streams_stay_on_decode_while_its_steps_are_short():
    pool = Pool("p", "d")
    assert {pool.stream().route for _ in range(8)} == {(None, "d")}


def test_an_idle_prefill_worker_takes_the_streams_that_would_slow_decode():
    pool = Pool("p", "d", itl_target=0.05)
    routes = [pool.stream().route[1] for _ in range(44)]
    assert routes[:18] == ["d"] * 18 and routes[18:28] == ["p"] * 10
    assert (routes.count("d"), pool.dispatcher.lent_requests) == (27, 17)  # 37 and 27 ms, each at its limit
    dispatch = pool.workers["p"].sender.last
    assert dispatch.bootstrap_room is None and dispatch.itl_target == 0.05


def test_a_burst_on_an_idle_pair_is_shared_almost_evenly_but_not_once_decode_has_a_stream():
    def kept(pool):
        return sum(pool.submit(prompt=[number] * 512).route[0] is None for number in range(16))

    idle, streaming = Pool("p", "d", elastic=False), Pool("p", "d", elastic=False)
    streaming.stream()
    assert (kept(idle), kept(streaming)) == (7, 4)


def test_always_lends_nothing():
    pool = Pool("p", "d", always=True)
    pool.load("d", 255)
    assert route_of(pool.submit()) == ("p", "d") and not pool.workers["p"].spare


@pytest.mark.parametrize(
    "fields", [{"context_tokens": 4096}, {"revision": "next"}, {"streams": None}, {"ready": False}, {"max_requests": 1}]
)
def test_a_prefill_worker_that_could_not_serve_the_whole_answer_gets_no_stream(fields):
    pool = Pool("p", "d")
    pool.load("d", 15)
    assert pool.submit(n=2).route == (None, "p")
    pool.report("p", **fields)
    pool.wait(0.25)
    assert pool.submit(n=2).route[1] == "d"


def test_a_prefill_worker_whose_smallest_chunk_breaks_the_itl_target_gets_no_stream():
    pool = Pool("p", "d", itl_target=0.05)
    pool.load("d", 200)
    for chunk_seconds, expected in (0.03, "p"), (0.045, "d"):
        pool.report("p", load=EngineLoad(step_cost=structs.replace(COST, chunk_seconds=chunk_seconds)))
        assert pool.submit().route[1] == expected


def test_a_job_with_an_image_is_not_lent():
    pool = Pool("p", "d")
    pool.load("d", 200)
    assert pool.submit(media=[Media(b"", b"", [PlaceholderRange(1)])]).route[1] == "d"


def test_workers_that_share_cores_split_a_batch_only_when_decode_is_out_of_slots_or_pages():
    pool = Pool("p", "d")
    for name in "p", "d":
        pool.report(name, core_group="one machine")
    for streams, in_use, expected in (255, 10, "d"), (256, 10, "p"), (4, 800, "d"), (4, 950, "p"):
        pool.load("d", streams, pages=PageCounts(total=1000, in_use=in_use))
        request = pool.submit()
        assert request.route[1] == expected
        pool.dispatcher.cancel(request, pool.now)


def test_one_spare_worker_fills_before_the_next_gets_a_stream():
    pool = Pool("p1", "p2", "p3", "d", itl_target=0.05)
    assert [each.route[1] for each in pool.lend(15)] == ["p1"] * 10 + ["p2"] * 5
    assert pool.submit(prompt=list(range(2000))).route == ("p3", "d")


def test_workers_that_read_prompts_between_ticks_are_not_spare_until_they_have_long_been_idle():
    pool = Pool("p1", "p2", "p3", "p4", "d")
    for tick in range(1, 25):  # Together they are busy for 2 s in each second, and have no queue at any tick.
        for number in range(1, 5):
            pool.load(f"p{number}", prompt_tokens_computed=125 * tick)
        pool.wait(0.25)
    spare = []
    for seconds in 0, 0.25, 8:
        pool.wait(seconds)
        spare.append([name for name, each in pool.workers.items() if each.spare])
    assert spare == [["p1"], ["p1"], ["p1", "p2", "p3", "p4"]]


def test_another_routers_streams_decide_which_workers_stay_spare():
    pool = Pool("p1", "p2", "d")
    pool.report("p2", streams=5)
    pool.recall("p1", tokens=1000)
    assert [each.status.id for each in pool.dispatcher.registry.roles.spare] == ["p2"]


def test_a_stream_runs_on_while_its_kv_is_copied_and_then_resumes_on_decode():
    pool = Pool("p", "d")
    (request,) = pool.lend(grammar="g", logprobs=2, cache_salt="salt")
    pool.wait(5)
    assert not request.attempt.move
    pool.recall()
    move, first = pool.copy(request), request.attempt
    (copy,) = pool.jobs("d")
    assert (copy.tokens(), copy.cache_salt, copy.grammar) == (request.job.tokens(), "salt", None)
    assert copy in pool.jobs("p") and copy.max_tokens == len(copy.choices[0]) + 1

    pool.tell(move.target, *move.copies, Tokens([9], "length"))
    pool.emit(request, Tokens([7]))
    pool.land(move)
    assert request.attempt is first and not pool.jobs("d")
    pool.emit(request, Tokens([8]))
    dispatch = pool.workers["d"].sender.last
    assert route_of(request) == ("p", "d") and dispatch.job.choices == [copy.choices[0] + [7, 8]]
    assert (dispatch.job.grammar, dispatch.itl_target) == ("g", NO_TARGET)
    assert dispatch.max_local_tokens == len(request.job.tokens()) - 96

    pool.emit(request, Admitted(96), PrefilledLocally(), Tokens([6]))
    assert route_of(request) == (None, "d") and not pool.jobs("p") and not pool.workers["p"].streams
    assert pool.dispatcher.moves.outcomes == {"moved": 1} and pool.dispatcher.moves.bytes == 1000
    assert not pool.dispatcher.resumptions and not request.failed_attempts and first.trace.retry_cause == "move"
    assert sum(isinstance(event, Admitted) for event in request.events) == 1
    assert sum(len(each) for each in pool.dispatcher.itl.values()) == len(request.job.choices[0]) - 1


def test_a_job_moves_only_when_every_open_choices_kv_has_landed():
    pool = Pool("p", "d")
    (request,) = pool.lend(n=3)
    pool.emit(request, Tokens([1], choice=1), Tokens([2], "stop", choice=2))
    pool.recall()
    move = pool.copy(request)
    assert [each.choices[0][0] for each in pool.jobs("d")] == [7, 1]
    pool.tell(move.target, min(move.copies), KVTransferred("tcp", 1000, 0))
    pool.emit(request, Tokens([7]))
    assert route_of(request) == (None, "p")
    pool.land(move)
    pool.emit(request, Tokens([7]))
    assert route_of(request) == ("p", "d") and request.attempt.trace.transfer.bytes == 2000


@pytest.mark.parametrize("trouble", ["lost", "draining", "refused", "unreachable", "silent"])
def test_trouble_with_the_target_abandons_the_move_and_a_later_one_succeeds(trouble):
    pool = Pool("p", "d")
    (request,) = pool.lend()
    pool.recall()
    move = pool.copy(request)
    if trouble == "lost":
        pool.lose("d")
        pool.add("d")
    elif trouble == "draining":
        pool.land(move)
        pool.report("d", ready=False)
        pool.emit(request, Tokens([7]))
        pool.report("d", ready=True)
    elif trouble == "silent":
        pool.wait(MOVE_SECONDS + 0.25)
    else:
        pool.tell(move.target, *move.copies, UNREACHABLE if trouble == "unreachable" else Failed("overloaded", ""))
    pool.wait(RETRY_SECONDS - 0.25)
    pool.assert_left_alone(request)
    pool.wait(0.25)
    pool.land(pool.copy(request))
    pool.emit(request, Tokens([7]))
    assert route_of(request) == ("p", "d") and not failure(request)


def test_a_stream_whose_source_dies_in_mid_move_is_resumed_like_any_other():
    pool = Pool("p", "d")
    (request,) = pool.lend()
    pool.recall()
    pool.copy(request)
    pool.lose("p")
    assert route_of(request) == (None, "d") and [each.max_tokens for each in pool.jobs("d")] == [9999]
    assert pool.dispatcher.resumptions == {"lost": 1} and pool.dispatcher.moves.outcomes == {"abandoned": 1}


def test_a_stream_that_ends_in_mid_move_leaves_nothing_behind():
    pool = Pool("p", "d")
    (request,) = pool.lend()
    pool.recall()
    pool.copy(request)
    pool.emit(request, Tokens([7], "stop"))
    assert not pool.jobs("p") and not pool.jobs("d") and not pool.workers["d"].requests


@pytest.mark.parametrize(
    "fields",
    [{"max_requests": 1}, {"root_hash": b""}, {"context_tokens": 120}, {"revision": "next"}, {"ready": False}],
)
def test_a_stream_stays_while_no_decode_worker_can_take_it(fields):
    pool = Pool("p", "d")
    (request,) = pool.lend()
    pool.load("d", 1)
    before = {name: getattr(pool.workers["d"].status, name) for name in fields}
    pool.report("d", **fields)
    pool.recall()
    assert not request.attempt.move
    pool.report("d", **before)
    pool.wait(0.25)
    assert request.attempt.move


def test_a_stream_that_fits_on_no_decode_worker_does_not_hold_back_the_others():
    pool = Pool("p", "d")
    (large,), (small,) = pool.lend(n=4), pool.lend()
    pool.report("d", max_requests=2)
    pool.recall()
    assert small.attempt.move and not large.attempt.move


def test_a_stream_moves_to_a_busier_worker_if_only_that_one_can_serve_it():
    pool = Pool("p", "d1", "d2")
    (request,) = pool.lend()
    pool.report("d1", context_tokens=120)
    pool.load("d2", 3)
    pool.recall()
    assert request.attempt.move.target is pool.workers["d2"]


def test_a_stream_that_outgrows_its_target_in_mid_move_stays():
    pool = Pool("p", "d")
    (request,) = pool.lend()
    pool.report("d", context_tokens=160)
    pool.recall()
    pool.land(pool.copy(request))
    pool.emit(request, Tokens([7] * 60))
    pool.assert_left_alone(request)


def test_a_worker_is_not_spare_while_its_streams_make_prompts_late():
    pool = Pool("p", "d", itl_target=0.05)
    pool.lend()
    pool.load("p", 20, queued_tokens=400)
    pool.wait(0.25)
    assert pool.dispatcher.registry.roles.prompts_are_late and not pool.workers["p"].spare


def test_a_pause_beyond_the_itl_target_is_accepted_only_for_a_few_streams_while_prompts_are_late():
    pool = Pool("p", "d", itl_target=0.06, ttft_target=2)
    (request,) = pool.lend()
    pool.load("d", 15)
    pool.recall(tokens=500)
    assert not pool.workers["p"].spare and not request.attempt.move
    pool.report("p", streams=33)
    pool.recall(tokens=5000)
    assert not request.attempt.move
    pool.report("p", streams=32)
    pool.wait(0.25)
    assert request.attempt.move


def test_moves_are_spread_over_the_decode_workers_a_few_at_a_time():
    pool = Pool("p", "d1", "d2", itl_target=1)
    requests = pool.lend(40)
    pool.recall()
    targets = [each.attempt.move.target.status.id for each in requests if each.attempt.move]
    assert targets == ["d1", "d2"] * MAX_INCOMING
