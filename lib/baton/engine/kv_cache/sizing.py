"""Computes the size of a worker's KV pool, and its context limit, from memory figures that the loader measures."""

from dataclasses import dataclass, replace

from baton.engine.kv_cache.block_table import max_table_length, pages_to_reserve
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.utils.errors import BatonError

PROCESS_BYTES = 512 << 20  # a CPU worker's two processes, with no model
REQUEST_BYTES = 128 << 20  # more, for the largest request's token ids or logprobs in both processes
TABLE_BYTES = 32  # for each page of each sequence: its block table, block hashes and cache entries, and a step's copy
ADAPTER_SHARE = 1 / 8  # of what is left, which the pool leaves free if adapters can be listed
CUDA_RESERVE_BYTES = 2 << 30  # graphs, workspaces and the allocator's slack
HOST_SHARE = 0.25  # of what is left, where no limit says that the memory is this worker's alone
LEAST_TOKENS = 256  # An automatically sized pool that is smaller than this is refused.
LEAST_STATE_SLOTS = 2  # a running sequence's own, and a snapshot
STATE_SLOTS_PER_REQUEST = 3  # its own, and the snapshots of a prompt and of an answer
PROMPT_LOGPROB_ROWS = 64  # For prompt logprobs, the logits of this many positions exist at one time.


@dataclass(frozen=True)
class MemoryBudget:
    """All in bytes."""

    total: int
    origin: str  # for messages: what `total` is
    weights: int
    overhead: int
    share: float = 1.0  # of the rest, for a pool whose size was not set

    @property
    def rest(self) -> int:
        return self.total - self.weights - self.overhead


def cpu_budget(setting: int | None, limit: int | None, host: int, weights: int, step: int) -> MemoryBudget:
    overhead = PROCESS_BYTES + step
    if setting and setting <= (limit or setting):
        return MemoryBudget(setting, "the memory_bytes setting", weights, overhead)
    if limit and limit < host:
        return MemoryBudget(limit, "the container's memory limit", weights, overhead)
    return MemoryBudget(host, "this machine's memory", weights, overhead, HOST_SHARE)


def with_shared_weights(budget: MemoryBudget, workers: int) -> MemoryBudget:
    """Each of the workers that map one copy of the weights counts its part of it.

    During a weight update they can hold different weights. So a pool whose size was not set leaves enough for a whole
    copy, unless it would then get less than HOST_SHARE of what is left.
    """
    shared = replace(budget, weights=budget.weights // workers)
    return replace(shared, share=max(budget.share * budget.rest / max(1, shared.rest), HOST_SHARE))


def cuda_budget(free: int, weights: int, step: int) -> MemoryBudget:
    """`free` includes the memory that the weights take, or will take."""
    return MemoryBudget(free, "the GPU's free memory", weights, CUDA_RESERVE_BYTES + step)


def sequence_pages(kv_spec: KVCacheSpec, tokens: int, batch_tokens: int) -> int:
    """The pages that one sequence of this length needs, in all cache groups together."""
    return sum(pages_to_reserve(kv_spec.window_pages, kv_spec.pages_for(tokens), kv_spec.pages_for(batch_tokens)))


def context_limit(kv_spec: KVCacheSpec, pages: int, context_tokens: int, batch_tokens: int) -> int:
    """The longest sequence, up to `context_tokens`, that fits in a pool of this many pages."""
    step_pages, limit = kv_spec.pages_for(batch_tokens), kv_spec.pages_for(context_tokens)
    return min(context_tokens, max_table_length(kv_spec.window_pages, pages, step_pages, limit) * kv_spec.page_size)


def request_bytes(kv_spec: KVCacheSpec, context_tokens: int, batch_tokens: int, max_requests: int) -> int:
    """The host memory of requests. Sequences can share their pages, so the pool does not bound their block tables."""
    pages = max(kv_spec.pages_for(context_tokens), sequence_pages(kv_spec, context_tokens, batch_tokens))
    return REQUEST_BYTES + max_requests * pages * TABLE_BYTES


def state_slots(budget: MemoryBudget, kv_spec: KVCacheSpec, tokens: int | None, max_requests: int) -> int:
    """Recurrent states take up to half of the cache's memory, or if `tokens` is set, up to all that the KV leaves."""
    if not kv_spec.state:
        return 0
    memory = int(budget.rest * budget.share)
    kv_bytes = kv_spec.pool_pages(tokens or LEAST_TOKENS) * kv_spec.page_bytes
    fitting = (memory - (kv_bytes if tokens else max(kv_bytes, memory // 2))) // kv_spec.state.slot_bytes
    return max(LEAST_STATE_SLOTS, min(fitting, STATE_SLOTS_PER_REQUEST * max_requests))


def pool_pages(
    budget: MemoryBudget,
    kv_spec: KVCacheSpec,
    tokens: int | None,
    context_tokens: int,
    batch_tokens: int,
    max_requests: int,
) -> int:
    """`tokens` is kvCacheTokens, if it is set. It buys memory for that many tokens in every layer, sliding or not."""
    states = state_slots(budget, kv_spec, tokens, max_requests) * kv_spec.state.slot_bytes if kv_spec.state else 0
    rest = budget.rest - states
    least_tokens = tokens or min(LEAST_TOKENS, context_tokens)
    least = kv_spec.pool_pages(least_tokens)
    if least * kv_spec.page_bytes > rest:
        if tokens and (most := kv_spec.pool_tokens(rest // kv_spec.page_bytes)) > 0:
            verdict, remedy = f"The KV pool does not fit; kv_cache_tokens can be at most {most}", ""
        else:
            verdict = "The model does not fit"
            remedy = " Give it more memory, use fewer bits for its weights, or lower maxBatchTokens and maxRequests."
        raise BatonError(
            f"{verdict}. It takes {mebibytes(budget.weights)} for weights, {mebibytes(budget.overhead)} of working "
            f"memory and {mebibytes(least * kv_spec.page_bytes)} for {least_tokens} tokens of KV, "
            f"{f'with {mebibytes(states)} for recurrent states, ' if states else ''}"
            f"but {budget.origin} is {mebibytes(budget.total)}.{remedy}"
        )
    if tokens:
        return least
    fitting = max(least, (int(budget.rest * budget.share) - states) // kv_spec.page_bytes)
    return min(fitting, max_requests * sequence_pages(kv_spec, context_tokens, batch_tokens))


def mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"
