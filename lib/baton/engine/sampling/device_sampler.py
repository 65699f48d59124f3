"""The host's part of sampling on a GPU. A step costs one small upload, and never waits for the device.

A sequence's parameters are packed once, into the words that the kernel reads. Its penalty counts and its logit bias are
written once to slots on the device, where the kernel keeps the counts up to date.
"""

import struct
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.executor.input_batch import BatchSegment
from baton.engine.plan import SequenceParams
from baton.engine.sampling.sampler import bounded, min_p_floor, stream_key
from baton.kernels.device import int32_array, joined, pinned_empty, upload
from baton.kernels.sampling import COLUMNS, NONE, Column, SamplerInputs, SamplerKernel

_ROW = struct.Struct(f"=6f{COLUMNS - 6}i")
_ALLOWED = attrgetter("allowed")


class _Slots:
    """A row of the vocabulary's size for each sequence that needs one. All are allocated when the first is taken."""

    def __init__(self, count: int, vocab_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.table = torch.empty(0, vocab_size, dtype=dtype, device=device)
        self._taken: dict[int, int] = {}  # by sequence
        self._free = list(range(count))

    def take(self, sequence: int) -> int:
        """Returns a free slot, whose row it has zeroed."""
        if not len(self.table):
            self.table = self.table.new_empty(len(self._free), self.table.shape[1])
        slot = self._taken[sequence] = self._free.pop()
        self.table[slot].zero_()
        return slot

    def free(self, sequence: int) -> None:
        if sequence in self._taken:
            self._free.append(self._taken.pop(sequence))


class DeviceSampler:
    def __init__(self, kernel: SamplerKernel, max_requests: int, vocab_size: int, device: torch.device) -> None:
        self._kernel, self._vocab_size, self._device = kernel, vocab_size, device
        self._rows: dict[int, bytes] = {}  # by sequence
        self._counts = _Slots(max_requests, vocab_size, torch.int32, device)
        self._biases = _Slots(max_requests, vocab_size, torch.float32, device)
        self._no_masks = torch.empty(0, -(-vocab_size // 8), dtype=torch.uint8, device=device)

    def add(self, sequence: int, params: SequenceParams, history: tuple[list[int], list[int]] | None) -> None:
        sampling, counts_slot, bias_slot = params.sampling, NONE, NONE
        if history and sampling.has_penalties:
            counts_slot = self._add_counts(sequence, history[0] if sampling.repetition_penalty != 1 else [], history[1])
        if bias := {token: value for token, value in sampling.logit_bias.items() if 0 <= token < self._vocab_size}:
            bias_slot, values = self._biases.take(sequence), torch.tensor(list(bias.values()), dtype=torch.float32)
            self._biases.table[bias_slot].index_copy_(0, self._upload(joined([bias])), self._upload(values))
        self._rows[sequence] = _ROW.pack(
            bounded(sampling.temperature) if sampling.temperature > 0 else 0,
            min(max(sampling.top_p, 0), 1),
            min_p_floor(sampling),
            bounded(sampling.repetition_penalty),
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0,
            *stream_key(sampling.seed, params.choice),
            counts_slot,
            bias_slot,
            -params.prompt_length,  # A step adds to the position, and sets the words after it.
            *(0, 0, 0, NONE, NONE),
        )

    def remove(self, sequence: int) -> None:
        self._rows.pop(sequence, None)
        self._counts.free(sequence)
        self._biases.free(sequence)

    def sample(
        self, segments: Sequence[BatchSegment], inputs: Tensor, logits: Tensor, rejected: Tensor | None
    ) -> Tensor:
        rows = self._step_rows(segments, one_each=len(inputs) == len(logits) == len(segments))
        masks = self._constrain(segments, rows) if any(map(_ALLOWED, segments)) else self._no_masks
        on_device, tables = self._upload(torch.from_numpy(rows)), (self._biases.table, self._counts.table)
        return self._kernel(logits, SamplerInputs(rows, on_device, inputs, rejected, masks, *tables))

    def sample_drafts(
        self, segments: Sequence[BatchSegment], logits: Tensor, rejected: Tensor | None, depth: int
    ) -> Tensor:
        """It applies no penalties, since the kernel would count the draft token as part of the answer."""
        rows = self._step_rows(segments, one_each=True)
        rows[:, Column.POSITION] += depth
        rows[:, Column.COUNTS_SLOT] = NONE
        on_device, tables = self._upload(torch.from_numpy(rows)), (self._biases.table, self._counts.table)
        unread = on_device.new_empty(1, dtype=torch.int64)
        return self._kernel(logits, SamplerInputs(rows, on_device, unread, rejected, self._no_masks, *tables))

    def _add_counts(self, sequence: int, prompt: list[int], answer: list[int]) -> int:
        slot = self._counts.take(sequence)
        counts, tokens = self._counts.table[slot], self._upload(joined([prompt, answer]))
        if prompt:
            counts.index_fill_(0, tokens[: len(prompt)], 1)
        if answer:
            counts.index_add_(0, tokens[len(prompt) :], counts.new_full((len(answer),), 2))
        return slot

    def _step_rows(self, segments: Sequence[BatchSegment], one_each: bool) -> NDArray[np.int32]:
        """`one_each` says that every segment has one token and samples, as in most decode steps."""
        packed = self._rows
        rows = np.frombuffer(bytearray().join([packed[each.sequence] for each in segments]), np.int32)
        rows = rows.reshape(-1, COLUMNS)
        rows[:, Column.POSITION] += int32_array([each.start + 1 for each in segments])
        rows[:, Column.SEGMENT] = np.arange(len(segments))
        if one_each:
            return rows
        lengths, drafts = (
            int32_array([len(each.tokens) for each in segments]),
            int32_array([each.drafts for each in segments]),
        )
        rows[:, Column.FIRST_DRAFT] = lengths.cumsum() - drafts
        rows[:, Column.POSITION] += lengths - drafts - 1
        counts = drafts + int32_array([each.samples for each in segments])
        rows = rows.repeat(counts, axis=0)
        rows[:, Column.DRAFTS_BEFORE] = np.arange(len(rows)) - (counts.cumsum() - counts).repeat(counts)
        rows[:, Column.POSITION] += rows[:, Column.DRAFTS_BEFORE]
        return rows

    def _constrain(self, segments: Sequence[BatchSegment], rows: NDArray[np.int32]) -> Tensor:
        """Notes each row's forced token or mask, and uploads all the masks at once."""
        masks: list[bytes] = []
        first_row = 0
        for segment in segments:
            if segment.samples:
                for row, allowed in enumerate((segment.allowed or ())[: segment.drafts + 1], first_row):
                    if isinstance(allowed, int):
                        rows[row, Column.FORCED], rows[row, Column.TEMPERATURE] = allowed, 0  # the cheapest row
                    else:
                        rows[row, Column.MASK] = len(masks)
                        masks.append(allowed)
                first_row += segment.drafts + 1
        if not masks:
            return self._no_masks
        size = self._no_masks.shape[1]
        staged = pinned_empty(len(masks) * size, torch.uint8, self._device)
        memory = staged.numpy().data
        for number, mask in enumerate(masks):
            memory[number * size : (number + 1) * size] = mask[:size].ljust(size, b"\xff")
        return staged.view(-1, size).to(self._device, non_blocking=True)

    def _upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self._device)
