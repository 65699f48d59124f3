"""Grammars, logit processors and hidden states, on a real runner."""

import json
import re
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from llguidance import LLMatcher

from baton.config.plugins import installed_processors
from baton.engine.executor.cpu_graphs import CpuGraphs
from baton.engine.sampling.logits_processing import load_processors
from baton.kernels.cpu.backend import NativeKernels
from baton.kernels.cuda.flashinfer_backend import FlashInferKernels
from baton.kernels.torch_backend import TorchKernels
from baton.protocol.job import Failed, LogitProcessorSpec, SamplingParams
from baton.utils.errors import BatonError
from tests.support import processors
from tests.support.checkpoints import END_TOKEN, reference_tokens, tiny_checkpoint
from tests.support.flashinfer import Library
from tests.support.steps import GREEDY, make_prompts, make_runner
from tests.support.structured_output import (
    PATTERN,
    assert_guided_answers_match_transformers,
    gathered,
    run_jobs,
    tokenizer_of,
)

VOCAB_SIZE = 300  # more than the tokenizer has, and no multiple of 32
GUIDED = {"grammar": LLMatcher.grammar_from_regex(PATTERN), "end_tokens": [END_TOKEN]}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), vocab_size=VOCAB_SIZE)


@pytest.fixture
def activate(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield processors.activate
    installed_processors.cache_clear()


@pytest.fixture
def runner(llama, activate, tmp_path):
    activate(processors.install(tmp_path))
    return make_runner(llama, lambda dtype, shape: NativeKernels(dtype))


def test_guided_answers_equal_transformers(llama, runner):
    assert_guided_answers_match_transformers(runner, llama, 1e-4)
    plain = make_runner(llama, lambda dtype, shape: TorchKernels(torch.device("cpu"), torch.float32))
    assert_guided_answers_match_transformers(plain, llama, 1e-4, overlap=True)


@pytest.mark.slow
def test_guided_answers_equal_transformers_on_a_gpus_stand_ins(llama, monkeypatch):
    Library(monkeypatch)
    runner = make_runner(llama, partial(FlashInferKernels, torch.device("cpu")), "float16")
    assert_guided_answers_match_transformers(runner, llama, 0.03, overlap=True)


def test_neither_jumps_nor_logprobs_change_a_token(llama, runner):
    job = GUIDED | {"sampling": SamplingParams(seed=3, frequency_penalty=1), "choices": [[], []]}
    with mock.patch.object(CpuGraphs, "replay", autospec=True, side_effect=CpuGraphs.replay) as replay:
        [jumping], load = run_jobs(runner, llama, [job], drafts=4)
    assert load.jumped_tokens > 30 and not load.speculated_tokens
    assert any(segment.drafts for call in replay.call_args_list for segment in call.args[1])
    [stepping], load = run_jobs(runner, llama, [job], batch=1)
    assert not load.jumped_tokens
    [scored], _ = run_jobs(runner, llama, [job | {"logprobs": 2, "hidden_states": True}])
    first, second = ([gathered(each, choice=choice) for each in (jumping, stepping, scored)] for choice in (0, 1))
    assert first == first[:1] * 3 and second == second[:1] * 3 and first != second


def test_free_text_never_takes_padding_or_a_special_token(llama, runner):
    tempting = SamplingParams(logit_bias=dict.fromkeys([0, 1, *range(259, VOCAB_SIZE)], 100))
    job = {"grammar": LLMatcher.grammar_from_regex(r"(.|\n)*"), "sampling": tempting}
    [events], _ = run_jobs(runner, llama, [job])
    assert len(gathered(events)) == 60 and set(gathered(events)) <= set(range(3, 259))


def test_hidden_states_are_kept_only_for_accepted_drafts(llama, runner):
    job = {"sampling": SamplingParams(temperature=0.3, logit_bias={7: 100, 8: 100}), "hidden_states": True}
    [speculating], load = run_jobs(runner, llama, [job], drafts=3)
    [stepping], _ = run_jobs(runner, llama, [job])
    assert 0 < load.speculated_tokens_accepted < load.speculated_tokens
    ours, theirs = (bytearray().join(gathered(each, "hidden")) for each in (speculating, stepping))
    assert len(ours) == 60 * 128 * 4
    torch.testing.assert_close(
        *(torch.frombuffer(each, dtype=torch.float32) for each in (ours, theirs)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("overlap", [False, True])
def test_a_processor_sees_its_parameters_and_every_token(llama, runner, overlap):
    job = {"processor": LogitProcessorSpec("count_up", '{"step": 100}'), "prompt": [5, 6], "max_tokens": 12}
    (fresh, resumed), load = run_jobs(runner, llama, [job, job | {"choices": [[1]]}], overlap, drafts=3)
    assert gathered(fresh) == [106, 206, 6] * 4 and gathered(resumed) == ([101, 201, 1] * 4)[:11]
    assert not load.speculated_tokens


def test_a_processor_chooses_among_what_a_grammar_allows(llama, runner):
    tokenizer = tokenizer_of(llama)
    kept = [LogitProcessorSpec("bans_all", json.dumps(tokenizer.tokenize_str(text))) for text in ("q7", "q")]
    (whole, stuck), _ = run_jobs(runner, llama, [GUIDED | {"processor": each} for each in kept])
    assert tokenizer.decode_str(gathered(whole)[:-1]) == "name=qqq; face=😀; age=77."
    assert isinstance(stuck[-1], Failed) and "left no token" in stuck[-1].message


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("name", "tokens", "reason"),
    [
        ("raises", 2, "KeyError: 'no third token'"),
        ("bans_all", 0, "left no token"),
        ("returns_nothing", 0, "300 logits"),
    ],
)
def test_a_processor_that_fails_ends_only_its_job(llama, runner, overlap, name, tokens, reason):
    asked = [{"processor": LogitProcessorSpec(name), "choices": [[], []]}, {"sampling": GREEDY, "max_tokens": 8}]
    (failed, other), _ = run_jobs(runner, llama, asked, overlap)
    assert [event for event in failed if isinstance(event, Failed)] == failed[-1:]
    assert failed[-1].code == "invalid_request" and re.search(f"'{name}' failed: .*{reason}", failed[-1].message)
    assert len(gathered(failed)) == tokens
    assert gathered(other) == reference_tokens(llama, make_prompts(9)[0], 8)


def test_a_processor_that_cannot_be_loaded_is_named(activate, tmp_path):
    activate(processors.install(tmp_path, ["absent"]))
    with pytest.raises(BatonError, match="logit processor 'absent'"):
        load_processors()
