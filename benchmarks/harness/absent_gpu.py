"""Runs the GPU back end's host code without a card. Triton launches and graph replays do nothing.

To time that code, the device is the CPU. To count launches and host syncs, it is torch's meta device: its tensors
have no values, so nothing can read one back unnoticed.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import JITFunction

from baton.config.settings import WorkerSettings
from baton.engine import loader
from baton.engine.executor.model_runner import NO_CALLBACKS, ModelRunner, RunnerCallbacks
from baton.engine.kv_cache.sizing import cuda_budget
from baton.engine.sampling import batch_sampler
from baton.kernels import device, selector
from baton.kernels.cuda import flashinfer_prefill
from baton.kernels.cuda.checks import KernelChecks
from baton.kernels.cuda.flashinfer_backend import FlashInferKernels
from baton.layers import weights
from baton.store.weights.checkpoint import Checkpoint

H100 = SimpleNamespace(multi_processor_count=132, major=9, minor=0, total_memory=80 << 30)
META = torch.device("meta")

_aten = torch.ops.aten
_ALLOCATIONS = _aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten._unsafe_view
_INDEXING = _aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FROM_PYTHON = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor


class Counts:
    """By the name of the operation."""

    def __init__(self) -> None:
        self.launches = Counter[str]()  # A graph's replay is one.
        self.kernels = Counter[str]()  # those inside a graph too
        self.syncs = Counter[str]()
        self.step = 0  # The caller counts these. Waiting for an earlier step's result is no sync.

    def clear(self) -> None:
        for each in self.launches, self.kernels, self.syncs:
            each.clear()

    def launch(self, name: str) -> None:
        self.launches[name] += 1
        self.kernels[name] += 1

    def mark(self, _: torch.device) -> Callable[[], None]:
        """In place of `device.mark`."""
        recorded = self.step
        return lambda: self.syncs.update(["event"] if self.step == recorded else [])


@contextmanager
def absent_gpu(counts: Counts) -> Iterator[None]:
    """FlashInfer is left out, since only long prompts call it. So are the kernels' checks, which need results."""

    class Graph:
        kernels: Counter[str]

        def replay(self) -> None:
            counts.launches["graph"] += 1
            counts.kernels.update(self.kernels)

    @contextmanager
    def capture(graph: Graph, **_: object) -> Iterator[None]:
        kernels, syncs = counts.kernels.copy(), counts.syncs.copy()
        yield
        graph.kernels = counts.kernels - kernels
        if waited := counts.syncs - syncs:
            raise RuntimeError(f"{', '.join(waited)} is not permitted when a stream is capturing")

    replacements = [
        (JITFunction, "run", lambda kernel, *_, **__: counts.launch(kernel.fn.__name__)),
        (torch.cuda, "CUDAGraph", Graph),
        (torch.cuda, "graph", capture),
        (torch.cuda, "graph_pool_handle", object),
        (torch.cuda, "get_device_properties", lambda _: H100),
        (flashinfer_prefill, "flashinfer", mock.Mock()),
        (KernelChecks, "passes", lambda *_, **__: True),
        (selector, "check_recurrent", lambda *_: None),
        (batch_sampler, "choose_sampler", lambda kernels, _: kernels.sampler()),
    ]
    with ExitStack() as stack:
        for target, name, replacement in replacements:
            stack.enter_context(mock.patch.object(target, name, replacement))
        yield


def load_runner(
    settings: WorkerSettings, checkpoint: Checkpoint, on: torch.device, callbacks: RunnerCallbacks = NO_CALLBACKS
) -> ModelRunner:
    """As a worker with an H100 would. Call it inside `absent_gpu`."""
    with (
        mock.patch.object(loader, "choose_kernels", lambda _, __, dtype, shape: FlashInferKernels(on, dtype, shape)),
        mock.patch.object(loader, "measure_budget", lambda _, __, *sizes: cuda_budget(H100.total_memory, *sizes[:2])),
        mock.patch.dict(weights.READ_AHEAD, meta=weights.READ_AHEAD["cpu"]),
    ):
        return loader.ModelLoader(settings, checkpoint).load(None, callbacks)


@contextmanager
def counting(counts: Counts) -> Iterator[None]:
    """Counts what torch does on the meta device, and the waits for its events."""
    with replacing(device.mark, counts.mark), _PythonValues(counts), _Operations(counts):
        yield


@contextmanager
def replacing(function: Callable[..., Any], replacement: Callable[..., Any]) -> Iterator[None]:
    """In every module of Baton that has imported it."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("baton.") and vars(module).get(function.__name__) is function:
                stack.enter_context(mock.patch.object(module, function.__name__, replacement))
        yield


class _Operations(TorchDispatchMode):
    """Whatever is read back from the device is zeros."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, operation.overloadpacket
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if kwargs.get("device") != META and not any(each.is_meta for each in tensors):
            return operation(*args, **kwargs)
        if operation.has_kernel_for_dispatch_key(_COMPOSITE):  # In inference mode, these arrive whole.
            with self:
                return operation._op_dk(_COMPOSITE, *args, **kwargs)
        if kind in (_aten._to_copy, _aten.copy_):
            return self._copy(operation, args, kwargs)
        if _depends_on_values(operation, args, kwargs):
            self._counts.syncs[kind.__name__] += 1
            host_args, host_kwargs = tree_map_only(Tensor, _zeros, (args, kwargs))
            result = tree_map_only(Tensor, lambda each: each.to(META), operation(*host_args, **host_kwargs))
            return args[0] if operation._schema.is_mutable else result
        if kind in _INDEXING and not all(each.is_meta for each in tensors):
            self._counts.syncs["indexing with host values"] += 1
        if not operation.is_view and kind not in _ALLOCATIONS:
            self._counts.launch(kind.__name__)
        return operation(*args, **kwargs)

    def _copy(self, operation: Any, args: Any, kwargs: Any) -> Any:
        if in_place := operation.overloadpacket is _aten.copy_:
            source, target, blocks = args[1], args[0].device, not (any(args[2:]) or kwargs.get("non_blocking"))
        else:
            source, target, blocks = args[0], kwargs.get("device") or args[0].device, not kwargs.get("non_blocking")
        self._counts.launch("copy")
        if blocks and source.device != target:
            self._counts.syncs["blocking copy"] += 1
        if target == META:
            return operation(*args, **kwargs)
        return args[0].zero_() if in_place else torch.zeros(source.shape, dtype=kwargs.get("dtype") or source.dtype)


def _depends_on_values(operation: Any, args: Any, kwargs: Any) -> bool:
    """Whether the host needs the device's values, as a result or for the result's shape."""
    if operation.overloadpacket in _INDEXING:
        return any(each is not None and each.is_meta and each.dtype == torch.bool for each in args[1])
    tagged = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    return bool(tagged) and kwargs.get("output_size") is None


def _zeros(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor


class _PythonValues(TorchFunctionMode):
    """On a GPU, Python's lists and numbers go up in a blocking copy. For the meta device torch leaves that copy out."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _FROM_PYTHON:
            uploads = result.is_meta and not isinstance(args[function is Tensor.new_tensor], Tensor)
        elif function in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            scatters_number = any(isinstance(it, Tensor) for it in indices) and isinstance(args[-1], int | float)
            uploads = scatters_number or any(isinstance(each, list) for each in indices)
        else:
            uploads = False
        if uploads:
            self._counts.syncs["Python values"] += 1
        return result
