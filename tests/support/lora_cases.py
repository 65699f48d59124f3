"""A LoRA kernel with random adapters, beside plain torch's."""

import torch

from baton.kernels.cuda.triton_kernels.lora import TritonLoRA
from baton.kernels.torch_backend import TorchKernels


def filled_lora(inputs, outputs, slots, rank, used, device, dtype):
    """The kernel, whose other slots are NaN, and plain torch's. Odd slots have half the rank, and lack a matrix."""
    fused = TritonLoRA(inputs, outputs, slots, rank, device, dtype)
    plain = TorchKernels(device, torch.float32).lora(inputs, outputs, slots, rank)
    fused.downs.fill_(torch.nan), fused.ups.fill_(torch.nan)
    generator = torch.Generator(device).manual_seed(0)

    def random(*size):
        return (torch.randn(size, generator=generator, device=device) / size[1] ** 0.5).to(dtype)

    for slot in used:
        own = rank >> slot % 2
        pairs = [(random(own, inputs), random(size, own)) for size in outputs]
        if slot % 2 and len(outputs) > 1:
            pairs[1] = None
        fused.load(slot, pairs), plain.load(slot, pairs)
    return fused, plain


def assert_same_addend(actual, plain, x, slots):
    torch.testing.assert_close(actual.float(), plain(x.float(), slots), atol=0.04, rtol=0.01)
    assert actual.dtype == x.dtype and not actual[slots < 0].any()
