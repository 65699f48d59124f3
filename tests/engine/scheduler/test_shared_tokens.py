"""What the choices of a long prompt share gives the same results as a copy for each."""

from hypothesis import given
from hypothesis import strategies as st

from baton.engine.scheduler.sequence_group import COPIED_TOKENS, ForkedTokenList
from baton.engine.spec_decode.prompt_lookup import PromptLookup

TOKENS, BOUND = st.lists(st.integers(0, 9), max_size=6), st.none() | st.integers(-15, 15)


@given(TOKENS, TOKENS, BOUND, BOUND)
def test_shared_tokens_read_as_a_list_does(prompt, answer, start, end):
    shared, whole = ForkedTokenList(prompt, answer), [*prompt, *answer, 7]
    shared.append(7)
    assert (len(shared), shared[start:end]) == (len(whole), whole[start:end])
    assert [*prompt, *answer, 7] == whole, "the job's own lists stay as they were"


def test_a_fork_drafts_from_the_end_of_its_prompt():
    tokens, lookup = ForkedTokenList(list(range(3 * COPIED_TOKENS)), []), PromptLookup(2)
    assert lookup.propose(tokens) == []
    for token in (10_000, 10_001):
        tokens.append(token)
    assert lookup.propose(tokens) == [10_002, 10_003]
