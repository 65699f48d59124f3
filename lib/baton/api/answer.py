"""All the choices of one request, from its jobs. A dialect makes an Answer, and puts its Deltas into its own words."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from baton.api.backend import Backend
from baton.api.choice import Choice, Delta
from baton.api.echo import prompt_positions
from baton.api.errors import invalid
from baton.api.generators import closing, merged
from baton.api.model import ServedModel
from baton.api.text import Detokenizer
from baton.core.errors import RequestError
from baton.core.job import Admitted, Job, PromptScores, Tokens

MAX_HELD_SCORES = 2 << 20  # in a reply that is not streamed, alternatives included
CHOICES_AT_ONCE = 256  # of one request, so that a large batch neither fills a worker's queue nor times out in it


class Answer:
    """One job for each prompt. With `continues_prompt`, a choice's text is to be read as joined to its prompt's.

    `echoes` has each prompt's text, if its choices are to begin with that.
    """

    def __init__(
        self,
        unique_id: str,
        model: ServedModel,
        jobs: list[Job],
        stops: Sequence[str],
        continues_prompt: bool,
        echoes: Sequence[str] = (),
    ) -> None:
        for number, job in enumerate(jobs):
            job.id = unique_id if len(jobs) == 1 else f"{unique_id}-{number}"
        self.id = unique_id
        self.model = model
        self.choice_count = len(jobs) * len(jobs[0].choices)
        self.prompt_tokens = sum(len(job.prompt) for job in jobs)
        self.cached_tokens = 0
        self._jobs = jobs
        self._stops = stops
        self._continues_prompt = continues_prompt
        self._echoes = echoes
        self._choices: list[Choice] = []
        self._jobs_at_once = min(len(jobs), CHOICES_AT_ONCE // len(jobs[0].choices))
        self._admitted = 0

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self._choices)

    def deltas(self, backend: Backend, arrived: float) -> AsyncGenerator[Delta | None, None]:
        """Each choice's Deltas, the last with `finish`. One None says that the request is admitted."""
        if len(self._jobs) == 1:
            return self._job_deltas(0, backend, arrived)
        return merged(self._batch(backend, arrived), self._jobs_at_once)

    async def whole(self, backend: Backend, arrived: float) -> list[Delta]:
        """Each choice as one Delta, in order."""
        choices = [Delta(index, "") for index in range(self.choice_count)]
        texts = [bytearray() for _ in choices]
        scores = 0
        async with aclosing(self.deltas(backend, arrived)) as deltas:
            async for delta in deltas:
                if not delta:
                    continue
                choice = choices[delta.index]
                choice.finish = delta.finish
                texts[delta.index] += delta.text.encode()
                if delta.positions is not None:
                    choice.positions = choice.positions or []
                    choice.positions += delta.positions
                    scores += sum(1 + len(position.alternatives) for position in delta.positions)
                    if scores > MAX_HELD_SCORES:
                        raise invalid("logprobs", f"a reply of more than {MAX_HELD_SCORES} scores must be streamed")
        for choice, text in zip(choices, texts, strict=True):
            choice.text = text.decode()
        return choices

    def _batch(self, backend: Backend, arrived: float) -> Iterator[AsyncGenerator[Delta | None, None]]:
        for number in range(len(self._jobs)):
            # A job that was held back here has not been waiting in a queue.
            yield self._job_deltas(number, backend, arrived if number < self._jobs_at_once else time.monotonic())

    async def _job_deltas(self, number: int, backend: Backend, arrived: float) -> AsyncGenerator[Delta | None, None]:
        job = self._jobs[number]
        choices = self._begin(number)
        scores_prompt = job.scored_from is not None
        if job.max_tokens == 0 and not scores_prompt:
            for choice in choices:
                yield Delta(choice.index, self._echo(number), "length", None if job.logprobs is None else [])
            return
        unfinished = len(choices)  # by our own count, as the job's record may be ahead of the events
        async with closing(backend.generate(job, arrived)) as events:
            async for event in events:
                if isinstance(event, Tokens):
                    if (choice := choices[event.choice]).finished:
                        continue
                    delta = choice.read(event)
                    if delta.finish:
                        job.end(event.choice)
                        unfinished -= 1
                    yield delta
                    if not unfinished:
                        return
                    continue
                if isinstance(event, Admitted):
                    self.cached_tokens += event.cached_tokens
                    self._admitted += 1
                    if self._admitted == self._jobs_at_once:
                        yield None
                if isinstance(event, PromptScores) or (self._echoes and not scores_prompt):
                    for delta in await self._openings(number, choices, event):
                        yield delta
        raise RequestError("internal_error", "The answer broke off before its end.")

    async def _openings(self, number: int, choices: list[Choice], event: Admitted | PromptScores) -> list[Delta]:
        text, prompt, positions = self._echo(number), self._jobs[number].prompt, None
        if isinstance(event, PromptScores):
            positions = await asyncio.to_thread(prompt_positions, self.model.pieces, prompt, text, event.scores)
        return [Delta(choice.index, text, None, positions) for choice in choices]

    def _echo(self, number: int) -> str:
        return self._echoes[number] if self._echoes else ""

    def _begin(self, number: int) -> list[Choice]:
        job, pieces = self._jobs[number], self.model.pieces
        continues_text = self._continues_prompt and any(pieces[token] for token in reversed(job.prompt))
        count, offset = len(job.choices), len(self._echo(number))
        indices = range(number * count, (number + 1) * count)
        choices = [Choice(index, Detokenizer(pieces, continues_text), self._stops, offset) for index in indices]
        self._choices += choices
        return choices
