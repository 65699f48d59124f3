import pytest
from msgspec import structs

from baton.protocol.step_cost import NO_TARGET, StepCostModel
from baton.protocol.wire import EngineLoad, WorkerStatus
from baton.utils.errors import RequestError
from baton_router.policy.disaggregation import PrefillPlacement, RoutingConfig, place
from baton_router.policy.load_balancing import CandidateWorker, WorkerPair
from baton_router.workers.state import WorkerState

AUTO = RoutingConfig()


def worker(role, requests=0, queued=0, token_seconds=0.002, context=4096, **costs):
    load = EngineLoad(running=requests, queued_tokens=queued, step_cost=StepCostModel(0.02, token_seconds, **costs))
    status = WorkerStatus(id=role, role=role, revision="", ready=True, load=load, context_tokens=context)
    return CandidateWorker(WorkerState(None, "", status))


def placed(tokens, policy=AUTO, streams=0, decode_queue=0, **prefill):
    return place(tokens, WorkerPair(worker("decode", streams, decode_queue), worker("prefill", **prefill)), policy)


def test_a_short_prompt_is_prefilled_locally_and_a_long_one_remotely():
    assert not placed(64).remote and placed(512).remote
    assert not placed(8, streams=4).remote and placed(64, streams=4).remote


def test_decode_may_keep_a_long_prompt_that_is_mostly_cached():
    assert 100 < placed(2000, streams=4).max_local_tokens < 1000


def test_a_burst_is_shared_but_mostly_goes_to_prefill():
    kept = 0
    for sent in range(16):
        kept += not placed(512, streams=sent, decode_queue=512 * kept, queued=512 * (sent - kept)).remote
    assert kept == 4


def test_a_slower_prefill_worker_gets_fewer_prompts():
    assert not placed(512, token_seconds=0.004).remote


@pytest.mark.parametrize("streams", [0, 1])
def test_a_prefill_worker_that_has_learned_the_cost_of_attention_keeps_the_long_prompts(streams):
    prefill = worker("prefill", context=65536, attention_seconds=1e-5, mean_position=40_000)
    placement = place(50_000, WorkerPair(worker("decode", streams, context=65536), prefill), AUTO)
    assert placement.remote and 5000 < placement.max_local_tokens < 30_000


@pytest.mark.parametrize("term", [{"token_seconds": 0.02}, {"chunk_seconds": 10.0}, {"context_seconds": 1e-3}])
def test_it_keeps_them_whichever_term_its_fit_has_put_that_cost_in_until_decode_has_measured_its_own(term):
    prefill = worker("prefill", context=65536, mean_position=14_000, **term)
    prefill.worker.status = structs.replace(prefill.worker.status, batch_tokens=512)
    remote = [
        place(24_000, WorkerPair(worker("decode", 1, context=65536, mean_position=position), prefill), AUTO).remote
        for position in (4, 12_000)
    ]
    assert remote == [True, False]


def test_a_prefill_worker_whose_streams_take_most_of_its_time_gets_fewer_prompts():
    pair = WorkerPair(worker("decode", 1), worker("prefill"))
    assert place(512, pair, AUTO).remote
    pair.prefill.worker.prefill_share = 0.25
    assert not place(512, pair, AUTO).remote


def test_decode_prefills_locally_only_if_a_chunks_fixed_cost_fits_the_itl_target():
    def kept(chunk_seconds):
        pair = WorkerPair(worker("decode", 1, chunk_seconds=chunk_seconds), worker("prefill"))
        return place(2000, pair, RoutingConfig(itl_target=0.05)).max_local_tokens

    assert kept(0.012) > 100 and kept(0.031) == 1


def test_decode_prefills_nothing_that_would_break_the_itl_target():
    assert placed(512, RoutingConfig(itl_target=0.015), streams=1, queued=10**6) == PrefillPlacement(True, 1, 0.015)
    assert not placed(512, RoutingConfig(itl_target=0.1), streams=1, queued=512).remote


def test_a_prefill_queue_well_within_the_ttft_target_does_not_cause_local_prefill():
    assert placed(512, RoutingConfig(ttft_target=10), queued=2048).remote
    assert not placed(512, RoutingConfig(ttft_target=6), queued=2048).remote  # Its 5.2 s leave too little margin.
    assert not placed(512, RoutingConfig(ttft_target=3), queued=2048).remote


@pytest.mark.parametrize(
    ("cores", "itl_target", "remote"),
    [("one", 0.5, False), ("", 0.5, True), ("one", 0.1, True), ("one", 0.25, True), ("one", None, True)],
)
def test_workers_that_share_cores_split_a_request_only_to_protect_streams(cores, itl_target, remote):
    pair = WorkerPair(worker("decode", 4, queued=4096), worker("prefill"))
    for each in pair.decode.worker, pair.prefill.worker:
        each.status = structs.replace(each.status, core_group=cores)
    assert place(512, pair, RoutingConfig(itl_target=itl_target)).remote == remote


@pytest.mark.parametrize(("step_seconds", "remote"), [(0.15, False), (0.4, True)])
def test_under_a_loose_target_load_splits_nothing_on_shared_cores_until_no_chunk_fits(step_seconds, remote):
    pair = WorkerPair(worker("decode", 30, queued=4096), worker("prefill"))
    for each in pair.decode.worker, pair.prefill.worker:
        each.status = structs.replace(each.status, core_group="one", idle_step_seconds=0.02)
    decode = pair.decode.worker
    load = structs.replace(decode.status.load, step_cost=StepCostModel(step_seconds, 0.002))
    decode.status = structs.replace(decode.status, load=load)
    assert place(512, pair, RoutingConfig(itl_target=0.5)).remote == remote


def test_always_sends_all_but_a_single_token():
    assert placed(2, RoutingConfig(always=True)) == PrefillPlacement(True)
    assert not placed(1, RoutingConfig(always=True)).remote


def test_a_prompt_too_long_for_prefill_is_local_under_auto_and_refused_under_always():
    assert not placed(5000).remote
    with pytest.raises(RequestError, match="4096"):
        placed(5000, RoutingConfig(always=True))


def test_the_default_itl_limit_applies_only_while_there_is_a_prefill_worker():
    assert placed(8).itl_target == NO_TARGET
    assert place(512, WorkerPair(worker("decode"), None), AUTO) == PrefillPlacement(False, itl_target=None)
