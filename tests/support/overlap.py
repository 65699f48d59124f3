"""Drafts and grammars under overlap, on a real runner. The same checks serve the CPU, a GPU's stand-ins and a GPU."""

from unittest import mock

import pytest

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import CallQueue, Engine
from baton.engine.plan import StepPlan
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.protocol.job import Job, SamplingParams
from baton_sim.workers.grammar import GRAMMAR, SimulatedGrammars
from tests.support.checkpoints import reference_logprobs
from tests.support.steps import CONTEXT_TOKENS
from tests.support.structured_output import gathered


def jobs_with_drafts_and_a_grammar(max_tokens):
    """Noise decides the tokens, so rounding cannot change them. Most are 7, so most drafts are right."""
    noisy = {"temperature": 25, "top_k": 2, "logit_bias": {7: 100, 8: 55}}
    asked = [
        {"sampling": SamplingParams(**noisy, seed=1)},
        {"sampling": SamplingParams(**noisy, seed=2, frequency_penalty=1)},
        {"sampling": SamplingParams(temperature=1e4, seed=3, presence_penalty=1), "grammar": GRAMMAR},
    ]
    return [
        Job(id=str(n), fingerprint="", prompt=[9 + n, *[7] * 8], max_tokens=max_tokens, logprobs=0, **fields)
        for n, fields in enumerate(asked)
    ]


def run(runner, jobs, overlap, drafts):
    """Returns each job's events, the final load and the plans."""
    spec, inbox, events = runner.kv_spec, CallQueue(), {job.id: [] for job in jobs}
    pool = PagePool(runner.pages, True, None, spec.window_pages, spec.pages_for(32), runner.state_slots)
    grammars = SimulatedGrammars(inbox.call_soon, runner.model.vocab_size)
    limits = SchedulerConfig(spec.page_size, CONTEXT_TOKENS, 32, len(jobs), drafts)
    scheduler = Scheduler(pool, limits, b"", structured_output=grammars)
    engine = Engine(scheduler, runner, lambda new, _: [events[name].append(each) for name, each in new], overlap, inbox)
    for job in jobs:
        scheduler.add(job)
    with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
        while engine.step():
            pass
    runner.launch(StepPlan([], finished=range(len(jobs))))
    return list(events.values()), scheduler.load(), [call.args[0] for call in launch.call_args_list]


def assert_overlap_changes_nothing(runner, folder, tolerance, max_tokens=60, reference=None):
    """Tokens equal those of single steps in turn, by `reference` if given. Logprobs equal transformers'.

    Returns how many steps the overlapped run took.
    """
    jobs = jobs_with_drafts_and_a_grammar(max_tokens)
    expected, _, _ = run(reference or runner, jobs, overlap=False, drafts=0)
    runner.memory.fill_(0xFF)
    answers, load, plans = run(runner, jobs, overlap=True, drafts=3)
    assert list(map(gathered, answers)) == list(map(gathered, expected))
    for job, events in zip(jobs, answers, strict=True):
        tokens = gathered(events)
        logprobs = reference_logprobs(folder, job.prompt + tokens[:-1])[len(job.prompt) - 1 :]
        scores = [score.logprob for score in gathered(events, "scores")]
        assert scores == pytest.approx(logprobs[range(max_tokens), tokens].tolist(), abs=tolerance)

    segments = [each for plan in plans for each in plan.segments]
    assert any(each.unverified and each.drafts for each in segments) == (not runner.state_slots)
    assert 0 < load.speculated_tokens_accepted < load.speculated_tokens and load.jumped_tokens
    assert any(plan.masks_pending for plan in plans) and any(each.discarded for each in segments)
    return len(plans)
