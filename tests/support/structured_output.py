"""Runs an engine that has grammars. The same check of a runner serves the CPU, stand-ins for a GPU, and a GPU."""

import re
import time
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import CallQueue, Engine
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.engine.structured_output.manager import StructuredOutputManager
from baton.protocol.job import Job, SamplingParams, Tokens
from baton.store.weights.checkpoint import read_checkpoint
from baton.worker.core.grammar_tokenizer import grammar_tokenizer
from tests.support.checkpoints import END_TOKEN, reference_logprobs, reference_model
from tests.support.steps import CONTEXT_TOKENS, GREEDY, make_prompts

PATTERN = r"name=[a-z]{3}; face=😀; age=[0-9]{2}\."


def tokenizer_of(folder, **card):
    read = read_checkpoint(folder)
    fields = {"files": read.files, "end_tokens": read.end_tokens, "vocab_size": read.config["vocab_size"]}
    return grammar_tokenizer(SimpleNamespace(**fields | card))


def run_until_idle(engine):
    deadline = time.monotonic() + 60
    while (stepped := engine.step()) or (load := engine.scheduler.load()).running + load.waiting:
        assert time.monotonic() < deadline, "the engine never went idle"
        if not stepped:
            time.sleep(0.0005)


def run_jobs(runner, folder, asked, overlap=False, batch=64, drafts=0):
    """The events of each job, and the final load."""
    limits = SchedulerConfig(runner.kv_spec.page_size, CONTEXT_TOKENS, batch, 8, drafts)
    inbox, events, vocab_size = CallQueue(), defaultdict(list), read_checkpoint(folder).config["vocab_size"]
    grammars = StructuredOutputManager(inbox, lambda: tokenizer_of(folder), vocab_size)
    scheduler = Scheduler(PagePool(runner.pages), limits, b"", structured_output=grammars)
    engine = Engine(scheduler, runner, lambda new, _: [events[name].append(each) for name, each in new], overlap, inbox)
    for number, fields in enumerate(asked):
        scheduler.add(Job(id=str(number), fingerprint="", **{"prompt": make_prompts(9)[0], "max_tokens": 60} | fields))
    run_until_idle(engine)
    assert not scheduler.load().pages.in_use
    return [events[str(number)] for number in range(len(asked))], scheduler.load()


def gathered(events, field="tokens", choice=0):
    own = [event for event in events if isinstance(event, Tokens) and event.choice == choice]
    return [item for event in own for item in getattr(event, field)]


def assert_guided_answers_match_transformers(runner, folder, tolerance, overlap=False):
    """Whatever the sampler is told, answers match. Forced tokens have the model's own scores and hidden states."""
    guided = {"grammar": LLMatcher.grammar_from_regex(PATTERN), "end_tokens": [END_TOKEN]}
    samplings = [
        GREEDY,
        SamplingParams(temperature=1e30, top_k=200, seed=1),
        SamplingParams(temperature=0.01, top_p=0.5, min_p=0.1, logit_bias={0: 100, END_TOKEN: 100}),
        SamplingParams(frequency_penalty=2, presence_penalty=2, repetition_penalty=100, seed=2),
    ]
    asked = [guided | {"sampling": each, "logprobs": 1, "hidden_states": True} for each in samplings]
    (*answers, free), load = run_jobs(runner, folder, [*asked, {"max_tokens": 20}], overlap)
    assert load.jumped_tokens >= 15 * len(asked) and len(gathered(free)) == 20
    assert all(event.hidden is None and not event.jumped for event in free if isinstance(event, Tokens))

    tokenizer, prompt = tokenizer_of(folder), make_prompts(9)[0]
    for sampling, events in zip(samplings, answers, strict=True):
        tokens = gathered(events)
        assert re.fullmatch(PATTERN, tokenizer.decode_str(tokens[:-1])) and tokens[-1] == END_TOKEN
        logprobs = reference_logprobs(folder, prompt + tokens[:-1])[len(prompt) - 1 :]
        scores = [score.logprob for score in gathered(events, "scores")]
        assert scores == pytest.approx(logprobs[range(len(tokens)), tokens].tolist(), abs=tolerance)
        with torch.inference_mode():
            states = reference_model(folder).model(torch.tensor([prompt + tokens[:-1]])).last_hidden_state
        hidden = [np.frombuffer(each, "<f4") for each in gathered(events, "hidden")]
        np.testing.assert_allclose(hidden, states[0, len(prompt) - 1 :], atol=tolerance)
        if sampling is GREEDY:
            letters = tokenizer.tokenize_str("abcdefghijklmnopqrstuvwxyz")
            assert all(logprobs[at, tokens[at]] >= logprobs[at, letters].max() - tolerance for at in (5, 6, 7))
