"""Stand-ins for FlashInfer and CUDA graphs, so that the GPU back end runs on a CPU.

Each call is bound to the installed library's own signature, is held to the rules in its source, and computes what it
documents from the arguments alone. No CUDA runs, so this shows nothing about FlashInfer's kernels themselves. Triton
kernels run in its interpreter.
"""

import contextlib
import inspect
import math
from collections import Counter
from types import SimpleNamespace

import flashinfer
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from baton.kernels.cuda import attention, flashinfer_backend
from tests.support.triton_interpreter import interpret

HEAD_SIZES = 64, 128, 256, 512
PROCESSORS = 2


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it runs no Python of the caller's again: only the same operations on the same memory."""

    capturing = None

    def __init__(self):
        super().__init__()
        self.operations, self.names = [], set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.names.add(operation.overloadpacket.__name__)
        assert isinstance(result, torch.Tensor | list | tuple), f"{operation} waits for the device"
        may_be_view = any(each.alias_info and not each.alias_info.is_write for each in operation._schema.returns)
        first = result if isinstance(result, torch.Tensor) else result[0]
        if not may_be_view or first.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr():
            self.record(lambda: operation(*args, **(kwargs or {})), result)
        return result

    def record(self, compute, output):
        self.operations.append((compute, output))

    def replay(self):
        for compute, output in self.operations:
            result = compute()
            if isinstance(output, torch.Tensor):
                output.copy_(result)
            elif output is not None:
                for kept, new in zip(output, result, strict=True):
                    kept.copy_(new)


@contextlib.contextmanager
def capture(graph, pool, capture_error_mode):
    assert capture_error_mode == "thread_local"
    Graph.capturing = graph
    try:
        with graph:
            yield
    finally:
        Graph.capturing = None


def launch(compute):
    """A kernel: one operation to a graph, whose work depends on what its arguments hold when it runs."""
    with _disable_current_modes():
        output = compute()
    if Graph.capturing:
        Graph.capturing.record(compute, output)
    return output


def bind(function, modelled, *args, **kwargs):
    """The arguments by their real names, with the real defaults. Only `modelled` ones may be given."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    assert set(bound.arguments) <= {"self", *modelled.split()}
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)


def check_activations(*tensors, may_be_fp8=False):
    assert tensors[0].dtype in (torch.float16, torch.bfloat16, may_be_fp8 and torch.float8_e4m3fn)
    for tensor in tensors:
        assert tensor.dtype == tensors[0].dtype and tensor.numel() and tensor.stride(-1) == 1
        assert tensor.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in tensor.stride()[:-1])


def check_indices(*tensors):
    assert all(tensor.dtype == torch.int32 and tensor.dim() == 1 and tensor.is_contiguous() for tensor in tensors)


def normed(x, weight, eps):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def rmsnorm(a):
    check_activations(a.input, a.weight)
    assert a.input.dim() in (2, 3)
    return normed(a.input, a.weight, a.eps).to(a.input.dtype)


def fused_add_rmsnorm(a):
    check_activations(a.input, a.residual, a.weight)
    assert a.input.dim() == 2
    a.residual += a.input
    a.input.copy_(normed(a.residual, a.weight, a.eps))


def gemma_rmsnorm(a):
    check_activations(a.input, a.weight)
    assert a.input.dim() == 2
    return normed(a.input, 1 + a.weight.float(), a.eps).to(a.input.dtype)


def gemma_fused_add_rmsnorm(a):
    check_activations(a.input, a.residual, a.weight)
    a.residual += a.input
    a.input.copy_(gemma_rmsnorm(SimpleNamespace(input=a.residual, weight=a.weight, eps=a.eps)))


def gelu_tanh_and_mul(a):
    gate, up = a.input.chunk(2, dim=-1)
    check_activations(gate, up)
    assert a.input.is_contiguous()
    return (torch.nn.functional.gelu(gate.float(), approximate="tanh") * up).to(gate.dtype)


def silu_and_mul(a):
    gate, up = a.input.chunk(2, dim=-1)
    check_activations(gate, up)
    assert a.input.is_contiguous()
    return (gate.float() * gate.float().sigmoid() * up).to(gate.dtype)


def apply_rope_with_cos_sin_cache_inplace(a):
    check_activations(a.query, a.key)
    check_indices(a.positions)
    assert a.is_neox and a.cos_sin_cache.dtype == torch.float32 and a.cos_sin_cache.is_contiguous()
    rotated = a.cos_sin_cache.shape[1]
    assert a.head_size in HEAD_SIZES and rotated <= a.head_size and rotated // 2 % max(8, a.head_size // 32) == 0
    turn = torch.complex(*a.cos_sin_cache[a.positions, None].chunk(2, dim=-1))
    for rows in a.query, a.key:
        heads = rows.view(len(a.positions), -1, a.head_size)[:, :, :rotated]
        turned = torch.complex(*heads.float().chunk(2, dim=-1)) * turn
        heads.copy_(torch.cat([turned.real, turned.imag], dim=-1))


def by_token(cache, layout):
    """[pages, page_size, 2, heads, head_size]"""
    return cache.permute({"NHD": (0, 2, 1, 3, 4), "HND": (0, 3, 1, 2, 4)}[layout])


def append_paged_kv_cache(a):
    check_activations(a.append_key, a.append_value, a.paged_kv_cache, may_be_fp8=True)
    check_indices(a.batch_indices, a.positions, a.kv_indices, a.kv_indptr, a.kv_last_page_len)
    assert len(a.kv_indptr) == len(a.kv_last_page_len) + 1 and a.append_key.shape[-1] in HEAD_SIZES
    cache = by_token(a.paged_kv_cache, a.kv_layout)
    for key, value, sequence, position in zip(a.append_key, a.append_value, a.batch_indices, a.positions, strict=True):
        page, offset = divmod(int(position), cache.shape[1])
        cache[a.kv_indices[a.kv_indptr[sequence] + page], offset] = torch.stack([key, value])


def check_rows(values, settings):
    assert values.dim() == 2 and values.is_contiguous() and not values.isnan().any()
    assert settings.shape == (len(values),) and settings.is_contiguous()


def top_k_mask_logits(a):
    """Ties with the last token are kept, as they are in top-p."""
    check_rows(a.logits, a.top_k)
    assert 0 < a.top_k.min() <= a.top_k.max() < a.logits.shape[1]
    pivots = torch.stack([(-row).kthvalue(int(k)).values for row, k in zip(a.logits, a.top_k, strict=True)])
    return a.logits.where(a.logits >= -pivots[:, None], -torch.inf)


def top_p_renorm_probs(a):
    check_rows(a.probs, a.top_p)
    assert a.is_deterministic and 0 < a.top_p.min() <= a.top_p.max() <= 1 and a.probs.min() >= 0
    torch.testing.assert_close(a.probs.sum(1), torch.ones(len(a.probs)))
    best = a.probs.sort(descending=True).values
    last = torch.searchsorted(best.cumsum(1), a.top_p[:, None]).clamp(max=best.shape[1] - 1)
    kept = a.probs * (a.probs >= best.gather(1, last))
    return kept / kept.sum(1, keepdim=True)


KERNELS = {
    top_k_mask_logits: "logits top_k",
    top_p_renorm_probs: "probs top_p is_deterministic",
    rmsnorm: "input weight eps",
    fused_add_rmsnorm: "input residual weight eps",
    gemma_rmsnorm: "input weight eps",
    gemma_fused_add_rmsnorm: "input residual weight eps",
    silu_and_mul: "input",
    gelu_tanh_and_mul: "input",
    apply_rope_with_cos_sin_cache_inplace: "positions query key head_size cos_sin_cache",
    append_paged_kv_cache: (
        "append_key append_value batch_indices positions paged_kv_cache kv_indices kv_indptr kv_last_page_len kv_layout"
    ),
}
PLANNED = "num_qo_heads num_kv_heads page_size window_left q_data_type kv_data_type seq_lens sm_scale logits_soft_cap"


class Wrapper:
    def __init__(self, library, real, modelled, *args, **kwargs):
        self.library, self.real = library, real
        self.made = bind(real.__init__, f"float_workspace_buffer {modelled}", self, *args, **kwargs)

    def write_plan(self):
        assert not Graph.capturing
        assert self not in self.library.uncopied, "the pinned plan buffer was overwritten before it was copied"
        self.library.uncopied.add(self)

    def keep(self, plan, query_starts, table, head_size, causal):
        self.write_plan()
        assert head_size in HEAD_SIZES
        check_indices(query_starts, plan.seq_lens, *table)
        page_starts, _, last = table
        assert 1 <= last.min() <= last.max() <= plan.page_size
        assert plan.seq_lens.equal(flashinfer.get_seq_lens(page_starts, last, plan.page_size))
        self.planned = plan, query_starts, table, head_size, causal

    def run(self, *args, **kwargs):
        a = bind(self.real.run, "q paged_kv_cache k_scale v_scale return_lse", self, *args, **kwargs)
        self.library.calls[self.kind] += 1
        planned = self.planned  # a graph keeps the addresses that it was captured with
        results = launch(lambda: self.attend(a.q, a.paged_kv_cache, a.k_scale or 1, a.v_scale or 1, *planned))
        return results if a.return_lse else results[0]

    def attend(self, q, cache, k_scale, v_scale, plan, query_starts, table, head_size, causal):
        check_activations(q)
        check_activations(cache, may_be_fp8=True)
        assert cache.dtype == plan.kv_data_type
        page_starts, pages, last = table
        cache = by_token(cache, self.made.kv_layout)
        assert q.dtype == plan.q_data_type and q.shape == (query_starts[-1], plan.num_qo_heads, head_size)
        assert cache.shape[1:] == (plan.page_size, 2, plan.num_kv_heads, head_size)
        outputs, lse = [], []
        for sequence, queries in enumerate(q.float().split(query_starts.diff().tolist())):
            entries = cache[pages[page_starts[sequence] : page_starts[sequence + 1]]].flatten(0, 1).float()
            length = len(entries) - plan.page_size + int(last[sequence])
            keys, values = entries[:length].repeat_interleave(plan.num_qo_heads // plan.num_kv_heads, 2).unbind(1)
            behind = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
            hidden = (causal & (behind < 0)) | ((plan.window_left >= 0) & (behind > plan.window_left))
            scores = torch.einsum("qhd,khd->hqk", queries, keys * k_scale) * (plan.sm_scale or head_size**-0.5)
            if cap := plan.logits_soft_cap:
                scores = cap * (scores / cap).tanh()
            scores = scores.masked_fill(hidden, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values * v_scale))
            lse.append(scores.logsumexp(-1).T / math.log(2))  # The kernels work in base 2.
        return torch.cat(outputs).to(q.dtype).contiguous(), torch.cat(lse).contiguous()


class PrefillWrapper(Wrapper):
    kind = "prefill"

    def __init__(self, library, *args, **kwargs):
        super().__init__(library, flashinfer.BatchPrefillWithPagedKVCacheWrapper, "kv_layout", *args, **kwargs)

    def plan(self, *args, **kwargs):
        modelled = f"qo_indptr paged_kv_indptr paged_kv_indices paged_kv_last_page_len head_dim_qk causal {PLANNED}"
        a = bind(self.real.plan, modelled, self, *args, **kwargs)
        table = a.paged_kv_indptr, a.paged_kv_indices, a.paged_kv_last_page_len
        self.keep(a, a.qo_indptr, table, a.head_dim_qk, a.causal)


class DecodeWrapper(Wrapper):
    kind = "decode"
    BUFFERS = "paged_kv_indptr_buffer paged_kv_indices_buffer paged_kv_last_page_len_buffer"

    def __init__(self, library, *args, **kwargs):
        modelled = f"kv_layout use_cuda_graph use_tensor_cores {self.BUFFERS}"
        super().__init__(library, flashinfer.BatchDecodeWithPagedKVCacheWrapper, modelled, *args, **kwargs)

    def plan(self, *args, **kwargs):
        a = bind(self.real._plan_impl, f"indptr indices last_page_len head_dim {PLANNED}", self, *args, **kwargs)
        assert self.made.use_tensor_cores or a.num_qo_heads // a.num_kv_heads in (1, 2, 3, 4, 6, 8)
        table = a.indptr, a.indices, a.last_page_len
        if self.made.use_cuda_graph:
            table = page_starts, pages, last = [getattr(self.made, name) for name in self.BUFFERS.split()]
            assert len(a.last_page_len) == len(last) == len(page_starts) - 1 and len(a.indices) <= len(pages)
            page_starts[:], pages[: len(a.indices)], last[:] = a.indptr, a.indices, a.last_page_len
        self.keep(a, torch.arange(len(a.indptr), dtype=torch.int32), table, a.head_dim, causal=False)


class LatentWrapper(Wrapper):
    BUFFERS = "qo_indptr kv_indptr kv_indices kv_len_arr"

    def __init__(self, library, *args, **kwargs):
        modelled = f"use_cuda_graph {self.BUFFERS}"
        super().__init__(library, flashinfer.BatchMLAPagedAttentionWrapper, modelled, *args, **kwargs)
        self.arrays = None

    def plan(self, *args, **kwargs):
        sizes = "num_heads head_dim_ckv head_dim_kpe page_size causal sm_scale q_data_type kv_data_type"
        a = bind(self.real.plan, f"{self.BUFFERS} {sizes}", self, *args, **kwargs)
        self.write_plan()
        arrays = [getattr(a, name) for name in self.BUFFERS.split()]
        check_indices(*arrays)
        assert (a.head_dim_ckv, a.head_dim_kpe) == (512, 64) and isinstance(a.sm_scale, float)
        rows = a.qo_indptr.diff() * a.num_heads
        assert (-(-rows // (128 if rows.sum() // len(rows) > 64 else 64))).sum() <= 16384, "too many work items"
        assert self.made.float_workspace_buffer.nbytes >= 2 * PROCESSORS * 64 * (2 * a.head_dim_ckv + 4)
        if self.made.use_cuda_graph:
            buffers = [getattr(self.made, name) for name in self.BUFFERS.split()]
            for name, buffer, array in zip(self.BUFFERS.split(), buffers, arrays, strict=True):
                (buffer[: len(array)] if name == "kv_indices" else buffer).copy_(array)
            arrays = buffers
        self.planned = a, *arrays

    def run(self, *args, **kwargs):
        a, planned = bind(self.real.run, "q_nope q_pe ckv_cache kpe_cache", self, *args, **kwargs), self.planned
        self.library.calls["latent"] += 1
        return launch(lambda: self.attend(a, *planned))

    def attend(self, a, plan, query_starts, page_starts, pages, lengths):
        check_activations(a.q_nope, a.q_pe, a.ckv_cache, a.kpe_cache)
        assert (a.q_nope.dtype, a.ckv_cache.dtype) == (plan.q_data_type, plan.kv_data_type)
        for q, cache, size in (a.q_nope, a.ckv_cache, plan.head_dim_ckv), (a.q_pe, a.kpe_cache, plan.head_dim_kpe):
            assert q.shape == (query_starts[-1], plan.num_heads, size) and cache.shape[1:] == (plan.page_size, size)
        outputs = []
        for sequence, length in enumerate(lengths):
            rows, table = (
                slice(*query_starts[sequence : sequence + 2]),
                pages[slice(*page_starts[sequence : sequence + 2])],
            )
            latents, rotated = (cache[table].flatten(0, 1)[:length].float() for cache in (a.ckv_cache, a.kpe_cache))
            scores = (a.q_nope[rows].float() @ latents.T + a.q_pe[rows].float() @ rotated.T) * plan.sm_scale
            ahead = torch.arange(length) > torch.arange(length - len(scores), length)[:, None, None]
            outputs.append(scores.masked_fill(plan.causal & ahead, -torch.inf).softmax(-1) @ latents)
        return torch.cat(outputs).to(a.q_nope.dtype)


class Library:
    """In place of the module. `calls` counts the kernels launched from Python, and the graphs replayed."""

    def __init__(self, monkeypatch):
        self.calls, self.uncopied = Counter(), set()
        for kernel, modelled in KERNELS.items():
            setattr(self, kernel.__name__, self._entry(kernel, modelled))
        self.BatchPrefillWithPagedKVCacheWrapper = lambda *args, **kwargs: PrefillWrapper(self, *args, **kwargs)
        self.BatchDecodeWithPagedKVCacheWrapper = lambda *args, **kwargs: DecodeWrapper(self, *args, **kwargs)
        self.BatchMLAPagedAttentionWrapper = lambda *args, **kwargs: LatentWrapper(self, *args, **kwargs)

        replay = Graph.replay
        monkeypatch.setattr(Graph, "replay", lambda graph: (self.calls.update(["replay"]), replay(graph)))
        monkeypatch.setattr(flashinfer_backend, "flashinfer", self)
        monkeypatch.setattr(attention, "flashinfer", self)
        monkeypatch.setattr(attention, "mark", self._mark)
        interpret(monkeypatch, lambda name, compute: (self.calls.update([name]), launch(compute)))
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=PROCESSORS)
        )
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", capture)

    def _entry(self, kernel, modelled):
        def call(*args, **kwargs):
            arguments = bind(getattr(flashinfer, kernel.__name__), modelled, *args, **kwargs)
            self.calls[kernel.__name__] += 1
            return launch(lambda: kernel(arguments))

        return call

    def _mark(self, device):
        queued = set(self.uncopied)
        return lambda: self.uncopied.difference_update(queued)
