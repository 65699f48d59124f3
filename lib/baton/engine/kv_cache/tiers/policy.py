"""What to load for a sequence, and from where. It is pure."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.engine.kv_cache.tiers.load import ChunkSource
from baton.engine.kv_cache.tiers.tier import Tier


@dataclass(frozen=True)
class TierMatch:
    """What one tier has of a prompt."""

    names: frozenset[bytes]
    chunk_seconds: float  # that loading one takes


def choose_pieces(
    hashes: list[bytes],
    pages: list[int],
    wanted: range,
    stocks: Mapping[Tier, TierMatch],
    size: int,
    page_seconds: float,
) -> list[ChunkSource]:
    """The longest run of the `wanted` pages that is quicker to load than to compute, in chunks of `size` pages."""
    useful = [(tier, stock) for tier, stock in stocks.items() if stock.chunk_seconds < size * page_seconds]
    pieces, gain = [], 0.0
    for start in range(wanted.start // size * size, min(wanted.stop, len(hashes) // size * size), size):
        name, first, end = hashes[start + size - 1], max(start, wanted.start), min(start + size, wanted.stop)
        if not (found := next((each for each in useful if name in each[1].names), None)):
            break
        pieces.append(ChunkSource(found[0], name, first - start, pages[first:end]))
        gain += (end - first) * page_seconds - found[1].chunk_seconds
    return pieces if gain > 0 else []
