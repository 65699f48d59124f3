"""Each Triton kernel against plain torch. The same checks run in the interpreter on tiny shapes, and on a GPU."""

from itertools import accumulate

import torch
from torch.nn import functional

from baton.kernels.cuda.attention import AttentionResources, TritonAttention
from baton.kernels.cuda.triton_kernels.matmul import MatrixStack, TritonLinear
from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.cuda.triton_kernels.recurrent import TritonRecurrent
from baton.kernels.fp8 import BLOCK, FP8, Fp8Matrix, dequantize, quantize
from baton.kernels.interface import ClampedSwiGLU, Expert, is_gated
from baton.kernels.metadata import attention_metadata
from baton.kernels.quantized import QuantizedMatrix
from baton.kernels.recurrent import NO_SLOT, RecurrentInputs, RecurrentParams, StateMetadata, TorchRecurrent
from baton.kernels.torch_backend import TorchAttention, TorchKernels, activate
from baton.protocol.kv_cache_spec import UNSCALED

CPU = torch.device("cpu")
ACTIVATIONS = ["silu", "gelu_tanh", "relu2", ClampedSwiGLU(1.702, 1.5)]
# Each kind's element, group size (0 is a whole row), type of scale, and whether it has zeros.
QUANTIZED = {
    "int8 by row": ("int8", 0, torch.float32, False),
    "int8 with zeros": ("int8", 32, torch.float16, True),
    "int4": ("int4", 32, torch.bfloat16, False),
    "int4 with zeros": ("int4", 128, torch.float16, True),
    "int4 by row with zeros": ("int4", 0, torch.float32, True),
    "int4 in groups of 48": ("int4", 48, torch.float32, False),
    "mxfp4": ("fp4", 32, torch.uint8, False),
    "nvfp4": ("fp4", 16, FP8, False),
}
KINDS = ["plain", "fp8 by row", "fp8 by block", *QUANTIZED]
TOLERANCES = {torch.float16: 3e-3, torch.bfloat16: 2e-2}  # of the largest value


def assert_close(actual, expected, dtype):
    scale = float(expected.abs().max())
    torch.testing.assert_close(actual.float().cpu(), expected.float(), atol=TOLERANCES[dtype] * scale, rtol=0)


def random_matrix(kind, outputs, inputs, dtype):
    """Every code occurs, and the weights are of about the size that keeps a product near 1."""
    size = inputs**-0.5
    if kind == "plain":
        return (size * torch.randn(outputs, inputs)).to(dtype)
    if kind.startswith("fp8"):
        values = quantize(torch.randn(outputs, inputs) * 100, 1.0)
        blocks = 1 if kind == "fp8 by row" else -(-inputs // BLOCK)
        return Fp8Matrix(values, (0.5 + torch.rand(outputs, blocks)) * size / 100)
    element, group_size, scale_type, has_zeros = QUANTIZED[kind]
    shape, levels = (outputs, inputs // (group_size or inputs)), 256 if element == "int8" else 16
    codes = torch.randint(256, (outputs, inputs if element == "int8" else inputs // 2), dtype=torch.uint8)
    scales, row_scales = (0.5 + torch.rand(shape)) * size * 4 / levels, None
    if scale_type == torch.uint8:
        scales = scales.log2().round() + 127
    elif scale_type == FP8:
        row_scales = (1 + torch.rand(outputs)) * size / 400
        scales = scales / row_scales[:, None]
    zeros = torch.randint(levels // 4, 3 * levels // 4, shape, dtype=torch.uint8) if has_zeros else None
    return QuantizedMatrix(element, codes, scales.to(scale_type), group_size or inputs, zeros, row_scales)


def plain_linear(x, matrix, bias):
    if isinstance(matrix, Fp8Matrix):
        matrix = dequantize(matrix.values, matrix.scales, torch.float32)
    weight = matrix.dequantize(torch.float32) if isinstance(matrix, QuantizedMatrix) else matrix.float()
    return functional.linear(x.float(), weight, None if bias is None else bias.float())


def assert_linear_matches(device, dtype, kind, outputs, inputs, row_counts, num_sms):
    torch.manual_seed(0)
    matrix, bias = random_matrix(kind, outputs, inputs, dtype), torch.randn(outputs).to(dtype)
    stack = MatrixStack.like(matrix, bias, 1, device, dtype)
    stack.put(0, matrix, bias)
    linear = TritonLinear(stack, dtype, num_sms)
    for rows in row_counts:
        x, addend = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
        assert_close(linear(x.to(device), addend.to(device)), plain_linear(x, matrix, bias) + addend, dtype)
    rows = torch.tensor([outputs - 1, 0])
    assert_close(linear.rows(rows.to(device)), plain_linear(torch.eye(inputs), matrix, None).T[rows], dtype)


def random_experts(kind, count, hidden, inner, activation, bias, dtype):
    shapes = (inner * (2 if is_gated(activation) else 1), hidden), (hidden, inner)
    return [
        Expert(
            *(random_matrix(kind, *shape, dtype) for shape in shapes),
            *(torch.randn(shape[0]).to(dtype) for shape in shapes if bias),
        )
        for _ in range(count)
    ]


def plain_experts(experts, own, activation, x, weights, chosen):
    result = torch.zeros(x.shape)
    for number, (up, down, up_bias, down_bias) in zip(own, experts, strict=True):
        tokens, places = (chosen == number).nonzero(as_tuple=True)
        outputs = plain_linear(activate(activation, plain_linear(x[tokens], up, up_bias)), down, down_bias)
        result.index_add_(0, tokens, outputs * weights[tokens, places, None])
    return result


def assert_experts_match(device, dtype, kind, activation, bias, hidden, inner, own, total, top_k, token_counts):
    """Experts with low numbers are chosen far more often, and the second that this rank has never."""
    torch.manual_seed(0)
    experts = random_experts(kind, len(own), hidden, inner, activation, bias, dtype)
    fused = TritonExperts(iter(experts), own, activation, device, dtype)
    popularity = (1 / (1 + torch.arange(total))).index_fill(0, torch.tensor(own[1]), 0)
    for tokens in token_counts:
        x, weights = torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, top_k)
        chosen = popularity.expand(tokens, -1).multinomial(top_k)
        actual = fused(x.to(device), weights.to(device), chosen.to(device))
        assert_close(actual, plain_experts(experts, own, activation, x, weights, chosen), dtype)


def assert_attention_matches(device, dtype, shape, rotated, steps, num_sms):
    """Each step has every sequence's number of new tokens. The pages are scattered, and start full of NaN."""
    torch.manual_seed(0)
    (params,), size, lengths = shape.params, shape.page_size, [sum(each) for each in zip(*steps, strict=True)]
    tables = torch.randperm(len(lengths) * -(-max(lengths) // size)).view(len(lengths), -1)
    stored, scales = (FP8, (0.3, 0.3 * shape.planes)) if shape.fp8 else (dtype, UNSCALED)
    expected_pages = torch.full((tables.numel(), shape.planes, shape.kv_heads, size, shape.head_size), torch.nan)
    expected_pages = expected_pages.to(stored)
    pages, angles, starts = expected_pages.to(device, copy=True), 3 * torch.randn(max(lengths), rotated // 2), 0
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1) if rotated else None
    sinks = 2 * torch.randn(shape.heads) if params.sinks else None
    resources = AttentionResources(dtype, torch.empty(0, device=device), num_sms)
    for counts in map(torch.tensor, steps):
        own = [table[: -(-end // size)].tolist() for table, end in zip(tables, starts + counts, strict=True)]
        metadata = attention_metadata((starts + 0 * counts).tolist(), counts.tolist(), own, size)
        starts, qkv = starts + counts, torch.randn(int(counts.sum()), shape.qkv_size).to(dtype)
        plain, fused = TorchAttention(shape, metadata, CPU), TritonAttention(shape, resources, bool(counts.max() == 1))
        fused.plan(metadata)
        expected = plain.store(qkv.float(), expected_pages, rotary, None, scales)
        queries = fused.store(qkv.to(device), pages, _to(rotary, device), None, scales)
        assert_close(queries, expected, dtype)
        # A value that is near a tie may be rounded the other way.
        rounding = {"rtol": torch.finfo(stored).eps, "atol": 1e-4, "equal_nan": True}
        torch.testing.assert_close(pages.float().cpu(), expected_pages.float(), **rounding)
        expected = plain.attend(queries.float().cpu(), pages.cpu(), params, scales, sinks)
        actual = fused.attend(queries, pages, params, scales, _to(sinks, device))
        assert_close(
            actual, expected.unflatten(1, (shape.heads, -1))[..., : params.value_size or None].flatten(1), dtype
        )


def random_recurrent_layer(shape, groups, tokens, delta, dtype, device):
    """The inputs are views of one projection. Some heads forget at once, and some hardly at all."""
    torch.manual_seed(tokens)
    values = shape.heads * shape.value_size
    sizes = [shape.key_size, shape.key_size, values, values, shape.heads, shape.heads]
    *parts, beta = torch.randn(tokens, groups, sum(sizes)).to(device, dtype).split(sizes, 2)
    weights = [
        torch.randn(groups, shape.conv_size, shape.channels) / 2,
        torch.randn(groups, shape.channels) / 2,
        torch.logspace(-3, 2, groups * shape.heads).view(groups, -1),
        torch.randn(groups, shape.heads),
        torch.randn(groups, shape.heads) * (not delta),
        1 + torch.randn(groups, values) / 4,
    ]
    params = RecurrentParams(
        shape, *(each.to(device) for each in weights), 1e-5, (0.0, torch.inf) if delta else (0.1, 2)
    )
    return RecurrentInputs(*parts, beta if delta else None), params


def assert_recurrent_matches(device, dtype, shape, groups, delta, prompt):
    """Each sequence is its source slot, and the target slot of each of its tokens."""
    none = [NO_SLOT]
    steps = [
        # A prompt with a checkpoint in the middle, a prompt shorter than the convolution, and one of one token.
        [(NO_SLOT, none * 4 + [5] + none * (prompt - 6) + [0]), (NO_SLOT, [NO_SLOT, 1]), (NO_SLOT, [2])],
        # A step in place, drafts that overwrite their source, and a prompt that goes on from the checkpoint.
        [(2, [2]), (0, [0, 3, 4]), (5, none * 8 + [6])],
        # Decode, with padding.
        [(3, [3]), (1, [0]), (NO_SLOT, none), (6, [6])],
    ]
    expected_states = torch.full((8, groups, shape.state_size), torch.nan)
    states, plain, fused = (
        expected_states.to(device, copy=True),
        TorchKernels(CPU, dtype),
        TritonRecurrent(prompt + 16, device),
    )
    for step in steps:
        sources, targets = zip(*step, strict=True)
        arrays = [0, *accumulate(map(len, targets))], sources, [slot for each in targets for slot in each]
        metadata = StateMetadata(*(torch.tensor(each, dtype=torch.int32) for each in arrays))
        results = []
        for kernel, slots in (TorchRecurrent(plain), expected_states), (fused, states):
            kernel.plan(metadata)
            results.append(
                kernel(*random_recurrent_layer(shape, groups, len(arrays[2]), delta, dtype, slots.device), slots)
            )
        assert_close(results[1], results[0], dtype)
        assert states.isnan().cpu().equal(expected_states.isnan())
        for actual, expected in zip(shape.split(states), shape.split(expected_states), strict=True):
            assert_close(actual.nan_to_num(), expected.nan_to_num(), dtype)


def _to(tensor, device):
    return None if tensor is None else tensor.to(device)
