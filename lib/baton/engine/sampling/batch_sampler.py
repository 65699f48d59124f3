"""Samples a step's tokens: logit processors, then the CPU's or the GPU's sampler, and logprobs.

A sequence's history arrives once, with its first segment. After that its penalty counts grow from the tokens that are
sampled here, where they are. So a penalised sequence can be planned before its last token has reached the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.engine.executor.input_batch import BatchSegment
from baton.engine.plan import StepPlan
from baton.engine.sampling.cpu_sampler import CpuSampler
from baton.engine.sampling.device_sampler import DeviceSampler
from baton.engine.sampling.logits_processing import apply_processor, banned_tokens, load_processors
from baton.engine.sampling.logprobs import Logprobs, prepare_logprobs
from baton.engine.sampling.self_test import choose_sampler
from baton.kernels.interface import Kernels
from baton.kernels.sampling import SupportsFusedSampler


@dataclass(slots=True)
class _History:
    """What a logit processor is given. Its sequence's input token is never PENDING."""

    prompt: list[int]
    answer: list[int]
    drafts: Sequence[int] = ()  # of its last step. The next segment's start shows how many were accepted.

    def extend(self, segment: BatchSegment) -> None:
        known = len(segment.tokens) - segment.drafts
        if (new := segment.start + known - len(self.prompt) - len(self.answer)) > 0:
            self.answer += [*self.drafts[: new - 1], segment.tokens[known - 1]]
        self.drafts = segment.tokens[known:]


def samples_on_host(kernels: Kernels) -> bool:
    """Whether the host sees each token as soon as it is sampled."""
    return kernels.device.type == "cpu" and not isinstance(kernels, SupportsFusedSampler)


class BatchSampler:
    def __init__(self, kernels: Kernels, max_requests: int, vocab_size: int) -> None:
        self._device, self._max_requests, self._vocab_size = kernels.device, max_requests, vocab_size
        self.on_host = samples_on_host(kernels)
        self._kernel = None if self.on_host else choose_sampler(kernels, vocab_size)
        self._processors = load_processors()
        self.clear()

    def clear(self) -> None:
        """Forgets every sequence, and frees the penalty counts."""
        self._histories: dict[int, _History] = {}
        self._sampler = (
            DeviceSampler(self._kernel, self._max_requests, self._vocab_size, self._device)
            if self._kernel
            else CpuSampler()
        )

    def update(self, plan: StepPlan) -> None:
        new = [(each, each.params) for each in plan.segments if each.params is not None]
        for number in [*plan.finished, *[each.sequence for each, _ in new]]:
            self._histories.pop(number, None)
            self._sampler.remove(number)
        for segment, params in new:
            self._sampler.add(segment.sequence, params, segment.history)
            if segment.history and params.processor:
                self._histories[segment.sequence] = _History(segment.history[0], list(segment.history[1]))

    def sample(
        self, segments: Sequence[BatchSegment], inputs: Tensor, logits: Tensor, rejected: Tensor | None = None
    ) -> tuple[Tensor, Logprobs, dict[int, str]]:
        """Returns a token for each row of `logits`, their logprobs, and why any sequence's processor failed.

        A segment's true start is `start - rejected`. A sequence that goes on must keep its sampled tokens up to the
        first that differs from its draft, since those are counted for its penalties.
        """
        logprobs_of = prepare_logprobs(segments, logits)  # first, since all that follows may overwrite the logits
        failures = self._process(segments, logits) if self._histories else {}
        tokens = self._sampler.sample(segments, inputs, logits, rejected)
        return tokens, logprobs_of(tokens), failures

    def sample_drafts(
        self,
        segments: Sequence[BatchSegment],
        logits: Tensor,
        rejected: Tensor | None,
        depth: int,
        known: Sequence[list[int]],
    ) -> tuple[Tensor, list[float]]:
        """Each segment's next draft token, from a proposer's logits, with the noise that `sample` will use there.

        `depth` draft tokens come before it. On the host they are `known`, and each new one also gets a confidence.
        """
        if isinstance(self._sampler, CpuSampler):
            return self._sampler.sample_drafts(segments, logits, rejected, known)
        return self._sampler.sample_drafts(segments, logits, rejected, depth), []

    def _process(self, segments: Sequence[BatchSegment], logits: Tensor) -> dict[int, str]:
        """Applies the logit processors. Returns why any failed, by sequence."""
        failures, first_row = {}, 0
        for segment in segments:
            if segment.samples and (spec := segment.params.processor):
                history = self._histories[segment.sequence]
                history.extend(segment)
                for at in range(segment.drafts + 1):
                    if isinstance(allowed := segment.allowed[at] if segment.allowed else None, int):
                        continue
                    tokens = list(history.prompt), [*history.answer, *history.drafts[:at]]
                    banned = banned_tokens(allowed, logits.shape[1]) if allowed else None
                    if why := apply_processor(self._processors, spec, *tokens, banned, logits[first_row + at]):
                        failures[segment.sequence] = why
            first_row += segment.samples + segment.drafts
        return failures
