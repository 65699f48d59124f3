"""Decides which chunks to load for a sequence, and from which tier. It does no I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.engine.kv_cache.tiers.base import Tier
from baton.engine.kv_cache.tiers.load import ChunkSource
from baton.protocol.kv_cache_spec import window_start


@dataclass(frozen=True)
class TierMatch:
    """The chunks of a prompt that one tier has."""

    hashes: frozenset[bytes]
    chunk_seconds: float  # the time to load one


def choose_chunks(
    hashes: list[bytes], wanted: range, matches: Mapping[Tier, TierMatch], size: int, window: int, page_seconds: float
) -> list[ChunkSource]:
    """The chunks that supply the longest prefix of the `wanted` pages, if loading them is quicker than computing.

    A chunk has `size` pages. If every layer slides, `window` is the largest in pages, and no earlier chunk is read.
    """
    useful = {tier: match for tier, match in matches.items() if match.chunk_seconds < size * page_seconds}
    run: list[ChunkSource] = []  # since the last missing chunk
    best, length = run, 0
    for start in range(wanted.start // size * size, min(wanted.stop, len(hashes) // size * size), size):
        block_hash, pages = hashes[start + size - 1], range(max(start, wanted.start), min(start + size, wanted.stop))
        if tier := next((tier for tier, match in useful.items() if block_hash in match.hashes), None):
            run.append(ChunkSource(tier, block_hash, start, pages))
            if run[0].start <= max(wanted.start, window_start(window, pages.stop)):
                best, length = run, len(run)
        elif window:
            run = []
        else:
            break
    if not length:
        return []
    end = best[length - 1].pages.stop
    chunks = [each for each in best[:length] if each.pages.stop > window_start(window, end)]
    load_seconds = sum(useful[each.tier].chunk_seconds for each in chunks)
    return chunks if load_seconds < (end - wanted.start) * page_seconds else []
