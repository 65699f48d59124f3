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

from baton.engine.executor import cuda_graphs
from baton.kernels.cuda import flashinfer_prefill
from tests.support.triton_interpreter import interpret

HEAD_SIZES = 64, 128, 256
GRAPH_SIZES = 2, 8  # few, since the interpreter is slow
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
    if Graph.capturing:
        Graph.capturing.record(compute, None)
    else:
        with _disable_current_modes():
            compute()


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


def write_output(out, values):
    assert not Graph.capturing and (out.shape, out.dtype) == (values.shape, values.dtype) and out.is_contiguous()
    return out.copy_(values)


def by_token(cache, layout):
    """[pages, page_size, 2, heads, head_size]"""
    return cache.permute({"NHD": (0, 2, 1, 3, 4), "HND": (0, 3, 1, 2, 4)}[layout])


PLANNED = "num_qo_heads num_kv_heads page_size window_left q_data_type kv_data_type seq_lens sm_scale logits_soft_cap"


class Wrapper:
    def __init__(self, library, real, modelled, *args, **kwargs):
        self.library, self.real = library, real
        self.made = bind(real.__init__, f"float_workspace_buffer {modelled}", self, *args, **kwargs)

    def write_plan(self):
        assert not Graph.capturing
        assert self not in self.library.uncopied, "the pinned plan buffer was overwritten before it was copied"
        self.library.uncopied.add(self)


class PrefillWrapper(Wrapper):
    def __init__(self, library, *args, **kwargs):
        super().__init__(library, flashinfer.BatchPrefillWithPagedKVCacheWrapper, "kv_layout", *args, **kwargs)

    def plan(self, *args, **kwargs):
        modelled = f"qo_indptr paged_kv_indptr paged_kv_indices paged_kv_last_page_len head_dim_qk causal {PLANNED}"
        a = bind(self.real.plan, modelled, self, *args, **kwargs)
        page_starts, _, last = table = a.paged_kv_indptr, a.paged_kv_indices, a.paged_kv_last_page_len
        self.write_plan()
        assert a.head_dim_qk in HEAD_SIZES and a.qo_indptr[0] == 0
        check_indices(a.qo_indptr, a.seq_lens, *table)
        assert 1 <= last.min() <= last.max() <= a.page_size
        assert a.seq_lens.equal(flashinfer.get_seq_lens(page_starts, last, a.page_size))
        self.planned = a, a.qo_indptr, table, a.head_dim_qk, a.causal

    def run(self, *args, **kwargs):
        a = bind(self.real.run, "q paged_kv_cache k_scale v_scale out return_lse", self, *args, **kwargs)
        self.library.calls["prefill"] += 1
        output, lse = self.attend(a.q, a.paged_kv_cache, a.k_scale or 1, a.v_scale or 1, *self.planned)
        write_output(a.out, output)
        return (a.out, lse) if a.return_lse else a.out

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


class LatentWrapper(Wrapper):
    ARRAYS = "qo_indptr kv_indptr kv_indices kv_len_arr"

    def __init__(self, library, *args, **kwargs):
        super().__init__(library, flashinfer.BatchMLAPagedAttentionWrapper, "", *args, **kwargs)

    def plan(self, *args, **kwargs):
        sizes = "num_heads head_dim_ckv head_dim_kpe page_size causal sm_scale q_data_type kv_data_type"
        a = bind(self.real.plan, f"{self.ARRAYS} {sizes}", self, *args, **kwargs)
        self.write_plan()
        arrays = [getattr(a, name) for name in self.ARRAYS.split()]
        check_indices(*arrays)
        assert (a.head_dim_ckv, a.head_dim_kpe) == (512, 64) and isinstance(a.sm_scale, float)
        rows = a.qo_indptr.diff() * a.num_heads
        assert (-(-rows // (128 if rows.sum() // len(rows) > 64 else 64))).sum() <= 16384, "too many work items"
        assert self.made.float_workspace_buffer.nbytes >= 2 * PROCESSORS * 64 * (2 * a.head_dim_ckv + 4)
        self.planned = a, *arrays

    def run(self, *args, **kwargs):
        a = bind(self.real.run, "q_nope q_pe ckv_cache kpe_cache out", self, *args, **kwargs)
        self.library.calls["latent"] += 1
        return write_output(a.out, self.attend(a, *self.planned))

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
        self.BatchPrefillWithPagedKVCacheWrapper = lambda *args, **kwargs: PrefillWrapper(self, *args, **kwargs)
        self.BatchMLAPagedAttentionWrapper = lambda *args, **kwargs: LatentWrapper(self, *args, **kwargs)

        replay = Graph.replay
        monkeypatch.setattr(Graph, "replay", lambda graph: (self.calls.update(["replay"]), replay(graph)))
        monkeypatch.setattr(flashinfer_prefill, "flashinfer", self)
        monkeypatch.setattr(flashinfer_prefill, "mark", self._mark)
        monkeypatch.setattr(cuda_graphs, "_SIZES", GRAPH_SIZES)
        interpret(monkeypatch, lambda name, compute: (self.calls.update([name]), launch(compute)))
        monkeypatch.setattr(
            torch.cuda,
            "get_device_properties",
            lambda _: SimpleNamespace(multi_processor_count=PROCESSORS, major=8, minor=0),
        )
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", capture)

    def _mark(self, device):
        queued = set(self.uncopied)
        return lambda: self.uncopied.difference_update(queued)
