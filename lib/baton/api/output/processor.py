"""All the choices of one request, from its jobs. Each API dialect serializes the resulting Deltas."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from itertools import accumulate

from baton.api.backend import Backend
from baton.api.errors import invalid
from baton.api.model import ServedModel
from baton.api.output.async_generators import closing, merged
from baton.api.output.chat_choice import ChatChoiceProcessor, ChatParserConfig
from baton.api.output.choice import ChoiceProcessor, Delta, DeltaAccumulator, decode_prompt_logprobs
from baton.api.output.detokenizer import Detokenizer
from baton.protocol.job import Admitted, Job, PromptLogprobs, Tokens
from baton.telemetry.request_context import RequestContext, current_context
from baton.utils.arrival import Arrival
from baton.utils.errors import RequestError

MAX_BUFFERED_LOGPROBS = (
    1 << 19
)  # in a reply that is not streamed, alternatives included: a worker's budget allows for these
MAX_CONCURRENT_CHOICES = 256  # of one request, so that a large batch does not fill a worker's queue


@dataclass
class PromptState:
    """One prompt's job, and how to read its tokens."""

    job: Job
    stops: Sequence[str] = ()
    continues_prompt: bool = False  # a choice's text is to be read as joined to its prompt's
    echo: str | None = None  # the prompt's text, if its choices are to begin with that
    turn: ChatParserConfig | None = None  # if there may be reasoning or calls
    cached_tokens: int = 0  # known once it is admitted


class OutputProcessor:
    """Choices are numbered on from one task to the next."""

    def __init__(self, unique_id: str, model: ServedModel, tasks: list[PromptState]) -> None:
        for number, task in enumerate(tasks):
            task.job.id = unique_id if len(tasks) == 1 else f"{unique_id}-{number}"
        counts = [len(task.job.choices) for task in tasks]
        self.id = unique_id
        self.model = model
        self.tasks = tasks
        self.choice_count = sum(counts)
        self.prompt_tokens = sum(len(task.job.prompt) for task in tasks)
        self._first_indices = [0, *accumulate(counts)]
        self._choices: list[ChoiceProcessor] = []
        self._jobs_at_once = min(len(tasks), MAX_CONCURRENT_CHOICES // max(counts))
        self._admitted = self._finished = 0

    @property
    def cached_tokens(self) -> int:
        return sum(task.cached_tokens for task in self.tasks)

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self._choices)

    @property
    def jumped_tokens(self) -> int:
        return sum(choice.jumped_tokens for choice in self._choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self._choices)

    def deltas(self, backend: Backend, arrived: float) -> AsyncGenerator[Delta | None, None]:
        """Each choice's Deltas, the last with `finish`. One None says that the request is admitted."""
        arrival = Arrival(arrived)
        jobs = (self._job_deltas(number, backend, arrival) for number in range(len(self.tasks)))
        return next(jobs) if len(self.tasks) == 1 else merged(jobs, self._jobs_at_once)

    async def whole(self, backend: Backend, arrived: float) -> list[Delta]:
        """Each choice as one Delta, in order."""
        choices = [DeltaAccumulator(index) for index in range(self.choice_count)]
        scores = 0
        async with aclosing(self.deltas(backend, arrived)) as deltas:
            async for delta in deltas:
                if not delta:
                    continue
                choices[delta.index].add(delta)
                if delta.positions:
                    scores += sum(1 + len(position.alternatives) for position in delta.positions)
                    if scores > MAX_BUFFERED_LOGPROBS:
                        raise invalid(
                            "logprobs", f"a reply of more than {MAX_BUFFERED_LOGPROBS} scores must be streamed"
                        )
        return [choice.whole() for choice in choices]

    async def _job_deltas(self, number: int, backend: Backend, arrival: Arrival) -> AsyncGenerator[Delta | None, None]:
        task = self.tasks[number]
        job, choices = task.job, self._begin(number)
        scores_prompt = job.scored_from is not None
        if job.max_tokens == 0 and not scores_prompt:
            for choice in choices:
                yield Delta(choice.index, task.echo or "", "length", None if job.logprobs is None else [])
            return
        unfinished = len(choices)  # by our own count, as the job's record may be ahead of the events
        context, answered = current_context(), False
        context.submit(time.monotonic())
        async with closing(backend.generate(job, arrival)) as events, AsyncExitStack() as at_end:
            at_end.callback(_count_tokens, context, choices)
            async for event in events:
                if isinstance(event, Tokens):
                    if (choice := choices[event.choice]).finished:
                        continue
                    if not answered and event.tokens:
                        answered = True
                        context.answer(time.monotonic())
                    delta = choice.read(event)
                    if delta.finish:
                        self._finished += 1
                        if self._finished == self.choice_count:
                            context.outcome = "length" if delta.finish == "length" else "stop"
                        job.end(event.choice)
                        unfinished -= 1
                    while choice.earlier:
                        yield choice.earlier.pop(0)
                    yield delta
                    if not unfinished:
                        return
                    continue
                if isinstance(event, Admitted):
                    task.cached_tokens = event.cached_tokens
                    context.admit(len(job.prompt), event.cached_tokens, time.monotonic())
                    arrival.job_admitted()
                    at_end.callback(lambda: arrival.job_ended(time.monotonic()))
                    self._admitted += 1
                    if self._admitted == self._jobs_at_once:
                        yield None
                if isinstance(event, PromptLogprobs) or (task.echo is not None and not scores_prompt):
                    for delta in await self._openings(task, choices, event):
                        yield delta
        raise RequestError("internal_error", "The answer broke off before its end.")

    async def _openings(
        self, task: PromptState, choices: list[ChoiceProcessor], event: Admitted | PromptLogprobs
    ) -> list[Delta]:
        text, prompt, positions = task.echo or "", task.job.prompt, None
        if isinstance(event, PromptLogprobs):
            positions = await asyncio.to_thread(decode_prompt_logprobs, self.model.pieces, prompt, text, event.scores)
        return [Delta(choice.index, text, None, positions) for choice in choices]

    def _begin(self, number: int) -> list[ChoiceProcessor]:
        task, pieces = self.tasks[number], self.model.pieces
        continues_text = task.continues_prompt and any(pieces[token] for token in reversed(task.job.prompt))
        if task.job.grammar and (not task.turn or task.turn.constrained):
            continues_text = True  # a grammar counts the first space, which SentencePiece's decoder would drop
        choices: list[ChoiceProcessor] = []
        for index in range(*self._first_indices[number : number + 2]):
            detokenizer = Detokenizer(pieces, continues_text)
            if task.turn:
                choices.append(ChatChoiceProcessor(index, detokenizer, task.stops, task.turn, task.job))
            else:
                choices.append(ChoiceProcessor(index, detokenizer, task.stops, len(task.echo or "")))
        self._choices += choices
        return choices


def _count_tokens(context: RequestContext, choices: list[ChoiceProcessor]) -> None:
    context.output_tokens += sum(choice.tokens for choice in choices)
