"""A draft model on a real runner. The same checks serve the CPU, a GPU's stand-ins and a GPU."""

import shutil
from collections import defaultdict

import torch
from safetensors.torch import load_file, save_file

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import CallQueue, Engine
from baton.engine.plan import DRAFT, StepPlan
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.engine.spec_decode.draft_contexts import ProposerLimits
from baton.engine.spec_decode.draft_scheduler import DraftScheduler
from baton.engine.spec_decode.drafter import Drafter
from baton.engine.spec_decode.proposer import DraftModelProposer
from baton.models.registry import build_model
from baton.protocol.job import Job, SamplingParams, Tokens
from baton.store.weights.checkpoint import read_checkpoint
from baton_sim.workers.grammar import GRAMMAR, SimulatedGrammars
from tests.support.checkpoints import reference_logprobs
from tests.support.steps import CONTEXT_TOKENS, GREEDY, make_prompts, make_runner

LIMITS = ProposerLimits(draft_tokens=3, slots=4, context_tokens=512)


def blurred(source, folder, noise=0.05):
    """A copy of a checkpoint with noise on its weights. It often picks the same token, but not always."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    generator, tensors = torch.Generator().manual_seed(0), sorted(load_file(source / "model.safetensors").items())
    noisy = {name: (it * (1 + noise * torch.randn(it.shape, generator=generator))).to(it.dtype) for name, it in tensors}
    save_file(noisy, folder / "model.safetensors", {"format": "pt"})
    return folder


def runner_with_draft(folder, draft_folder, make_kernels, dtype="float32", limits=LIMITS, **options):
    def make_drafter(target):
        checkpoint, stored = read_checkpoint(draft_folder), getattr(torch, dtype)
        model = build_model(checkpoint.config)
        kv_spec = model.kv_cache_spec(options.get("page_size", 4), dtype)
        kernels = make_kernels(stored, model.attention_shape(kv_spec))
        drafter = Drafter(limits, DraftModelProposer, kv_spec, target)
        drafter.set_weights(model.load_weights(checkpoint, kernels, stored, limits.context_tokens))
        return drafter

    runner = make_runner(folder, make_kernels, dtype, make_drafter=make_drafter, **options)
    runner.drafter._proposer.pool.memory.fill_(0xFF)
    return runner


def job(name, prompt, max_tokens=24, sampling=GREEDY, **fields):
    return Job(id=str(name), fingerprint="", prompt=prompt, max_tokens=max_tokens, sampling=sampling, **fields)


def varied_jobs(max_tokens=24):
    """Greedy, seeded, penalised, forked and guided."""
    asked = [
        {},
        {"sampling": SamplingParams(temperature=0.7, top_p=0.9, seed=1), "choices": [[], []]},
        {"sampling": SamplingParams(temperature=0.5, top_k=20, seed=2, frequency_penalty=1, repetition_penalty=1.3)},
        {"sampling": SamplingParams(temperature=1e4, seed=3), "grammar": GRAMMAR},
    ]
    prompts = make_prompts(5, 45, 9, 3)
    return [job(n, prompts[n], max_tokens, **fields) for n, fields in enumerate(asked)]


class DraftEngine(Engine):
    """It notes the answers, and every proposal with the tokens that it followed. Prompt lookup stays silent."""

    def __init__(self, runner, drafts=True, overlap=False, pages=None, context=CONTEXT_TOKENS, scheduler=None):
        spec, inbox, limits = runner.kv_spec, CallQueue(), runner.drafter.limits if drafts else None
        pool = PagePool(pages or runner.pages, True, None, spec.window_pages, spec.pages_for(32), runner.state_slots)
        config = SchedulerConfig(spec.page_size, context, 32, 8, limits.draft_tokens if limits else 0)
        grammars = SimulatedGrammars(inbox.call_soon, runner.model.vocab_size)
        scheduler = Scheduler(pool, config, b"", structured_output=grammars, drafts=scheduler or DraftScheduler(limits))
        super().__init__(scheduler, runner, self._note, overlap, inbox)
        self.answers, self.proposals, self.plans = defaultdict(list), [], []

    def _note(self, events, load):
        for name, event in events:
            if isinstance(event, Tokens):
                self.answers[name, event.choice] += event.tokens

    def _complete(self, plan, wait_for_result):
        result = wait_for_result()
        self.plans.append(plan)
        for request in plan.drafts.requests if plan.drafts else ():
            sequence = self.scheduler._live[(segment := plan.segments[request.segment]).sequence]
            if request.count and not sequence.ended:
                assert segment.tokens[-1] == DRAFT
                self.proposals.append((sequence.tokens[request.first :], result.drafts[sequence.number]))
        super()._complete(plan, lambda: result)

    def answer(self, jobs=()):
        for each in jobs:
            self.scheduler.add(each)
        while self.step():
            pass
        self._runner.launch(StepPlan([], finished=range(64)))
        return dict(self.answers)


def assert_proposals_are_greedy(engine, draft, tolerance=1e-3):
    """Each draft token is the draft model's best after the true tokens, so its KV was right."""
    assert engine.proposals
    for context, drafts in engine.proposals:
        logprobs = reference_logprobs(draft, context + drafts[:-1])[len(context) - 1 :]
        assert (logprobs.amax(1) - logprobs[range(len(drafts)), drafts]).max() <= tolerance


def assert_drafts_change_nothing(runner, jobs, overlap, reference=None, **options):
    """Returns the engine that drafted."""
    expected = DraftEngine(reference or runner, drafts=False).answer(jobs)
    runner.memory.fill_(0xFF)
    engine = DraftEngine(runner, overlap=overlap, **options)
    assert engine.answer(jobs) == expected
    load = engine.scheduler.load()
    assert engine.proposals and 0 < load.speculated_tokens_accepted < load.speculated_tokens
    return engine
