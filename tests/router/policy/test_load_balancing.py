import pytest

from baton.protocol.wire import EngineLoad, WorkerStatus
from baton_router.policy.load_balancing import CandidateWorker, choose_pair
from baton_router.workers.state import WorkerState


def worker(name, revision="1", fingerprint="f", reported=0, dispatched=0, last_chosen=0):
    role = "prefill" if name.startswith("p") else "decode"
    load = EngineLoad(running=reported)
    status = WorkerStatus(id=name, role=role, revision=revision, fingerprint=fingerprint, ready=True, load=load)
    return CandidateWorker(WorkerState(None, "", status, choices=dispatched, last_call=last_chosen))


def chosen(*workers, needs_prefill=True, fingerprint=None):
    pair = choose_pair(workers, needs_prefill, fingerprint)
    return pair and (pair.prefill and pair.prefill.worker.status.id, pair.decode.worker.status.id)


def test_load_counts_what_the_worker_reports_and_what_it_has_yet_to():
    workers = [
        worker("p1", reported=3),
        worker("p2", dispatched=2),
        worker("d1", dispatched=3),
        worker("d2", reported=2),
    ]
    assert chosen(*workers) == ("p2", "d2")


def test_workers_with_equal_load_take_turns():
    workers = [worker("p1", last_chosen=4), worker("p2", last_chosen=2), worker("d1", last_chosen=3), worker("d2")]
    assert chosen(*workers) == ("p2", "d2")


@pytest.mark.parametrize("other", [{"revision": "2"}, {"fingerprint": "g"}])
def test_a_pair_never_crosses_revisions_or_weights(other):
    assert chosen(worker("p1"), worker("d1", **other)) is None
    assert chosen(worker("p1"), worker("d1", **other), worker("d2", reported=9)) == ("p1", "d2")


def test_a_job_stays_with_the_weights_that_it_was_tokenised_for():
    workers = [worker("d1", fingerprint="g"), worker("d2", reported=9)]
    assert chosen(*workers, needs_prefill=False, fingerprint="f") == (None, "d2")


@pytest.mark.parametrize(
    ("others", "requests", "expected"), [([], 20, "d1"), ([], 40, "d2"), (["p"], 20, "d2"), (["p"], 5, "d1")]
)
def test_a_long_prefix_is_worth_more_where_it_would_be_computed_again(others, requests, expected):
    cached = worker("d1", reported=requests)
    cached.cached_tokens, cached.prompt_tokens = 32_000, 33_000
    assert chosen(cached, worker("d2"), *map(worker, others), needs_prefill=False)[1] == expected
