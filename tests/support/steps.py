"""Drives a runner by hand, with no scheduler. The same checks run on the CPU, on stand-ins for a GPU, and on a GPU."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from baton.engine.executor.model_runner import ModelRunner
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import Engine
from baton.engine.plan import PENDING, LayerHooks, SequenceParams, SequenceSegment, StateIndices, StepPlan
from baton.engine.sampling.batch_sampler import BatchSampler
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.kernels.cpu.backend import NativeKernels, available_levels
from baton.kernels.torch_backend import TorchKernels
from baton.models.registry import build_model
from baton.protocol.job import Job, PromptLogprobs, SamplingParams, Tokens
from baton.store.weights.checkpoint import read_checkpoint
from tests.support.checkpoints import GEMMA3, reference_logprobs

GREEDY = SamplingParams(temperature=0)
CONTEXT_TOKENS = 128
BACK_ENDS = {"torch": lambda dtype, _: TorchKernels(torch.device("cpu"), torch.float32)} | {
    level: partial(lambda level, dtype, _: NativeKernels(dtype, level), level) for level in available_levels()
}
MODELS = {
    "llama": {"architecture": "llama"},
    "window": {"architecture": "mistral", "sliding_window": 6},
    "head norms": {"architecture": "qwen3"},
    "gemma 3": GEMMA3,
    "group of 7, two windows": {
        "architecture": "qwen2",
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 1,
    },
}


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads spend far longer waiting for each other than these tiny tensors take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def make_runner(
    folder,
    make_kernels,
    dtype="float32",
    page_size=4,
    max_requests=8,
    context=CONTEXT_TOKENS,
    fp8=False,
    quantization=None,
    make_drafter=None,
    **options,
):
    """`make_kernels` takes a dtype and a shape, and `make_drafter` the loaded model. The pool starts full of NaN."""
    checkpoint, stored = replace(read_checkpoint(folder), quantization=quantization), getattr(torch, dtype)
    model = build_model(checkpoint.config)
    kv_spec = model.kv_cache_spec(page_size, dtype, model.kv_scales(checkpoint) if fp8 else ())
    model.load_weights(checkpoint, make_kernels(stored, model.attention_shape(kv_spec)), stored, context)
    options.setdefault("state_slots", 24 if kv_spec.state else 0)
    options["drafter"] = make_drafter and make_drafter(model)
    runner = ModelRunner(model, kv_spec, kv_spec.pool_pages(1024), 512, max_requests, **options)
    runner.memory.fill_(0xFF)
    return runner


def whole_segment(number, start, tokens, pages, sampling=None, drafts=0, history=None, **params):
    """One that stands alone, in one cache group. It samples if it has `sampling`."""
    params = SequenceParams(sampling or SamplingParams(), **params)
    return SequenceSegment(number, start, tokens, [pages], sampling is not None, drafts, params, history=history)


def has_penalties(logits, sampling, prompt, answer):
    """A copy of one row, with the penalties applied token by token."""
    logits = logits.clone()
    for token in {*prompt, *answer}:
        logits[token] *= sampling.repetition_penalty if logits[token] < 0 else 1 / sampling.repetition_penalty
    for token in set(answer):
        logits[token] -= sampling.presence_penalty + sampling.frequency_penalty * answer.count(token)
    return logits


def make_prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(3, 256) for _ in range(length)] for length in lengths]


def generate(runner, prompts, counts, chunk=7, overlap=False, hooks=None, sampling=GREEDY, adapters=None, eager=False):
    """Each prompt's `count` tokens. Pages are scattered, and each step takes the sequences in a new order.

    With `overlap`, a step is launched before the previous one's result is taken. With `eager`, none uses a graph.
    """
    rng = random.Random(0)
    pages_for, free = runner.kv_spec.pages_for, rng.sample(range(runner.pages), runner.pages)
    tokens, planned = [list(prompt) for prompt in prompts], [0] * len(prompts)
    in_flight = []

    def advance(number):
        start, prompt = planned[number], prompts[number]
        new = tokens[number][start : start + chunk] or [PENDING]
        planned[number] = end = start + len(new)
        added = [[free.pop() for _ in range(pages_for(end) - pages_for(start))] for _ in runner.kv_spec.groups]
        segment = SequenceSegment(number, start, new, added, end >= len(prompt), params=None)
        if runner.state_slots:
            slot = runner.state_slots - 1 - number
            segment.state = StateIndices(slot if start else None, [(len(new) - 1, slot)])
        if not start:
            segment.params = SequenceParams(sampling, 0, len(prompt), adapter=adapters[number] if adapters else "")
            segment.history = (prompt, []) if sampling.has_penalties else None
        return segment

    def finish():
        plan, result = in_flight.pop(0)
        for segment, sampled in zip(plan.segments, result().tokens, strict=True):
            tokens[segment.sequence] += sampled

    while active := [n for n, prompt in enumerate(prompts) if planned[n] < len(prompt) + counts[n] - 1]:
        plan = StepPlan([advance(number) for number in rng.sample(active, len(active))])
        plan.awaits_kv = eager
        in_flight.append((plan, runner.launch(plan, hooks or (LayerHooks() if eager else None))))
        if len(in_flight) > overlap:
            finish()
    if in_flight:
        finish()
    runner.launch(StepPlan([], finished=range(len(prompts))))
    return [whole[len(prompt) :] for whole, prompt in zip(tokens, prompts, strict=True)]


def generate_with_logprobs(runner, prompts, counts, **options):
    """The answers, and for each the [count, vocabulary] logprobs that its tokens were sampled from."""
    rows, sample = [[] for _ in prompts], BatchSampler.sample

    def spy(sampler, segments, inputs, logits, *others):
        sampling = [segment for segment in segments if segment.samples]
        for segment, row in zip(sampling, logits.float().log_softmax(-1), strict=True):
            rows[segment.sequence].append(row)
        return sample(sampler, segments, inputs, logits, *others)

    with mock.patch.object(BatchSampler, "sample", spy):
        answers = generate(runner, prompts, counts, **options)
    return answers, [torch.stack(each).cpu() for each in rows]


def assert_matches_transformers(runner, folder, tolerance, **options):
    """Prefill, extend and decode in mixed steps, then decode alone as the batch shrinks from five sequences to one."""
    prompts, counts = make_prompts(1, 4, 5, 16, 23), [14, 12, 10, 6, 3]
    answers, logprobs = generate_with_logprobs(runner, prompts, counts, **options)
    assert [len(answer) for answer in answers] == counts
    for prompt, answer, actual in zip(prompts, answers, logprobs, strict=True):
        expected = reference_logprobs(folder, prompt + answer[:-1])[len(prompt) - 1 :]
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
        assert actual[range(len(answer)), answer].equal(actual.amax(-1))


def assert_scores_match_transformers(runner, folder, tolerance, overlap=False, drafts=0):
    """Jobs that ask for logprobs run through the engine beside one that does not. Return the final load."""
    short, repeating, long = make_prompts(3, 4, 100)
    # The bias and the penalty must not show in the logprobs. They make the answer repeat, so drafts are accepted.
    loops = SamplingParams(temperature=0, logit_bias={7: 100}, repetition_penalty=1.1)
    asked = [
        {"prompt": short},
        {"prompt": repeating, "logprobs": 0, "sampling": loops},
        {"prompt": long, "logprobs": 5, "scored_from": 2, "choices": [[], []]},
        {"prompt": short, "logprobs": 2, "scored_from": 1, "sampling": GREEDY},
    ]
    jobs = [Job(id=str(n), fingerprint="", max_tokens=12, **fields) for n, fields in enumerate(asked)]
    pool = PagePool(
        runner.pages, True, None, runner.kv_spec.window_pages, runner.kv_spec.pages_for(90), runner.state_slots
    )
    scheduler = Scheduler(pool, SchedulerConfig(runner.kv_spec.page_size, CONTEXT_TOKENS, 90, 8, drafts), b"")
    events = []
    engine = Engine(scheduler, runner, lambda new, _: events.extend(new), overlap)
    for job in jobs:
        scheduler.add(job)
    while engine.step():
        pass

    assert all(event.scores is None for name, event in events if name == "0" and isinstance(event, Tokens))
    for job in jobs[1:]:
        own = [event for name, event in events if name == job.id]
        for choice in job.open_choices:
            answers = [event for event in own if isinstance(event, Tokens) and event.choice == choice]
            tokens = job.prompt + [token for event in answers for token in event.tokens]
            scored = [event for event in own if isinstance(event, PromptLogprobs)] + answers
            scores, start = [score for event in scored for score in event.scores], job.scored_from or len(job.prompt)
            expected = reference_logprobs(folder, tokens[:-1])[start - 1 :]
            assert len(tokens) == len(job.prompt) + 12
            for score, token, row in zip(scores, tokens[start:], expected, strict=True):
                ids, values = [token, *(each for each, _ in score.alternatives)], [v for _, v in score.alternatives]
                assert [score.logprob, *values] == pytest.approx(row[ids].tolist(), abs=tolerance)
                assert values == pytest.approx(row.topk(job.logprobs).values.tolist(), abs=tolerance)
    return scheduler.load()


class Hooks:
    """Notes each call, and copies a layer at the moment that it is said to be written."""

    def __init__(self, runner):
        self.runner, self.calls, self.copies = runner, [], {}

    def before_layer(self, layer):
        self.calls.append(("before", layer))

    def after_layer(self, layer, written):
        self.calls.append(("after", layer))
        written()
        self.copies[layer] = self.runner.pool[layer].clone()
