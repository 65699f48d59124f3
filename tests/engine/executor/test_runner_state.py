"""What the runner keeps for each sequence, so that a plan carries only changes."""

from functools import partial
from unittest import mock

import msgspec
import pytest
import torch

from baton.engine.executor.input_batch import InputBatch
from baton.engine.executor.kv_pool import step_metadata
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import Engine
from baton.engine.plan import PENDING, SequenceSegment, StepPlan, StepResult
from baton.engine.sampling.sampler import SamplingMetadata, sample
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.kernels.cpu.backend import NativeKernels
from baton.kernels.sampling import torch_sample
from baton.kernels.torch_backend import TorchKernels
from baton.protocol.job import Job, SamplingParams, Tokens
from baton.protocol.kv_cache_spec import KVCacheSpec
from tests.support.checkpoints import reference_model, tiny_checkpoint
from tests.support.scheduling import Bench
from tests.support.steps import CONTEXT_TOKENS, has_penalties, make_prompts, make_runner, whole_segment

CPU = torch.device("cpu")
PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.1}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


def plan_sizes(sampling, length):
    """The encoded sizes of 32 decode steps of 256 streams, and of their first step as a follower gets it."""
    scheduler = Scheduler(PagePool(256 * 260), SchedulerConfig(16, 4096, 256 * length, 256), b"")
    for number in range(256):
        prompt, answer = [number] * (length // 2), [1000] * (length // 2)
        scheduler.add(
            Job(id=str(number), fingerprint="", prompt=prompt, choices=[answer], max_tokens=2090, sampling=sampling)
        )
    assert len(list(scheduler.admit())) == 256
    plans = []
    for _ in range(33):
        plans.append(plan := scheduler.plan())
        scheduler.complete(plan, StepResult([[7]] * 256))
    return [len(msgspec.msgpack.encode(each)) for each in [*plans[1:], plans[0].for_followers()]]


def test_a_plan_for_256_penalised_streams_of_4000_tokens_is_as_small_as_one_with_no_penalties():
    *plain, plain_first = plan_sizes(SamplingParams(), 4000)
    *steps, first = plan_sizes(SamplingParams(**PENALTIES), 4000)
    assert steps == plain and max(steps) < 256 * 24
    assert first - plain_first < 256 * 100  # only the three settings


def test_followers_get_no_history_and_no_mask():
    segment = whole_segment(0, 2, [3, 4], [0], SamplingParams(**PENALTIES), drafts=1)
    plan = StepPlan([msgspec.structs.replace(segment, history=([1, 2], [3]), allowed=[4, b"\xff"])], [9])
    assert plan.for_followers() == StepPlan([segment], [9])
    assert plan.segments[0].history == ([1, 2], [3])


def test_a_block_table_grows_and_a_sliding_one_is_cut_to_its_window():
    batch = InputBatch(4, [0, 6])
    plans = [
        SequenceSegment(0, 14, [1, 1], [[10, 11, 12, 13], [22, 23]]),
        SequenceSegment(0, 16, [1] * 5, [[14, 15], [24, 25]], params=None),
        SequenceSegment(0, 17, [1], [], params=None),  # after rejected draft tokens
        SequenceSegment(0, 18, [1] * 3, [], params=None),
    ]
    steps = [batch.update(StepPlan([segment]))[0] for segment in plans]
    assert [[list(table) for table in step.pages] for step in steps] == [
        [[10, 11, 12, 13], [22, 23]],
        [[10, 11, 12, 13, 14, 15], [22, 23, 24, 25]],
        [[10, 11, 12, 13, 14], [23, 24]],
        [[10, 11, 12, 13, 14, 15], [23, 24, 25]],
    ]


@pytest.mark.parametrize(
    "later", [SequenceSegment(0, 4, [1], [], params=None), SequenceSegment(0, 4, [1] * 5, [[9]], params=None)]
)
def test_no_kernel_gets_a_block_table_that_lacks_a_page(later):
    batch = InputBatch(4)
    batch.update(StepPlan([SequenceSegment(0, 0, [1] * 4, [[7]])]))
    with pytest.raises(ValueError, match="exactly the pages"):
        step_metadata(
            batch.update(StepPlan([later])),
            KVCacheSpec(layers=1, kv_heads=1, head_size=8, page_size=4, dtype="float32"),
        )


def test_a_finished_sequence_is_freed_by_the_next_step_and_one_that_never_ran_is_not_listed():
    bench = Bench()
    first, remote = bench.add([1, 2], 2), bench.add([3] * 9, 2, remote=True)
    bench.scheduler.wait(remote, "remote_kv")
    bench.finish()
    bench.scheduler.end(remote)
    bench.add([2], 2)
    bench.step()
    assert bench.runner.plans[-1].finished == [first.number] and len(bench.runner.batch) == 1


def run(runner, jobs, overlap=False, drafts=0, pages=None):
    """Returns each job's new tokens, the final load and all segments."""
    limits = SchedulerConfig(runner.kv_spec.page_size, CONTEXT_TOKENS, 24, 3, drafts)
    scheduler, events = Scheduler(PagePool(pages or runner.pages), limits, b""), []
    engine = Engine(scheduler, runner, lambda new, _: events.extend(new), overlap)
    for job in jobs:
        scheduler.add(job)
    with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
        while engine.step():
            pass
    answers = [[t for name, e in events if name == job.id and isinstance(e, Tokens) for t in e.tokens] for job in jobs]
    return answers, scheduler.load(), [each for call in launch.call_args_list for each in call.args[0].segments]


def penalised_jobs():
    """The bias makes the answers repeat, so that some draft tokens are accepted and the penalties decide a lot."""
    bias = dict.fromkeys([7, 8, 9], 30.0)
    samplings = [
        {"temperature": 0} | PENALTIES,
        PENALTIES,
        {"frequency_penalty": 0.8},
        {},
        {"repetition_penalty": 1.05},
    ]
    return [
        Job(
            id=str(n),
            fingerprint="",
            prompt=[*prompt, 7],
            max_tokens=90,
            sampling=SamplingParams(seed=n, logit_bias=bias, **each),
        )
        for n, (prompt, each) in enumerate(zip(make_prompts(3, 30, 9, 5, 14), samplings, strict=True))
    ]


def assert_follows_the_formula(folder, job, answer):
    """Each token is sampled anew from transformers' logits, with the penalties of its whole history."""
    assert len(answer) == job.max_tokens
    rest = SamplingParams(temperature=job.sampling.temperature, seed=job.sampling.seed)
    with torch.no_grad():
        logits = reference_model(folder)(torch.tensor([job.prompt + answer[:-1]])).logits[0, len(job.prompt) - 1 :]
    logits[:, list(job.sampling.logit_bias)] += 30
    rows = [has_penalties(row, job.sampling, job.prompt, answer[:at]) for at, row in enumerate(logits)]
    assert sample(torch.stack(rows), [SamplingMetadata(rest, 0, at) for at in range(len(rows))]).tolist() == answer


class DeviceCounts(TorchKernels):
    """It keeps the penalty counts in slots, as a GPU does."""

    def sampler(self):
        return torch_sample


@pytest.fixture(params=["native", "torch", "slots"])
def runner(request, llama):
    """Three slots serve five jobs."""
    make = {"native": NativeKernels, "torch": partial(TorchKernels, CPU), "slots": partial(DeviceCounts, CPU)}
    return make_runner(llama, lambda dtype, shape: make[request.param](dtype), max_requests=3)


def test_penalties_hold_under_overlap_drafts_retraction_and_resumption(llama, runner):
    jobs = penalised_jobs()
    answers, _, _ = run(runner, jobs)
    for job, answer in zip(jobs, answers, strict=True):
        assert_follows_the_formula(llama, job, answer)

    runner.launch(StepPlan([], finished=range(len(jobs))))
    overlapped, _, segments = run(runner, jobs, overlap=True)
    assert overlapped == answers
    assert sum(each.tokens == [PENDING] for each in segments) > 80 * len(jobs)

    runner.launch(StepPlan([], finished=range(len(jobs))))
    crowded, load, segments = run(runner, jobs, overlap=True, drafts=3, pages=62)
    assert crowded == answers
    assert load.retractions and 0 < load.speculated_tokens_accepted < load.speculated_tokens
    assert sum(bool(each.params) for each in segments) <= len(jobs) + load.retractions

    runner.drop_pool()  # This frees the slots too.
    runner.restore_pool()
    runner.restore_graphs()
    resumed = [msgspec.structs.replace(job, choices=[each[:25]]) for job, each in zip(jobs, answers, strict=True)]
    assert run(runner, resumed, overlap=True)[0] == [each[25:] for each in answers]
