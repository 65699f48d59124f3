"""The host time to build a long prompt's descriptors between unequal ranks, from its page numbers to NIXL's lists."""

import importlib
import time

import numpy as np

from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.transfer.copy_ranges import KVPoolPair
from baton.transfer.descriptors import descriptors_of
from baton.transfer.head_mapping import RankRoutes
from baton.transfer.transports.nixl import installed_variant
from baton.transfer.transports.nixl_agent import BaseAddress, descriptor_lists
from baton.utils.errors import BatonError

LLAMA_8B = KVCacheSpec(layers=32, kv_heads=8, head_size=128, page_size=16, dtype="bfloat16")
TOKENS = 8192
DECODE_RANKS = 4  # Prefill has one.
DESCRIPTORS = LLAMA_8B.layers * LLAMA_8B.pages_for(TOKENS) * LLAMA_8B.planes * DECODE_RANKS


def scattered_pages(count: int, seed: int) -> list[int]:
    """Every other page of a pool of twice as many, shuffled. No two are adjacent, so no ranges merge."""
    pages: list[int] = (2 * np.random.default_rng(seed).permutation(count)).tolist()
    return pages


def measure_ms(repeats: int = 9) -> list[float]:
    """Each prompt has other pages, and goes in one WRITE."""
    if not (variant := installed_variant(None)):
        raise BatonError("NIXL is not installed. It comes with [cpu] and [cuda], on Linux.")
    nixl, pages = importlib.import_module(f"{variant}._bindings"), LLAMA_8B.pages_for(TOKENS)
    pools = KVPoolPair(LLAMA_8B.layer_page_bytes, 2 * pages, 2 * pages)
    routes, times = RankRoutes(LLAMA_8B, pools, 0, DECODE_RANKS), []
    for repeat in range(repeats + 1):
        sources, targets, built = scattered_pages(pages, 2 * repeat), scattered_pages(pages, 2 * repeat + 1), 0
        began = time.perf_counter()
        for _, own in routes.descriptors(descriptors_of(pools.spans(range(LLAMA_8B.layers), sources, targets))):
            for lists in descriptor_lists(nixl, BaseAddress(0, 0), BaseAddress(0, 0), own):
                built += min(each.descCount() for each in lists)
        times.append(1000 * (time.perf_counter() - began))
        if built != DESCRIPTORS:
            raise BatonError(f"{built:,} descriptors were built, and not {DESCRIPTORS:,}")
    return times[1:]
