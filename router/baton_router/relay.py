"""The API's back end in a router: each job goes to a pair of workers, and its events come back from decode."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import ExitStack

from baton.api.model import ServedModel
from baton.core.errors import RequestError
from baton.core.job import Admitted, Job, Tokens
from baton.core.wire import Dispatch
from baton_router.fleet import Fleet
from baton_router.journal import Entry, Journal
from baton_router.pairing import Candidate, Pair
from baton_router.placement import Placement, Policy, place
from baton_router.worker import Call, Worker

_ORPHAN_MARGIN_SECONDS = 5  # so that the router's own deadline is the one that a client meets
_COMMIT_GRACE_SECONDS = 2  # a prefill worker may die just after its commit, of which decode then tells


class Relay:
    def __init__(self, fleet: Fleet, journal: Journal, policy: Policy, queue_timeout: float) -> None:
        self.draining = False
        self._fleet = fleet
        self._journal = journal
        self._policy = policy
        self._queue_timeout = queue_timeout

    def ready(self) -> bool:
        return not self.draining and self._fleet.pair(self._policy.always) is not None

    async def model(self) -> ServedModel:
        fleet = self._fleet
        pair = await fleet.wait_for_pair(self._deadline(), self._policy.always)
        return fleet.model(pair.decode.status)

    async def generate(self, job: Job, arrived: float) -> AsyncGenerator[Admitted | Tokens, None]:
        with self._journal.record(job) as entry, ExitStack() as cleanup, ExitStack() as until_read:
            deadline = self._deadline()
            needs_prefill = self._policy.needs_prefill(len(job.prompt))
            pair = await self._fleet.wait_for_pair(deadline, needs_prefill, job.fingerprint)
            decode, queue_timer = self._start(job, pair, deadline, entry, until_read)
            cleanup.callback(decode.close)

            while True:
                event = await decode.next_event()
                if not entry.answer_tokens and not isinstance(event, Admitted):
                    until_read.close()
                entry.note(event)
                if isinstance(event, Tokens):
                    yield event
                    if event.finish:
                        return
                elif isinstance(event, Admitted):
                    if not entry.prefill:
                        queue_timer.cancel()
                    yield event

    def _start(
        self, job: Job, pair: Pair[Worker], deadline: float, entry: Entry, until_read: ExitStack
    ) -> tuple[Call, asyncio.TimerHandle]:
        """Send both halves, and return decode's. What matters only until the prompt is read goes on `until_read`."""
        placement = place(len(job.prompt), pair, self._policy)
        partner = pair.prefill if placement.has_room else None
        dispatch = self._dispatch(job, partner, placement)
        until_read.enter_context(self._fleet.owing((partner or pair.decode).handle, len(job.prompt)))

        entry.decode, decode = pair.decode.status.id, self._call(pair.decode.handle, dispatch)
        too_late = RequestError("overloaded", f"No worker had room for the request within {self._queue_timeout} s.")
        queue_timer = asyncio.get_running_loop().call_at(deadline, decode.fail, too_late)
        until_read.callback(queue_timer.cancel)
        if partner:
            entry.prefill, prefill = partner.status.id, self._call(partner.handle, dispatch)
            until_read.callback(prefill.close)
            until_read.callback(asyncio.create_task(_follow_prefill(prefill, decode, queue_timer)).cancel)
        return decode, queue_timer

    def _dispatch(self, job: Job, prefill: Candidate[Worker] | None, placement: Placement) -> Dispatch:
        dispatch = Dispatch(job=job, keep_tokens=placement.keep_tokens, gap_seconds=placement.gap_seconds)
        if prefill:
            dispatch.bootstrap_host = prefill.handle.address
            dispatch.bootstrap_port = prefill.status.bootstrap_port
            dispatch.bootstrap_room = secrets.randbits(63)
            dispatch.wait_seconds = self._queue_timeout + _ORPHAN_MARGIN_SECONDS
        return dispatch

    def _call(self, worker: Worker, dispatch: Dispatch) -> Call:
        self._fleet.mark_chosen(worker)
        return Call(worker, dispatch)

    def _deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._queue_timeout


async def _follow_prefill(prefill: Call, decode: Call, queue_timer: asyncio.TimerHandle) -> None:
    """If prefill fails, so does decode, which would otherwise wait with its pages for a half that is not coming."""
    try:
        await prefill.next_event()
        queue_timer.cancel()  # Prefill admits only what decode has, so both queues are passed.
        await prefill.next_event()  # the handover
    except RequestError as error:
        if error.code == "worker_lost":
            await asyncio.sleep(_COMMIT_GRACE_SECONDS)
        decode.fail(error)
