import pytest

from baton.engine.sampling.prompt_lookup import PromptLookup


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


def test_drafts_that_are_always_rejected_become_rare():
    lookup, tokens, checked = PromptLookup(4), [7, 7, 7], 0
    for _ in range(1000):
        if lookup.propose(tokens):
            checked += 1
            lookup.update(0)
        tokens.append(7)
    assert 30 < checked < 40
