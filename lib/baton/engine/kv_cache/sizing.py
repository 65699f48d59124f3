"""How large a worker's KV pool is. Sums only: start-up does the measuring."""

from dataclasses import dataclass

from baton.models.config import ModelConfig
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.utils.errors import BatonError

PROCESS_BYTES = 512 << 20  # a CPU worker's two processes, with no model
REQUEST_BYTES = 128 << 20  # more, for the largest request's token ids or logprobs in both processes
TABLE_BYTES = 32  # for each page of each sequence: its block table, page hashes and cache path, and a step's copy
ADAPTER_SHARE = 1 / 8  # of what is left, which the pool leaves free if adapters can be listed
MASK_CELLS = 4 << 20  # queries times keys, in one call of plain attention
CUDA_RESERVE_BYTES = 2 << 30  # graphs, workspaces and the allocator's slack
HOST_SHARE = 0.25  # of what is left, where no limit says that the memory is this worker's alone
LEAST_TOKENS = 256  # a pool that comes out smaller by itself is of no use
SCORED_ROWS = 64  # of a prompt, whose logits exist at one time


@dataclass(frozen=True)
class Budget:
    """All in bytes."""

    total: int
    origin: str  # for messages: what `total` is
    weights: int
    overhead: int
    share: float = 1.0  # of the rest, for a pool whose size was not set

    @property
    def rest(self) -> int:
        return self.total - self.weights - self.overhead


def cpu_budget(setting: int | None, limit: int | None, host: int, weights: int, step: int) -> Budget:
    overhead = PROCESS_BYTES + step
    if setting and setting <= (limit or setting):
        return Budget(setting, "the memory_bytes setting", weights, overhead)
    if limit and limit < host:
        return Budget(limit, "the container's memory limit", weights, overhead)
    return Budget(host, "this machine's memory", weights, overhead, HOST_SHARE)


def cuda_budget(free: int, weights: int, step: int) -> Budget:
    """`free` counts the room that the weights take, or will take."""
    return Budget(free, "the GPU's free memory", weights, CUDA_RESERVE_BYTES + step)


def step_bytes(config: ModelConfig, max_batch_tokens: int, max_requests: int) -> int:
    """What the largest step holds at once, in float32: one layer's activations, and the logits with working copies."""
    qkv = (config.heads + 2 * config.kv_heads) * config.head_size
    activations = max_batch_tokens * (4 * config.hidden_size + 2 * qkv + 4 * config.feed_forward_size)
    if mixture := config.mixture:
        activations += max_batch_tokens * mixture.chosen * 3 * (config.hidden_size + mixture.expert_size)
    return 4 * (activations + 4 * min(max(max_requests, SCORED_ROWS), max_batch_tokens) * config.vocab_size)


def request_bytes(layout: KVCacheSpec, context_tokens: int, max_requests: int) -> int:
    """The host memory of requests. Sequences can share their pages, so the pool does not bound their block tables."""
    return REQUEST_BYTES + max_requests * layout.pages_for(context_tokens) * TABLE_BYTES


def plain_attention_bytes(layout: KVCacheSpec, context_tokens: int) -> int:
    """Three float32 copies of one layer of a sequence's KV, and the masks."""
    return 3 * 4 * 2 * layout.kv_heads * layout.head_size * context_tokens + 8 * MASK_CELLS


def pool_pages(budget: Budget, layout: KVCacheSpec, tokens: int | None, context_tokens: int, max_requests: int) -> int:
    """`tokens` is the size that the user set, if any."""
    rest = budget.rest
    least_tokens = tokens or min(LEAST_TOKENS, context_tokens)
    least = layout.pages_for(least_tokens)
    if least * layout.page_bytes > rest:
        if tokens and rest >= layout.page_bytes:
            room = rest // layout.page_bytes * layout.page_size
            verdict = f"The KV pool does not fit; kv_cache_tokens can be at most {room}"
        else:
            verdict = "The model does not fit"
        raise BatonError(
            f"{verdict}. It takes {mebibytes(budget.weights)} for weights, {mebibytes(budget.overhead)} of working "
            f"memory and {mebibytes(least * layout.page_bytes)} for {least_tokens} tokens of KV, "
            f"but {budget.origin} is {mebibytes(budget.total)}."
        )
    if tokens:
        return least
    fitting = max(least, int(rest * budget.share) // layout.page_bytes)
    return min(fitting, max_requests * layout.pages_for(context_tokens))


def mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"
