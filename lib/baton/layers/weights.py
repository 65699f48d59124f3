"""Matches a model's declared weights against a checkpoint, and loads them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import is_dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from baton.config.hf_config import language_config
from baton.kernels.interface import Activation, Expert, ExpertsKernel, Kernels, LinearKernel, SupportsFusedExperts
from baton.layers.load_progress import LoadProgress
from baton.layers.module import Module
from baton.layers.read_ahead import ReadAhead, ReadAheadLimits
from baton.protocol.kv_cache_spec import ELEMENT_BYTES, DType
from baton.quantization.base import Tensors, Weight, WeightFormat, WeightShard
from baton.quantization.mixed import concatenate, experts_of_any_format
from baton.quantization.on_load import on_load_format, vocabulary_format
from baton.quantization.readers import StagedReader, TensorReader
from baton.quantization.registry import weight_formats
from baton.quantization.stored_tensors import FLOAT_DTYPES, opened, read_tensor, require_floats
from baton.quantization.unquantized import UnquantizedFormat
from baton.store.weights.checkpoint import Checkpoint, StoredTensor
from baton.store.weights.open_files import OpenFiles
from baton.utils.errors import BatonError
from baton.utils.gc_tuning import trim_heap

_DECODER_LAYERS, _UNQUANTIZED = ("model.layers.", "mtp.layers."), UnquantizedFormat()
_PACKED_ENDING = re.compile(r"\.(qweight|weight_packed)$")
_COMPARED_AT_ONCE = 8 << 20  # values

# Prefetched shards take device memory, in addition to those of the layer that is loading.
READ_AHEAD = {
    "cpu": ReadAheadLimits(threads=4, bytes=128 << 20, reads=32, min_bytes=256 << 10),
    "cuda": ReadAheadLimits(threads=4, bytes=1 << 30, reads=64, min_bytes=256 << 10),
}

WeightReaders = dict[str, tuple[tuple[int, ...], Callable[[int], Tensor]]]
"""By a tensor's name in the checkpoint: the shape of this rank's shard, and how to get its first rows from memory."""


class ExpertShards(NamedTuple):
    up: Sequence[WeightShard]  # the gate and up, or only up
    down: WeightShard

    @property
    def matrices(self) -> list[WeightShard]:
        return [*self.up, self.down]


class _Read(NamedTuple):
    """A shard, in the dtype that it is loaded in unless it is quantized."""

    matrix: WeightShard
    dtype: torch.dtype

    @property
    def key(self) -> tuple[object, ...]:
        matrix = self.matrix
        return matrix.name, range(matrix.shape[0])[matrix.rows], matrix.own_columns, self.dtype


class _MixedExpertFormatsError(Exception):
    """A layer's experts differ in format, or are in one that no fused kernel takes."""


class CheckpointWeights:
    """A model's weights in a checkpoint. The constructor checks their names, types and shapes, and reads none."""

    def __init__(self, checkpoint: Checkpoint, stored: Tensors, model: Module, ranks: int = 1) -> None:
        """`stored` has the checkpoint's tensors under the names that the model uses."""
        self._checkpoint, candidates = checkpoint, weight_formats(language_config(checkpoint.config))
        self.tensors: dict[str, StoredTensor] = {}  # those that the model reads
        self.formats: dict[str, WeightFormat] = {}  # by the name of a matrix
        self.values: dict[str, StoredTensor] = {}  # likewise: the tensor with its values or codes
        modules = model.modules()
        matrices = [(module, matrix) for module in modules for matrix in module.matrices()]
        # No module is kept: this object may outlive the model, whose loaded weights must then be freed.
        self._matrices = [matrix for _, matrix in matrices]
        self._dequantized = {matrix.name for module, matrix in matrices if module.dequantizes}
        self._float32 = {matrix.name for module, matrix in matrices if module.keeps_float32}
        self._shapes = {name: shape for module in modules for name, shape in module.tensors().items()}
        missing, on_load = [], [on_load_format(checkpoint.quantization)] if checkpoint.quantization else []
        if on_load and len(candidates) > 1:
            raise BatonError(f"{checkpoint.folder} is quantized already, so quantization must be unset")
        vocabulary = checkpoint.quantization and vocabulary_format(checkpoint.quantization)
        for module, matrix in matrices:
            first = on_load if module.quantize_on_load and matrix.name.startswith(_DECODER_LAYERS) else []
            if vocabulary and module.holds_vocabulary:
                first = [vocabulary]
            if found := next((each for each in (*first, *candidates) if each.stores(stored, matrix.name)), None):
                self.formats[matrix.name] = found
            elif packed := stored.get(f"{matrix.name}.qweight") or stored.get(f"{matrix.name}.weight_packed"):
                raise BatonError(
                    f"{packed.path}: {packed.name} is quantized, in a way that config.json's quantization_config "
                    "does not state"
                )
            else:
                missing.append(f"{matrix.name}.weight")
        if missing := list(dict.fromkeys([*missing, *(name for name in self._shapes if name not in stored)])):
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise BatonError(f"{checkpoint.folder} lacks the tensor {missing[0]}{more}, which config.json calls for")
        if on_load and not any(each is on_load[0] for each in self.formats.values()):
            raise BatonError(
                f"quantization is {checkpoint.quantization}, and it applies to no matrix of this model. "
                "It needs a decoder with a native implementation."
            )
        for matrix in self._matrices:
            names = self.formats[matrix.name].find(stored, matrix, ranks)
            self.tensors |= {name: stored[name] for name in names}
            self.values[matrix.name] = stored[names[0]]
        # Biases that a format has claimed, and that the model has no use for.
        self.unused_biases = {name for name in self.tensors if name.endswith(".bias") and name not in self._shapes}
        for name, shape in self._shapes.items():
            require_floats(stored[name], shape)
            self.tensors[name] = stored[name]

    @property
    def dtype(self) -> DType:
        """The one that config.json states, or else that of the first weight, which is the embedding."""
        stated = self._checkpoint.config.get("dtype") or self._checkpoint.config.get("torch_dtype")
        if stated in (None, "auto"):
            return FLOAT_DTYPES[self.tensors[next(iter(self._shapes))].dtype]
        for dtype in ELEMENT_BYTES:
            if stated == dtype:
                return dtype
        raise BatonError(
            f"config.json: the dtype {stated!r} is not supported. Set dtype to {' or '.join(ELEMENT_BYTES)}."
        )

    def reads(self, dtype: torch.dtype) -> list[_Read]:
        """This rank's shards, in the order in which the model loads them. A matrix tied to an earlier one has none."""
        reads: dict[object, _Read] = {}
        for matrix in self._matrices:
            read = _Read(matrix, torch.float32 if matrix.name in self._float32 else dtype)
            if matrix.shard_shape[0]:
                reads.setdefault((id(self.values[matrix.name]), *read.key[1:]), read)
        return list(reads.values())

    def memory_bytes(self, dtype: torch.dtype, without: str = "") -> int:
        """What this rank's shards take once loaded. `without` names a matrix that is tied to another."""
        held = [each for each in self._matrices if each.name != without and each.shard_shape[0]]
        sharded = {f"{name}.{ending}" for name in self.formats for ending in ("weight", "bias")}
        plain = sum(math.prod(shape) for name, shape in self._shapes.items() if name not in sharded)
        plain += sum(each.shard_shape[0] for each in held if f"{each.name}.bias" in self._shapes)
        return plain * dtype.itemsize + sum(
            (_UNQUANTIZED if each.name in self._dequantized else self.formats[each.name]).memory_bytes(
                self.tensors, each, torch.float32 if each.name in self._float32 else dtype
            )
            for each in held
        )


class WeightLoader:
    """What a module's `load` reads through. It turns tensors into a back end's kernels.

    Threads load the matrices that come next, straight to the back end's device. The other tensors are small.
    """

    def __init__(self, weights: CheckpointWeights, kernels: Kernels, dtype: torch.dtype, context_tokens: int) -> None:
        self.kernels, self.dtype, self.context_tokens = kernels, dtype, context_tokens
        self._weights, self._files, device = weights, OpenFiles(), kernels.device
        self._host_reader = TensorReader(self._files)
        on_gpu = device.type == "cuda"
        self._reader = StagedReader(self._files, device) if on_gpu else TensorReader(self._files)
        self.tensors, matrix_tensors = opened(weights.tensors, self._host_reader), opened(weights.tensors, self._reader)
        self._load_shard = load = partial(_load_shard, weights.formats, matrix_tensors, self._reader)
        reads = weights.reads(dtype)
        sizes = [_read_bytes(each, weights.values[each.matrix.name]) for each in reads]
        self._numbers, self._bytes_until = {it.key: n for n, it in enumerate(reads)}, list(accumulate(sizes))
        self._ahead = ReadAhead(lambda number: load(reads[number]), sizes, READ_AHEAD["cuda" if on_gpu else "cpu"])
        counted = self._host_reader, self._reader
        self._progress = LoadProgress(lambda: sum(each.bytes_read for each in counted))
        self.readers: WeightReaders = {}
        self._parts: dict[str, list[_HeldRows]] = defaultdict(list)

    def load(self, model: Module) -> WeightReaders:
        """Called once."""
        with closing(self._files), closing(self._reader), closing(self._ahead):
            for module in model.modules():
                module.load(self)
                trim_heap()  # Otherwise malloc keeps the freed read buffers that lie between long-lived objects.
            self._files.require_unchanged()
        trim_heap()
        self._progress.finish()
        return self.readers

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """Whole, on the device. Without `dtype` it is cast to the weight dtype, and held in the activation dtype."""
        stored = self.tensors[name]
        rounded = read_tensor(stored).to(dtype or self.dtype)
        held = rounded.to(self.kernels.device, dtype or self.kernels.activation_dtype, copy=True)
        self.readers[stored.name] = stored.shape, lambda rows: held[:rows]
        return held

    def weight(self, *matrices: WeightShard, dtype: torch.dtype | None = None) -> Weight:
        """Their shards on the back end's device, concatenated by rows."""
        for name in self._weights.unused_biases & {f"{each.name}.bias" for each in matrices}:
            if read_tensor(stored := self.tensors[name]).any():
                raise BatonError(f"{stored.path}: {stored.name} is not zero, and config.json calls for no such bias")
        parts = [self._take(_Read(each, dtype or self.dtype)) for each in matrices]
        return self._reader.hand_over(parts[0] if len(parts) == 1 else self._reader.run(partial(concatenate, parts)))

    def _take(self, read: _Read) -> Weight:
        if (number := self._numbers.get(read.key)) is None:
            return self._load_shard(read)
        weight = self._ahead.take(number)
        self._progress.update(self._bytes_until[number] / self._bytes_until[-1])
        return weight

    def bias(self, *matrices: WeightShard, dtype: torch.dtype | None = None) -> Tensor:
        """The biases of their rows, on the host."""
        parts = [read_tensor(self.tensors[f"{it.name}.bias"], it.rows) for it in matrices]
        return torch.cat([each.to(dtype or self.dtype) for each in parts])

    def linear(self, matrices: Sequence[WeightShard], bias: bool, activation: Activation | None = None) -> LinearKernel:
        """Matrices that take the same input become one kernel, with their outputs side by side."""
        # Of a result that is summed over the ranks, only the first rank adds the bias.
        biases = self.bias(*matrices) if bias and not matrices[0].columns.start else None
        return self._add_readers(self.weight(*matrices).linear(self.kernels, biases, activation), matrices)

    def float32_linear(self, matrices: Sequence[WeightShard], bias: bool) -> LinearKernel:
        """Like `linear`, but the stored values are never rounded to the model's dtype, and the result is float32."""
        weight = self.weight(*matrices, dtype=torch.float32).dequantize(torch.float32)
        biases = self.bias(*matrices, dtype=torch.float32) if bias else None
        return self._add_readers(self.kernels.float32_linear(weight, biases), matrices)

    def _add_readers(self, kernel: LinearKernel, matrices: Sequence[WeightShard]) -> LinearKernel:
        first = 0
        for matrix in matrices:
            parts = self._parts[matrix.name]
            parts.append(_HeldRows(range(matrix.shape[0])[matrix.rows], kernel, first))
            shape, name = (sum(len(each.rows) for each in parts), matrix.shard_shape[1]), self._reader_name(matrix)
            self.readers[name] = shape, partial(_read_rows, parts, self.kernels.device)
            first += matrix.shard_shape[0]
        return kernel

    def experts(
        self, experts: Sequence[ExpertShards], local_experts: range, bias: bool, activation: Activation
    ) -> ExpertsKernel:
        """One fused kernel if the back end has it and the experts are alike."""
        if isinstance(self.kernels, SupportsFusedExperts):
            with suppress(_MixedExpertFormatsError):
                if fused := self.kernels.fused_experts(self._uniform_experts(experts, bias), local_experts, activation):
                    return fused
        loaded = (
            (self.weight(*up), self.weight(down), self.bias(*up) if bias else None, self.bias(down) if bias else None)
            for up, down in experts
        )
        return experts_of_any_format(self.kernels, loaded, local_experts, activation)

    def _reader_name(self, matrix: WeightShard) -> str:
        """Packed codes are read back dequantized, under the name that the checkpoint would give such a weight."""
        return _PACKED_ENDING.sub(".weight", self._weights.values[matrix.name].name)

    def _uniform_experts(self, experts: Sequence[ExpertShards], bias: bool) -> Iterator[Expert]:
        signatures = set()
        for up_shards, down_shard in experts:
            up, down = self.weight(*up_shards).matrix, self.weight(down_shard).matrix
            signatures.add((_signature(up), _signature(down)))
            if up is None or down is None or len(signatures) > 1:
                raise _MixedExpertFormatsError
            yield Expert(up, down, self.bias(*up_shards), self.bias(down_shard)) if bias else Expert(up, down)

    def are_equal(self, first: WeightShard, second: WeightShard) -> bool:
        """Whether this rank's shards of two matrices are stored unquantized, with the same values."""
        names = [f"{each.name}.weight" for each in (first, second)]
        one, other = map(self._weights.tensors.get, names)
        if not one or not other or one.dtype != other.dtype:
            return False
        if one is other or one.digest:
            return one.digest == other.digest
        step = max(1, _COMPARED_AT_ONCE // first.shape[1])

        def part(name: str, matrix: WeightShard, start: int) -> Tensor:
            rows = range(matrix.shape[0])[matrix.rows][start : start + step]
            return read_tensor(self.tensors[name], slice(rows.start, rows.stop, rows.step))

        starts = range(0, first.shard_shape[0], step)
        return first.shard_shape == second.shard_shape and all(
            torch.equal(part(names[0], first, start), part(names[1], second, start)) for start in starts
        )


def _load_shard(formats: dict[str, WeightFormat], tensors: Tensors, reader: TensorReader, read: _Read) -> Weight:
    return reader.run(partial(formats[read.matrix.name].load, tensors, *read))


def _read_bytes(read: _Read, values: StoredTensor) -> int:
    """The size of its whole rows, as they are stored or as they are loaded. A quantized matrix takes less."""
    value_bytes = max(read.dtype.itemsize, 4 if values.dtype == "F32" else 2)
    return read.matrix.shard_shape[0] * math.prod(read.matrix.shape[1:]) * value_bytes


def _signature(value: object) -> object:
    """All of a matrix but its values."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return tuple(map(_signature, vars(value).values())) if is_dataclass(value) else value


class _HeldRows(NamedTuple):
    rows: range  # of the checkpoint's matrix
    kernel: LinearKernel
    first: int  # the kernel's row that holds the first of them


def _read_rows(parts: Sequence[_HeldRows], device: torch.device, count: int) -> Tensor:
    """The first rows that this rank holds of a matrix, in the checkpoint's order."""
    starts = [(each, each.rows[:count]) for each in parts]
    values = [each.kernel.rows(torch.arange(len(rows), device=device) + each.first) for each, rows in starts]
    numbers = torch.tensor([number for _, rows in starts for number in rows], device=device)
    return torch.cat(values)[numbers.argsort()[:count]]
