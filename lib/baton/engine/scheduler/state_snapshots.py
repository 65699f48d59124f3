"""Where the recurrent state of a sequence is cached, so that later requests can have a prefix hit.

There are three places: near the end of its prompt, where its prompt branches off an earlier one, and at the last page
boundary of its answer.
"""

from baton.engine.kv_cache.state_pool import MIN_BRANCH_PAGES, StatePool
from baton.engine.plan import PENDING, SequenceSegment
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.kv_cache_spec import state_snapshot_position


def prompt_snapshot_positions(sequence: Sequence, page_size: int) -> list[int]:
    """The positions in an admitted sequence's prompt that it is to cache. Some may lie behind it."""
    assert sequence.block_table.state
    positions, branch_point = (
        [state_snapshot_position(len(sequence.job.prompt), page_size)],
        sequence.block_table.state.branch_point,
    )
    if 0 < branch_point * page_size <= positions[0] - MIN_BRANCH_PAGES * page_size:
        positions.insert(0, branch_point * page_size)
    return [each for each in positions if each <= sequence.seq_group.shared_tokens]


def plan_states(pool: StatePool, step: list[tuple[Sequence, SequenceSegment]], page_size: int) -> None:
    """Gives each segment its slots. One must be available for each draft token, and for each mask that is pending."""
    reserved = sum([it.tokens[0] == PENDING if sequence.matcher else it.drafts for sequence, it in step])
    for sequence, segment in step:
        assert sequence.block_table.state
        drafts = 0 if sequence.matcher else segment.drafts  # A grammar's jump cannot be rejected.
        start, last, prompt_length = segment.start, segment.start + len(segment.tokens), len(sequence.job.prompt)
        # Of the answer's page boundaries, only the last before the drafts counts, and those among the drafts.
        first = (last - drafts) // page_size * page_size
        wanted = [each for each in range(first, last + 1, page_size) if each >= prompt_length]
        if start < prompt_length:
            wanted = prompt_snapshot_positions(sequence, page_size) + wanted
        snapshots = [each for each in wanted if start < each <= min(last, sequence.seq_group.shared_tokens)]
        tentative = bool(sequence.matcher) and segment.tokens[0] == PENDING  # Its mask may come too late.
        reserved -= drafts + tentative
        segment.state = pool.plan(
            sequence.block_table.state, start, last - drafts, drafts, snapshots, reserved, tentative
        )
