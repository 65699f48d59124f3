"""What the choices of a long prompt share gives the same results as a copy for each."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from baton.engine.plan import SamplingMetadata, Segment, StepPlan
from baton.engine.sampling import sampler
from baton.engine.sampling.prompt_lookup import PromptLookup
from baton.engine.scheduler.sequence_group import COPIED_TOKENS, SharedTokens
from baton.protocol.job import SamplingParams

TOKENS, BOUND = st.lists(st.integers(0, 9), max_size=6), st.none() | st.integers(-15, 15)


@given(TOKENS, TOKENS, BOUND, BOUND)
def test_shared_tokens_read_as_a_list_does(prompt, answer, start, end):
    shared, whole = SharedTokens(prompt, answer), [*prompt, *answer, 7]
    shared.append(7)
    assert (len(shared), shared[start:end]) == (len(whole), whole[start:end])
    assert [*prompt, *answer, 7] == whole, "the job's own lists stay as they were"


def test_a_fork_drafts_from_the_end_of_its_prompt():
    tokens, lookup = SharedTokens(list(range(3 * COPIED_TOKENS)), []), PromptLookup(2)
    assert lookup.guess(tokens) == []
    for token in (10_000, 10_001):
        tokens.append(token)
    assert lookup.guess(tokens) == [10_002, 10_003]


def test_penalties_in_batches_equal_those_of_each_row_alone(monkeypatch):
    monkeypatch.setattr(sampler, "_PENALISED_AT_ONCE", 5)
    long, short = [1, 2, 2, 3] * 2000, [4, 4]
    sampling = SamplingParams(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    draws = [
        SamplingMetadata(sampling, 0, 0, prompt, [row, row, 1]) for row, prompt in enumerate([long, long, short, long])
    ]
    draws.insert(2, SamplingMetadata(SamplingParams(), 0, 0))
    logits = torch.linspace(-3, 3, 30).view(5, 6)
    expected = logits.clone()
    for row, draw in zip(expected, draws, strict=True):
        for token in {*draw.prompt, *draw.answer}:
            row[token] *= 2 if row[token] < 0 else 0.5
        for token in set(draw.answer):
            row[token] -= 0.5 + 0.25 * draw.answer.count(token)
    sampler.apply_penalties(logits, draws)
    torch.testing.assert_close(logits, expected)


def test_ranks_that_do_not_sample_get_no_history():
    plan = StepPlan([Segment(0, 2, [3, 4], [0], SamplingMetadata(SamplingParams(), 1, 1, [1, 2], [3]), drafts=1)])
    assert plan.without_histories() == StepPlan(
        [Segment(0, 2, [3, 4], [0], SamplingMetadata(SamplingParams(), 1, 1), drafts=1)]
    )
    assert plan.segments[0].draw.prompt == [1, 2]
