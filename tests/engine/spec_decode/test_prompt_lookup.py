import pytest

from baton.engine.spec_decode.prompt_lookup import PromptLookup


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4]),
        ([3, 4, 0, 1, 2, 3, 4, 5, 0xD800, 200_000, 8, 1, 2, 3, 4], [5, 0xD800, 200_000]),
    ],
)
def test_drafts_follow_the_longest_match_and_go_no_further_than_it_is_trusted(tokens, drafts):
    assert PromptLookup(3).propose(tokens) == drafts


@pytest.mark.parametrize(
    ("in_flight", "drafts"),
    [([], [4, 5]), ([3, 4], [6, 7]), ([3, 0], [5, 6]), ([0, 4], [4, 5]), ([3, 4, 5, 6, 7, 1], [])],
)
def test_drafts_behind_a_step_skip_the_tokens_that_it_is_expected_to_give(in_flight, drafts):
    assert PromptLookup(3).propose([1, 2, 3, 4, 5, 6, 7, 1, 2], in_flight) == drafts


def test_drafts_that_are_always_rejected_become_rare():
    lookup, tokens, checked = PromptLookup(4), [7, 7, 7], 0
    for _ in range(1000):
        if lookup.propose(tokens):
            checked += 1
            lookup.update(0)
        tokens.append(7)
    assert 30 < checked < 40
