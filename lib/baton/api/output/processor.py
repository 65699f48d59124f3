"""Runs one request's jobs, and turns their events into deltas. Each API then serializes those in its own format."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import accumulate

from baton.api.backend import Backend
from baton.api.errors import invalid
from baton.api.model import ServedModel
from baton.api.output.async_generators import closing, merged
from baton.api.output.chat_choice import ChatChoiceProcessor
from baton.api.output.choice import ChoiceDelta, ChoiceProcessor, DeltaAccumulator, decode_prompt_logprobs
from baton.api.output.detokenizer import Detokenizer
from baton.api.output.parsers.base import ChatParserConfig
from baton.protocol.job import Admitted, Job, PromptLogprobs, Tokens
from baton.telemetry.request_context import current_context
from baton.utils.errors import RequestError
from baton.utils.queue_time import QueueTimeTracker

MAX_BUFFERED_LOGPROBS = 1 << 19  # in a response that is not streamed; a worker's memory budget allows for these
MAX_CONCURRENT_CHOICES = 256  # of one request, so that a large batch does not fill a worker's queue


@dataclass
class PromptState:
    """One prompt's job, and how to decode its output."""

    job: Job
    stops: Sequence[str] = ()
    continues_prompt: bool = False  # the output is detokenized as a continuation of the prompt
    echo: str | None = None  # the prompt's text, if each choice starts with it
    parser: ChatParserConfig | None = None  # set if the output may have reasoning or tool calls
    cached_tokens: int = 0  # known once the job is admitted


class OutputProcessor:
    """Processes the output of all of a request's prompts. Choice indices run on from one prompt to the next."""

    def __init__(self, unique_id: str, model: ServedModel, prompts: list[PromptState]) -> None:
        counts, self.prompt_tokens = [], 0
        for number, state in enumerate(prompts):
            state.job.id = unique_id if len(prompts) == 1 else f"{unique_id}-{number}"
            counts.append(len(state.job.choices))
            self.prompt_tokens += len(state.job.prompt)
        self.id = unique_id
        self.model = model
        self.prompts = prompts
        self.choice_count = sum(counts)
        self._first_indices = [0, *accumulate(counts)]
        self._choices: list[ChoiceProcessor] = []
        self._concurrent_jobs = min(len(prompts), MAX_CONCURRENT_CHOICES // max(counts))
        self._admitted = self._finished = 0

    @property
    def cached_tokens(self) -> int:
        return sum(state.cached_tokens for state in self.prompts)

    @property
    def completion_tokens(self) -> int:
        return sum(choice.output_tokens for choice in self._choices)

    @property
    def jumped_tokens(self) -> int:
        return sum(choice.jumped_tokens for choice in self._choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self._choices)

    def deltas(self, backend: Backend, arrived: float) -> AsyncGenerator[ChoiceDelta | None, None]:
        """Yield every choice's deltas, the last of each with `finish`. One None says that the request is admitted."""
        arrival = QueueTimeTracker(arrived)
        if len(self.prompts) == 1:
            return self._job_deltas(0, backend, arrival)
        jobs = (self._job_deltas(number, backend, arrival) for number in range(len(self.prompts)))
        return merged(jobs, self._concurrent_jobs)

    async def collect(self, backend: Backend, arrived: float) -> list[ChoiceDelta]:
        """Run to the end, and return each choice as one delta, in order."""
        choices = [DeltaAccumulator(index) for index in range(self.choice_count)]
        num_logprobs = 0
        async with aclosing(self.deltas(backend, arrived)) as deltas:
            async for delta in deltas:
                if not delta:
                    continue
                choices[delta.index].add(delta)
                if delta.logprobs:
                    num_logprobs += sum(1 + len(position.top) for position in delta.logprobs)
                    if num_logprobs > MAX_BUFFERED_LOGPROBS:
                        raise invalid("logprobs", f"stream a response of more than {MAX_BUFFERED_LOGPROBS} logprobs")
        return [choice.result() for choice in choices]

    async def _job_deltas(
        self, number: int, backend: Backend, arrival: QueueTimeTracker
    ) -> AsyncGenerator[ChoiceDelta | None, None]:
        state = self.prompts[number]
        job, choices = state.job, self._create_choices(number)
        wants_prompt_logprobs = job.scored_from is not None
        if job.max_tokens == 0 and not wants_prompt_logprobs:
            for choice in choices:
                yield ChoiceDelta(choice.index, state.echo or "", "length", None if job.logprobs is None else [])
            return
        unfinished = len(choices)  # counted here, because the job's record may be ahead of its events
        context, is_admitted, has_first_token = current_context(), False, False
        context.submit(time.monotonic())
        async with closing(backend.generate(job, arrival)) as events:
            try:
                async for event in events:
                    if isinstance(event, Tokens):
                        if (choice := choices[event.choice]).finished:
                            continue
                        if not has_first_token and event.tokens:
                            has_first_token = True
                            context.answer(time.monotonic())
                        delta = choice.read(event)
                        if delta.finish:
                            self._finished += 1
                            if self._finished == self.choice_count:
                                context.outcome = "length" if delta.finish == "length" else "stop"
                            job.end(event.choice)
                            unfinished -= 1
                        while choice.pending:
                            yield choice.pending.pop(0)
                        yield delta
                        if not unfinished:
                            return
                        continue
                    if isinstance(event, Admitted):
                        state.cached_tokens = event.cached_tokens
                        context.admit(len(job.prompt), event.cached_tokens, time.monotonic())
                        arrival.job_admitted()
                        is_admitted = True
                        self._admitted += 1
                        if self._admitted == self._concurrent_jobs:
                            yield None
                    if isinstance(event, PromptLogprobs) or (state.echo is not None and not wants_prompt_logprobs):
                        for delta in await self._echo_deltas(state, choices, event):
                            yield delta
            finally:
                if is_admitted:
                    arrival.job_ended(time.monotonic())
                context.output_tokens += sum(choice.output_tokens for choice in choices)
        raise RequestError("internal_error", "The job ended before all its choices had finished.")

    async def _echo_deltas(
        self, state: PromptState, choices: list[ChoiceProcessor], event: Admitted | PromptLogprobs
    ) -> list[ChoiceDelta]:
        text, prompt, logprobs = state.echo or "", state.job.prompt, None
        if isinstance(event, PromptLogprobs):
            logprobs = await asyncio.to_thread(decode_prompt_logprobs, self.model.pieces, prompt, text, event.scores)
        return [ChoiceDelta(choice.index, text, None, logprobs) for choice in choices]

    def _create_choices(self, number: int) -> list[ChoiceProcessor]:
        state, pieces = self.prompts[number], self.model.pieces
        continues_text = state.continues_prompt and any(pieces[token] for token in reversed(state.job.prompt))
        if state.job.grammar and (not state.parser or state.parser.constrained):
            continues_text = True  # a grammar counts the first space, which SentencePiece's decoder would drop
        choices: list[ChoiceProcessor] = []
        for index in range(*self._first_indices[number : number + 2]):
            detokenizer = Detokenizer(pieces, continues_text)
            if state.parser:
                choices.append(ChatChoiceProcessor(index, detokenizer, state.stops, state.parser, state.job))
            else:
                choices.append(ChoiceProcessor(index, detokenizer, state.stops, len(state.echo or "")))
        self._choices += choices
        return choices
