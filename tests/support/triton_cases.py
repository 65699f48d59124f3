"""Each Triton kernel against plain torch. The same checks run in the interpreter on tiny shapes, and on a GPU."""

from functools import partial
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch.nn import functional

from baton.kernels import torch_moe
from baton.kernels.cuda.triton_kernels import floats
from baton.kernels.cuda.triton_kernels.activation import add_gated, mul_sigmoid
from baton.kernels.cuda.triton_kernels.matmul import TritonLinear
from baton.kernels.cuda.triton_kernels.matrix_stack import MatrixStack
from baton.kernels.cuda.triton_kernels.mixed_moe import MixedTritonExperts
from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.cuda.triton_kernels.quantize import quantize_rows
from baton.kernels.cuda.triton_kernels.recurrent import TritonRecurrent
from baton.kernels.cuda.triton_kernels.routing import route
from baton.kernels.fp8 import BLOCK, FP8, Fp8Matrix, dequantize, quantize
from baton.kernels.fusions import MatrixPart, MixedExpert
from baton.kernels.interface import ClampedSwiGLU, Expert, Routing, is_gated
from baton.kernels.quantized import QuantizedMatrix, decode_e2m1, decode_scales, unpack_nibbles
from baton.kernels.recurrent import NO_SLOT, RecurrentInputs, RecurrentParams, StateMetadata, TorchRecurrent
from baton.kernels.torch_backend import TorchKernels, activate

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
ROUTINGS = {  # each with its number of experts, and whether it has a correction bias
    "Qwen3": (Routing(8), 128, False),
    "not normalized": (Routing(6, normalize=False, scale=1.5), 60, False),
    "DeepSeek V3": (Routing(8, "sigmoid", True, 2.5, 8, 4), 256, True),
    "3 groups of 5": (Routing(5, "sigmoid", True, 1.0, 3, 1), 15, True),
    "every group": (Routing(3, "softmax", True, 1.0, 2, 2), 6, True),
    "one expert": (Routing(1), 1, False),
}
TOLERANCES = {torch.float16: 3e-3, torch.bfloat16: 2e-2}  # of the largest value


def assert_close(actual, expected, dtype):
    scale = float(expected.abs().max())
    torch.testing.assert_close(actual.float().cpu(), expected.float(), atol=TOLERANCES[dtype] * scale, rtol=0)


@triton.jit
def _map(x, result, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + at, FUNCTION(tl.load(x + at)))


@triton.jit
def _map_pairs(x, result, FUNCTION: tl.constexpr):
    tl.store(result + tl.arange(0, 512), FUNCTION(tl.load(x + tl.arange(0, 256)), result.dtype.element_ty))


def _mapped(function, x, dtype, device, block=256):
    result = torch.empty_like(x, dtype=dtype, device=device)
    _map[(len(x) // block,)](x.to(device), result, function, block)
    return result.cpu()


def assert_codes_are_decoded(device, dtype):
    codes, pairs = torch.arange(256, dtype=torch.uint8), torch.empty(512, dtype=dtype, device=device)
    numbers, nibbles = ~codes.view(FP8).float().isnan(), unpack_nibbles(codes)
    assert _mapped(floats.decode_e4m3, codes, torch.float32, device)[numbers].equal(codes.view(FP8).float()[numbers])
    assert _mapped(floats.decode_e8m0, codes, torch.float32, device)[1:].equal(decode_scales(codes)[1:])
    for function, expected in (floats.decode_e2m1_pairs, decode_e2m1(nibbles)), (floats.decode_int4_pairs, nibbles / 4):
        _map_pairs[(1,)](codes.to(device), pairs, function)
        assert pairs.cpu().float().equal(expected)


def assert_fp8_is_encoded(device, block):
    """Every float16, and the float32 above it, which a conversion by way of float16 would round twice."""
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.float16).float()
    x = x.nan_to_num(0, torch.inf, -torch.inf)
    x = torch.cat([x, x.nextafter(torch.tensor(torch.inf))])
    assert _mapped(floats.encode_e4m3, x, torch.uint8, device, block).equal(quantize(x, 1.0).view(torch.uint8))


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


def fp8_values(rows, size, dtype):
    """Activations that FP8 holds exactly, with another scale in each row."""
    values = quantize(100 * torch.randn(rows, size), 1.0).float().index_fill(1, torch.arange(0, size, BLOCK), 448)
    return (values * torch.randint(-8, -5, (rows, 1)).exp2()).to(dtype)


def rounded_to_fp8(x):
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
    return quantize(x, scales).float() * scales


def assert_linear_matches(device, dtype, kind, outputs, inputs, row_counts, card, activation=None):
    torch.manual_seed(0)
    matrix, bias = random_matrix(kind, outputs, inputs, dtype), torch.randn(outputs).to(dtype)
    stack = MatrixStack.like(matrix, bias, 1, device, dtype)
    stack.put(0, matrix, bias)
    linear = TritonLinear(stack, dtype, card, activation)
    finish = partial(activate, activation) if activation else torch.clone
    for rows in row_counts:
        x, addend = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
        x = fp8_values(rows, inputs, dtype) if kind.startswith("fp8") else x
        assert_close(linear(x.to(device), addend.to(device)), finish(plain_linear(x, matrix, bias) + addend), dtype)
        if activation:
            assert_close(linear(x.to(device)), finish(plain_linear(x, matrix, bias)), dtype)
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


def plain_experts(experts, own, activation, x, weights, chosen, round_hidden=torch.clone):
    result = torch.zeros(x.shape)
    for number, (up, down, up_bias, down_bias) in zip(own, experts, strict=True):
        tokens, places = (chosen == number).nonzero(as_tuple=True)
        hidden = round_hidden(activate(activation, plain_linear(x[tokens], up, up_bias)))
        outputs = plain_linear(hidden, down, down_bias)
        result.index_add_(0, tokens, outputs * weights[tokens, places, None])
    return result


def assert_experts_match(device, dtype, kind, activation, bias, hidden, inner, own, total, top_k, token_counts, card):
    """Experts with low numbers are chosen far more often, and the second that this rank has never."""
    torch.manual_seed(0)
    experts = random_experts(kind, len(own), hidden, inner, activation, bias, dtype)
    fused = TritonExperts(iter(experts), own, activation, device, dtype, card)
    w8a8 = kind.startswith("fp8") and card.has_fp8
    popularity = (1 / (1 + torch.arange(total))).index_fill(0, torch.tensor(own[1]), 0)
    for tokens in token_counts:
        x, weights = torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, top_k)
        chosen = popularity.expand(tokens, -1).multinomial(top_k).int()
        x = fp8_values(tokens, hidden, dtype) if w8a8 else x
        actual = fused(x.to(device), weights.to(device), chosen.to(device))
        if w8a8 and device != CPU:
            # Tensor cores sum FP8 products in about 14 bits, so some hidden values round to FP8 the other way than
            # here. Either way each is within a sixteenth of the exact one.
            exact = plain_experts(experts, own, activation, x, weights, chosen)
            assert ((actual.float().cpu() - exact).norm(dim=1) <= exact.norm(dim=1) / 16).all()
        else:
            rounding = (lambda it: rounded_to_fp8(it.to(dtype))) if w8a8 else torch.clone
            assert_close(actual, plain_experts(experts, own, activation, x, weights, chosen, rounding), dtype)


def assert_mixed_experts_match(device, dtype, hidden, inner, count, token_counts, card):
    """Three layouts take turns. A part is its kind, its rows, and whether it is in act-order."""
    torch.manual_seed(0)
    layouts = [
        ([("int4", 2 * inner, True)], [("int4", hidden, True)]),
        ([("nvfp4", inner, False), ("int4", inner, True)], [("plain", hidden, False)]),
        ([("nvfp4", inner, False), ("plain", inner, False)], [("int4", hidden, False)]),
    ]

    def projection(layout, inputs):
        parts = [
            MatrixPart(random_matrix(kind, rows, inputs, dtype), torch.randperm(inputs) if ordered else None)
            for kind, rows, ordered in layout
        ]
        eye = torch.eye(inputs)
        whole = [plain_linear(eye if order is None else eye[:, order], matrix, None).T for matrix, order in parts]
        return parts, torch.cat(whole)

    mixed, plain, own = [], [], range(1, 1 + count)
    for up, down in (layouts[number % 3] for number in range(count)):
        parts, wholes = zip(projection(up, hidden), projection(down, inner), strict=True)
        biases = [torch.randn(len(each)).to(dtype) for each in wholes]
        mixed.append(MixedExpert(*parts, *biases))
        plain.append(Expert(*wholes, *biases))
    fused = MixedTritonExperts(iter(mixed), own, "silu", device, dtype, card)
    for tokens in token_counts:
        x, weights = torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, 4)
        chosen = torch.rand(tokens, count + 2).topk(4).indices.int()
        actual = fused(x.to(device), weights.to(device), chosen.to(device))
        assert_close(actual, plain_experts(plain, own, "silu", x, weights, chosen), dtype)


def assert_routing_matches(device, name, tokens):
    torch.manual_seed(0)
    routing, experts, biased = ROUTINGS[name]
    logits, bias = 2 * torch.randn(tokens, experts), torch.randn(experts) / 2 - 1 if biased else None
    expected_weights, expected_ids = torch_moe.route(logits, routing, bias)
    weights, ids = route(logits.to(device), routing, bias.to(device) if biased else None)
    assert ids.cpu().long().equal(expected_ids)
    torch.testing.assert_close(weights.cpu(), expected_weights)


def assert_quantization_matches(device, dtype, rows, size, activation, by_block):
    """Each value is within half a step of FP8. The first row is zeros."""
    torch.manual_seed(0)
    x = (torch.randn(rows, size * (2 if is_gated(activation) else 1)) * torch.arange(rows)[:, None] / rows).to(dtype)
    values, scales = quantize_rows(x.to(device), activation, by_block)
    assert scales.t().is_contiguous() and len(values) == len(scales) == rows + (-rows % 4 if by_block else 0)
    expected = activate(activation, x.float()) if activation else x.float()
    expected, group = functional.pad(expected, (0, 0, 0, len(values) - rows)), BLOCK if by_block else size
    largest = torch.stack([each.abs().amax(1) for each in expected.split(group, dim=1)], dim=1).clamp(min=1e-12)
    torch.testing.assert_close(scales.cpu(), largest / 448, rtol=1e-4, atol=0)
    exact = expected / scales.cpu().repeat_interleave(group, 1)[:, :size]
    torch.testing.assert_close(values.cpu().float(), exact, rtol=1 / 16, atol=1.01 * 2**-10)


def assert_gates_match(device, dtype, rows, size):
    torch.manual_seed(0)
    (x, update, gate), plain = 3 * torch.randn(3, rows, size).to(dtype), TorchKernels(CPU, torch.float32)
    added, multiplied = x.to(device, copy=True), x.to(device, copy=True)
    add_gated(added, update.to(device), gate.to(device)[:, :1])
    mul_sigmoid(multiplied, gate.to(device))
    assert_close(added, plain.add_gated(x.float(), update.float(), gate[:, :1].float()), dtype)
    assert_close(multiplied, plain.mul_sigmoid(x.float(), gate.float()), dtype)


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
