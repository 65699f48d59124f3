"""What would crash an engine, or overflow a link, is refused at the worker's frontend."""

from types import SimpleNamespace

import msgspec
import pytest

from baton.protocol.job import (
    MAX_CHOICES,
    MAX_GRAMMAR_CHARACTERS,
    MAX_PROMPT_LOGPROBS,
    Job,
    LogitProcessorSpec,
    LogprobEntry,
    PromptLogprobs,
    Tokens,
)
from baton.protocol.wire import JobDispatch, batch_events
from baton.transfer.messages import MAX_MESSAGE_BYTES
from baton.utils.errors import RequestError
from baton.worker.frontend.validation import check_dispatch

CARD = SimpleNamespace(fingerprint="", files_digest="", context_tokens=100_000, vocab_size=10, tasks=("generate",))


@pytest.fixture(autouse=True)
def _one_processor(monkeypatch):
    monkeypatch.setattr("baton.worker.frontend.validation.installed_processors", lambda: {"known": None})


def check(**fields):
    job = Job(**{"id": "", "fingerprint": "", "prompt": [1, 2], "max_tokens": 3} | fields)
    check_dispatch(JobDispatch(job=job), CARD, "decode")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"choices": []}, "choices"),
        ({"choices": [[]] * (MAX_CHOICES + 1)}, "choices"),
        ({"choices": [[], [10]]}, "choices"),
        ({"choices": [[], [-1]]}, "choices"),
        ({"choices": [[], [1, 1, 1]]}, "max_tokens"),
        ({"choices": [[], [1]], "prompt": [1] * 99_999}, "prompt"),
        ({"choices": [[], []], "ended": [2]}, "ended"),
        ({"choices": [[], []], "ended": [-1]}, "ended"),
        ({"ended": [0]}, "ended"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 0, "choices": [[1]]}, "max_tokens"),
        ({"logprobs": -1}, "logprobs"),
        ({"logprobs": 21}, "logprobs"),
        ({"logprobs": 20, "scored_from": 1, "prompt": [1] * 30_000}, "logprobs"),
        ({"scored_from": 0}, "scored_from"),
        ({"scored_from": 3}, "scored_from"),
        ({"scored_from": 1, "choices": [[1]]}, "scored_from"),
        ({"cache_salt": "s" * 1025}, "cache_salt"),
        ({"grammar": "g" * (MAX_GRAMMAR_CHARACTERS + 1)}, "grammar"),
        ({"hidden_states": True, "choices": [[], []], "max_tokens": 1025}, "hidden_states"),
        ({"processor": LogitProcessorSpec("absent")}, "processor"),
        ({"processor": LogitProcessorSpec("known", "{")}, "processor"),
        ({"processor": LogitProcessorSpec("known", "[" * 60_000)}, "processor"),
        ({"processor": LogitProcessorSpec("known", " " * 70_000 + "1")}, "processor"),
    ],
)
def test_a_bad_job_is_refused_by_name(fields, param):
    with pytest.raises(RequestError) as refusal:
        check(**fields)
    assert refusal.value.param == param


def test_jobs_at_the_limits_pass():
    check(choices=[[1, 1, 1], [1, 1]], ended=[0], logprobs=20)
    check(choices=[[]] * MAX_CHOICES, max_tokens=0, scored_from=2, cache_salt="s" * 1024)
    check(
        hidden_states=True, max_tokens=2048, grammar="g" * MAX_GRAMMAR_CHARACTERS, processor=LogitProcessorSpec("known")
    )


@pytest.mark.parametrize("alternatives", [0, 1, 20])
def test_the_most_logprobs_that_a_prompt_may_have_fit_a_rooms_message(alternatives):
    score = LogprobEntry(-0.1, [(200_000, -0.1)] * alternatives)
    scores = PromptLogprobs([score] * (MAX_PROMPT_LOGPROBS // (1 + alternatives)))
    assert len(msgspec.msgpack.encode(scores)) < MAX_MESSAGE_BYTES / 2


def test_no_two_prompts_logprobs_share_a_message():
    events = list(enumerate([PromptLogprobs([]), Tokens([1]), PromptLogprobs([]), *[Tokens([1])] * 5000]))
    assert list(batch_events(events)) == [events[:2], events[2:4098], events[4098:]]


def test_no_two_events_with_hidden_states_share_a_message():
    events = list(enumerate([Tokens([1], hidden=[b"1234"]), Tokens([1])] * 2))
    assert list(batch_events(events)) == [events[:2], events[2:]]
