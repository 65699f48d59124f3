"""All the choices of one request, from its jobs. A dialect makes an Answer, and puts its Deltas into its own words."""

import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from baton.api.backend import Backend
from baton.api.choice import Choice, Delta
from baton.api.errors import invalid
from baton.api.generators import closing, merged
from baton.api.model import ServedModel
from baton.api.text import Detokenizer
from baton.core.errors import RequestError
from baton.core.job import Admitted, Job

MAX_HELD_SCORES = 2 << 20  # in a reply that is not streamed, alternatives included
CHOICES_AT_ONCE = 256  # of one request, so that a large batch neither fills a worker's queue nor times out in it


class Answer:
    """One job for each prompt. With `continues_prompt`, a choice's text is to be read as joined to its prompt's."""

    def __init__(
        self, unique_id: str, model: ServedModel, jobs: list[Job], stops: Sequence[str], continues_prompt: bool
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
        if job.max_tokens == 0:
            for choice in choices:
                yield Delta(choice.index, "", "length", None if job.logprobs is None else [])
            return
        unfinished = len(choices)  # by our own count, as the job's record may be ahead of the events
        async with closing(backend.generate(job, arrived)) as events:
            async for event in events:
                if isinstance(event, Admitted):
                    self.cached_tokens += event.cached_tokens
                    self._admitted += 1
                    if self._admitted == self._jobs_at_once:
                        yield None
                elif not (choice := choices[event.choice]).finished:
                    delta = choice.read(event)
                    if delta.finish:
                        job.end(event.choice)
                        unfinished -= 1
                    yield delta
                    if not unfinished:
                        return
        raise RequestError("internal_error", "The answer broke off before its end.")

    def _begin(self, number: int) -> list[Choice]:
        job, pieces = self._jobs[number], self.model.pieces
        continues_text = self._continues_prompt and any(pieces[token] for token in reversed(job.prompt))
        count = len(job.choices)
        indices = range(number * count, (number + 1) * count)
        choices = [Choice(index, Detokenizer(pieces, continues_text), self._stops) for index in indices]
        self._choices += choices
        return choices
