"""The CPU's token counts, against the formula."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from baton.engine.sampling.penalties import SparsePenalties
from baton.engine.sampling.sampler import SamplingMetadata
from baton.protocol.job import SamplingParams
from tests.support.steps import has_penalties

VOCAB, SLOTS = 12, 4
TOKENS = st.lists(st.integers(0, VOCAB - 1), max_size=8)
SAMPLINGS = st.builds(
    SamplingParams,
    repetition_penalty=st.sampled_from([1, 0.5, 1.3]),
    presence_penalty=st.sampled_from([0, -0.7, 0.5]),
    frequency_penalty=st.sampled_from([0, -1, 0.25]),
)
# Each has its parameters, its prompt, its answer at admission, the tokens after that, and draft tokens.
SEQUENCES = st.lists(st.tuples(SAMPLINGS, TOKENS, TOKENS, TOKENS, TOKENS), min_size=1, max_size=SLOTS)


def test_any_history_gives_the_formula_and_drafts_leave_no_trace():
    penalties = SparsePenalties()

    @given(SEQUENCES)
    def check(sequences):
        for number in range(SLOTS):
            penalties.remove(number)
        rows, histories = [], []
        for number, (sampling, prompt, answer, more, drafts) in enumerate(sequences):
            penalties.add(number, prompt, answer)
            for token in more:
                penalties.count(number, token)
            for count in reversed(range(len(drafts) + 1)):
                rows.append(SamplingMetadata(sampling, 0, 0, number, drafts[:count]))
                histories.append((prompt, answer + more + drafts[:count]))
        before = torch.linspace(-3, 3, VOCAB)
        expected = [has_penalties(before, row.sampling, *history) for row, history in zip(rows, histories, strict=True)]
        for _ in range(2):
            penalties.apply(logits := before.repeat(len(rows), 1), rows)
            torch.testing.assert_close(logits, torch.stack(expected))

    check()
