"""Chooses each token's experts in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.dependent_launch import has_pdl, wait_for_inputs
from baton.kernels.interface import Routing


def route(logits: Tensor, routing: Routing, correction_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `torch_moe.route`, with ids in int32. Of experts that tie, the first is chosen."""
    tokens, experts = logits.shape
    groups = routing.groups if routing.top_groups < routing.groups else 1
    topk_weights = logits.new_empty(tokens, routing.top_k, dtype=torch.float32)
    topk_ids = logits.new_empty(tokens, routing.top_k, dtype=torch.int32)
    _route[(tokens,)](
        logits.contiguous(),
        correction_bias,
        topk_weights,
        topk_ids,
        GROUPS=groups,
        GROUP_SIZE=experts // groups,
        TOP_GROUPS=routing.top_groups,
        TOP_K=routing.top_k,
        SOFTMAX=routing.scoring == "softmax",
        NORMALIZE=routing.normalize,
        SCALE=routing.scale,
        BLOCK_GROUPS=1 << (groups - 1).bit_length(),
        BLOCK_SIZE=1 << (experts // groups - 1).bit_length(),
        BLOCK_K=1 << (routing.top_k - 1).bit_length(),
        launch_pdl=has_pdl(logits.device),
        num_warps=1,  # Its reductions then need no barrier.
    )
    return topk_weights, topk_ids


@triton.jit
def _route(
    logits: tl.tensor,
    correction_bias: tl.tensor,
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One token, with its experts as [groups, experts of a group]. NaN logits give the id after the last."""
    EXPERTS: tl.constexpr = GROUPS * GROUP_SIZE
    token, groups, members = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_GROUPS), tl.arange(0, BLOCK_SIZE)
    inside = (groups < GROUPS)[:, None] & (members < GROUP_SIZE)[None, :]
    experts = groups[:, None] * GROUP_SIZE + members[None, :]
    wait_for_inputs()
    scores = tl.load(logits + token * EXPERTS + experts, inside, float("-inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    ranked = scores
    if correction_bias is not None:
        ranked += tl.load(correction_bias + experts, inside, 0.0)
    ranked, experts = tl.where(inside, ranked, float("-inf")), tl.where(inside, experts, EXPERTS)
    if GROUPS > 1:
        ranked = tl.where(_is_top_group(ranked, experts, groups, EXPERTS, TOP_GROUPS)[:, None], ranked, float("-inf"))

    places = tl.arange(0, BLOCK_K)
    ids, weights = tl.zeros((BLOCK_K,), tl.int32), tl.zeros((BLOCK_K,), tl.float32)
    for place in tl.static_range(TOP_K):
        best = tl.min(tl.where(ranked == tl.max(ranked), experts, EXPERTS))
        ids = tl.where(places == place, best, ids)
        weights = tl.where(places == place, tl.sum(tl.where(experts == best, scores, 0.0)), weights)
        ranked = tl.where(experts == best, float("-inf"), ranked)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(topk_weights + token * TOP_K + places, weights * SCALE, places < TOP_K)
    tl.store(topk_ids + token * TOP_K + places, ids, places < TOP_K)


@triton.jit
def _is_top_group(
    ranked: tl.tensor, experts: tl.tensor, groups: tl.tensor, EXPERTS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """A group counts as the sum of its two best, and is kept if fewer than TOP_GROUPS are ahead of it."""
    first = tl.max(ranked, 1)
    best = tl.min(tl.where(ranked == first[:, None], experts, EXPERTS), 1)
    sums = first + tl.max(tl.where(experts == best[:, None], float("-inf"), ranked), 1)
    wins_tie = (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
    return tl.sum(((sums[None, :] > sums[:, None]) | wins_tie).to(tl.int32), 1) < TOP_GROUPS
