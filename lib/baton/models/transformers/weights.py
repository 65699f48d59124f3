"""Loads a checkpoint into a transformers model, and moves its matrices into a back end's linear kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from baton.kernels.interface import LinearKernel
from baton.quantization.readers import TensorReader
from baton.quantization.stored_tensors import opened, read_tensor, require_floats
from baton.store.weights.checkpoint import Checkpoint, StoredTensor
from baton.store.weights.open_files import OpenFiles
from baton.utils.errors import BatonError

_FLOAT32_ROWS = 1024  # of a weight, that are converted at a time


class KernelWeight(Tensor):
    """A matrix that is stored only in a linear kernel. Products and embedding lookups run on that kernel.

    Any other operation gets a dense copy, so a model that uses a weight in its own way is slower, but not wrong.
    """

    kernel: LinearKernel
    transposed: bool  # Its shape is [inputs, outputs].

    @staticmethod
    def __new__(cls: Any, kernel: LinearKernel, shape: torch.Size, transposed: bool, like: Tensor) -> "KernelWeight":
        self: KernelWeight = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        self.kernel, self.transposed = kernel, transposed
        return self

    def dense(self) -> Tensor:
        rows = self.kernel.rows(torch.arange(self.shape[self.transposed], device=self.device))
        return rows.T if self.transposed else rows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args:
            case (x, KernelWeight(transposed=False) as weight, *bias) if func is functional.linear and not kwargs:
                return _linear(x, weight.kernel, *bias)
            case (bias, x, KernelWeight(transposed=True) as weight) if func is torch.addmm and not kwargs:
                return _linear(x, weight.kernel, bias)
            case (x, KernelWeight(transposed=True) as weight) if func is Tensor.matmul:
                return _linear(x, weight.kernel)
            case (ids, KernelWeight(transposed=False) as weight) if func is functional.embedding:
                return weight.kernel.rows(ids.flatten().long()).unflatten(0, ids.shape)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(KernelWeight, KernelWeight.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def _linear(x: Tensor, kernel: LinearKernel, bias: Tensor | None = None) -> Tensor:
    result = kernel(x.reshape(-1, x.shape[-1]))
    return (result if bias is None else result.add_(bias)).view(*x.shape[:-1], result.shape[-1])


@dataclass(frozen=True)
class ZeroKernel:
    """Stands for a weight that is not loaded."""

    shape: torch.Size

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return torch.zeros(len(x), self.shape[0])

    def rows(self, indices: Tensor) -> Tensor:
        return torch.zeros(()).expand(len(indices), self.shape[1]).contiguous()


@dataclass(frozen=True)
class _Float32Kernel:
    """Computes in float32 with another kernel's weight. Even a kernel that takes float32 may round it to 16 bits."""

    kernel: LinearKernel
    outputs: int

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        blocks = torch.arange(self.outputs, device=x.device).split(_FLOAT32_ROWS)
        return torch.cat([functional.linear(x, self.rows(block)) for block in blocks], dim=1)

    def rows(self, indices: Tensor) -> Tensor:
        return self.kernel.rows(indices).float()


@dataclass(frozen=True)
class _LazyTensor:
    """transformers reads each entry of a state dict as `entry[...].to(device, dtype)`."""

    stored: StoredTensor
    read: bool

    def __getitem__(self, _: object) -> "_LazyTensor":
        return self

    def to(self, device: object = None, dtype: torch.dtype = torch.float32) -> Tensor:
        if dtype.is_floating_point:
            require_floats(self.stored, self.stored.shape)
        if not self.read:
            return torch.empty(self.stored.shape, dtype=dtype, device="meta")
        return read_tensor(self.stored).view(self.stored.shape).to(dtype)


def load_model(model_class: Any, config: Any, checkpoint: Checkpoint, dtype: torch.dtype, read: bool) -> Any:
    """transformers renames, fuses and ties the tensors. Without `read`, their names and shapes are only checked."""
    tensors = opened(checkpoint.tensors, TensorReader(files := OpenFiles()))
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict={name: _LazyTensor(stored, read) for name, stored in tensors.items()},
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        generation_config=GenerationConfig(),
        local_files_only=True,
        use_kernels=False,
        ignore_mismatched_sizes=True,  # They are refused below.
        output_loading_info=True,
    )
    files.require_unchanged()
    files.close()
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise BatonError(f"{name} has shape {list(found)}, but config.json calls for {list(expected)}")
    for name in sorted(report["missing_keys"]):
        raise BatonError(f"{checkpoint.folder} lacks the tensor {name}, which config.json calls for")
    for name in sorted(report["unexpected_keys"]):
        raise BatonError(f"{checkpoint.folder} has the tensor {name}, which config.json does not call for")
    return model


def place_weights(
    model: nn.Module, linear: Callable[[Tensor], LinearKernel], dense: Callable[[Tensor], Tensor], dtype: torch.dtype
) -> None:
    """Replace each matrix of this dtype by a KernelWeight, and every other tensor by `dense` of it. Ties are kept."""
    like, placed = dense(torch.empty(0, dtype=dtype)), dict[int, Any]()

    def in_kernel(matrix: Tensor, transposed: bool) -> KernelWeight:
        return KernelWeight(linear(matrix.T if transposed else matrix), matrix.shape, transposed, like)

    def place(module: nn.Module, name: str, tensor: Tensor) -> Any:
        if tensor.dtype == dtype and tensor.numel():
            if name == "weight" and tensor.dim() == 2 and isinstance(module, nn.Linear | nn.Embedding | Conv1D):
                return in_kernel(tensor, isinstance(module, Conv1D))
            if tensor.dim() == 3 and hasattr(module, "is_transposed"):  # a matrix for each expert
                return [in_kernel(matrix, bool(module.is_transposed)) for matrix in tensor]
        return dense(tensor)

    # Each original is freed once it is replaced, so identities are taken while all are alive.
    slots = [(it, name, id(tensor)) for it in model.modules() for name, tensor in _own_tensors(it).items()]
    for module, name, identity in slots:
        if identity not in placed:
            placed[identity] = place(module, name, getattr(module, name).detach())
        module._parameters.pop(name, None)
        _assign(module, name, placed[identity])


def placed_weights(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """The full name, the module, the attribute and the value of each tensor, or list of experts' matrices."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in (vars(module) | module._buffers).items():
            if torch.is_tensor(value) or (isinstance(value, list) and value and isinstance(value[0], KernelWeight)):
                yield f"{prefix}.{name}".lstrip("."), module, name, value


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Inside the block the model computes in float32, whatever the dtype of its kernels."""

    def as_float32(weight: Tensor) -> Tensor:
        if not isinstance(weight, KernelWeight):
            return weight.float() if weight.is_floating_point() else weight
        kernel = _Float32Kernel(weight.kernel, weight.shape[weight.transposed])
        return KernelWeight(kernel, weight.shape, weight.transposed, torch.empty(0, device=weight.device))

    weights = list(placed_weights(model))
    for _, module, name, value in weights:
        _assign(module, name, tree_map_only(Tensor, as_float32, value))
    yield
    for _, module, name, value in weights:
        _assign(module, name, value)


def _assign(module: nn.Module, name: str, value: Any) -> None:
    """A buffer stays one, since a model may register it again. A parameter becomes a plain attribute."""
    (module._buffers if name in module._buffers else vars(module))[name] = value


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}
