"""Token events become text here, once, for every dialect."""

import time
from collections.abc import AsyncGenerator, Sequence
from typing import Literal

from baton.api.backend import Backend
from baton.api.model import ServedModel
from baton.api.streaming import closing
from baton.api.text import Detokenizer, StopStrings
from baton.core.errors import RequestError
from baton.core.job import Admitted, Job, Tokens


class Answer:
    """One job's text and usage. With `continues_prompt` its text is to be read as joined to the prompt's."""

    def __init__(self, model: ServedModel, job: Job, stops: Sequence[str], continues_prompt: bool) -> None:
        self.model = model
        self.job = job
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.finish: Literal["stop", "length"] | None = None
        continues_text = continues_prompt and any(model.pieces[token] for token in reversed(job.prompt))
        self._detokenizer = Detokenizer(model.pieces, continues_text)
        self._stops = StopStrings(stops)

    async def deltas(self, backend: Backend) -> AsyncGenerator[str | None, None]:
        """Yield None on admission, then each Tokens event's text, even if empty. `finish` is set before the last."""
        if self.job.max_tokens == 0:
            yield None
            self.finish = "length"
            yield ""
            return
        async with closing(backend.generate(self.job, time.monotonic())) as events:
            async for event in events:
                if isinstance(event, Admitted):
                    self.cached_tokens = event.cached_tokens
                    yield None
                else:
                    yield self._read(event)
                    if self.finish:
                        return
        raise RequestError("internal_error", "The answer broke off before its end.")

    def _read(self, event: Tokens) -> str:
        text = ""
        worded = event.tokens[:-1] if event.finish == "stop" else event.tokens  # an end token counts, but has no text
        for token in worded:
            self.completion_tokens += 1
            text += self._stops.push(self._detokenizer.push(token))
            if self._stops.matched:
                self.finish = "stop"
                return text
        if event.finish:
            self.completion_tokens += len(event.tokens) - len(worded)
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
            self.finish = "stop" if self._stops.matched else event.finish
        return text
