"""A job whose answer can continue in a new attempt, as a router and a standalone worker both serve it.

Tokens are recorded in the job as they arrive, so an attempt can be dropped at any time. That is also the backpressure:
the request of a slow client is taken off its worker, and is resumed when the client has read all that is queued.
"""

import math
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field

from baton.protocol.job import Admitted, Failed, Job, Output, PromptLogprobs, Tokens
from baton.protocol.output_queue import MAX_BUFFERED_EVENTS, OutputQueue
from baton.telemetry.access_log import AccessLogEntry
from baton.utils.errors import ModelReplacedError


@dataclass(eq=False, slots=True)
class ResumableRequest:
    job: Job
    _: KW_ONLY
    events: OutputQueue = field(default_factory=OutputQueue)
    token_times: list[float]  # when each choice's latest tokens arrived, or -inf
    paused: bool = False  # It has no attempt until the client has read `events`.
    min_unread_to_pause: int = 0
    admission_sent: bool = False  # The client gets one Admitted, however many attempts there are.
    outdated: bool = False  # It failed because the pool no longer serves the weights that it was tokenised for.

    def send_admission(self, event: Admitted) -> None:
        if not self.admission_sent:
            self.admission_sent = True
            self.events.put(event)

    def add_tokens(self, event: Tokens, now: float) -> float:
        """Record and queue the tokens, which may set `paused`. Return when the choice's previous tokens arrived."""
        if event.finish:
            self.job.record(event)
        else:  # the hot path, which saves a call
            self.job.choices[event.choice] += event.tokens
        previous = self.token_times[event.choice]
        self.token_times[event.choice] = now
        if not self.events.put(event):
            self.paused = len(self.events) >= self.min_unread_to_pause
        return previous

    def unpause(self) -> None:
        """The pause was the client's doing, so it does not count as ITL."""
        self.paused, self.token_times = False, [-math.inf] * len(self.job.choices)

    def lift_backpressure(self) -> bool:
        """Let the answer run far ahead of its client, before a weight update. Return whether to resume it now."""
        self.min_unread_to_pause = MAX_BUFFERED_EVENTS
        return self.paused and len(self.events) < MAX_BUFFERED_EVENTS


Serving = tuple[ResumableRequest, AccessLogEntry, Callable[[], None]]  # The last resumes the paused request.


async def stream_outputs(serving: AbstractContextManager[Serving]) -> AsyncGenerator[Output, None]:
    """Yield the outputs of the request that `serving` starts on entry and cancels on exit."""
    with serving as (request, entry, resume):
        job, events = request.job, request.events
        while events or not (job.ended and job.finished):
            if not events:
                if request.paused:
                    resume()
                    continue
                await events.arrival()
            event = events.popleft()
            if type(event) is Tokens and entry.output_tokens and not event.finish:  # the hot path
                entry.output_tokens += len(event.tokens)
                yield event
            elif isinstance(event, Failed):
                raise ModelReplacedError(event.code, event.message) if request.outdated else event.error()
            else:
                entry.observe(event)
                if isinstance(event, (Admitted, PromptLogprobs, Tokens)):
                    yield event
