"""The API's back end in a router: each job goes to a pair of workers, and its events come back from decode."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, closing

from baton.api.model import ServedModel
from baton.core.errors import RequestError, prompt_too_long
from baton.core.job import Admitted, HandedOver, Job, Tokens
from baton.core.wire import Dispatch
from baton_router.fleet import Fleet
from baton_router.journal import Entry, Journal
from baton_router.pairing import Pair
from baton_router.worker import Call, Worker

_ORPHAN_MARGIN_SECONDS = 5  # so that the router's own deadline is the one that a client meets
_COMMIT_GRACE_SECONDS = 2  # a prefill worker may die just after its commit, of which decode then tells


class Relay:
    def __init__(self, fleet: Fleet, journal: Journal, queue_timeout: float) -> None:
        self.draining = False
        self.jobs = 0
        self._fleet = fleet
        self._journal = journal
        self._queue_timeout = queue_timeout

    def ready(self) -> bool:
        return not self.draining and self._fleet.pair(self._fleet.disaggregated) is not None

    async def model(self) -> ServedModel:
        fleet = self._fleet
        pair = await fleet.wait_for_pair(self._deadline(), fleet.disaggregated)
        return fleet.model(pair.decode.status)

    async def generate(self, job: Job) -> AsyncGenerator[Admitted | Tokens, None]:
        self.jobs += 1
        try:
            with self._journal.record(job) as entry:
                deadline = self._deadline()
                disaggregate = self._fleet.disaggregated and len(job.prompt) > 1
                pair = await self._fleet.wait_for_pair(deadline, disaggregate, job.fingerprint)
                async with aclosing(self._serve(job, pair, deadline, entry)) as events:
                    async for event in events:
                        yield event
        finally:
            self.jobs -= 1

    async def _serve(
        self, job: Job, pair: Pair[Worker], deadline: float, entry: Entry
    ) -> AsyncGenerator[Admitted | Tokens, None]:
        dispatch = self._dispatch(job, pair)
        with ExitStack() as cleanup:
            entry.decode = pair.decode.status.id
            decode = cleanup.enter_context(self._call(pair.decode.handle, dispatch))
            too_late = RequestError("overloaded", f"No worker had room for the request within {self._queue_timeout} s.")
            queue_timer = asyncio.get_running_loop().call_at(deadline, decode.fail, too_late)
            cleanup.callback(queue_timer.cancel)
            if pair.prefill:
                entry.prefill = pair.prefill.status.id
                prefill = cleanup.enter_context(self._call(pair.prefill.handle, dispatch))
                watching_prefill = asyncio.create_task(_fail_together(prefill, decode))
                cleanup.callback(watching_prefill.cancel)

            async with aclosing(decode.events()) as events:
                async for event in events:
                    entry.note(event)
                    if isinstance(event, Tokens):
                        yield event
                        if event.finish:
                            return
                    elif isinstance(event, Admitted):
                        queue_timer.cancel()
                        yield event
                    else:
                        watching_prefill.cancel()
                        prefill.close()

    def _dispatch(self, job: Job, pair: Pair[Worker]) -> Dispatch:
        dispatch = Dispatch(job=job)
        if prefill := pair.prefill:
            if len(job.prompt) >= prefill.status.context_tokens:
                raise prompt_too_long(len(job.prompt), prefill.status.context_tokens)
            dispatch.bootstrap_host = prefill.handle.address
            dispatch.bootstrap_port = prefill.status.bootstrap_port
            dispatch.bootstrap_room = secrets.randbits(63)
            dispatch.wait_seconds = self._queue_timeout + _ORPHAN_MARGIN_SECONDS
        return dispatch

    def _call(self, worker: Worker, dispatch: Dispatch) -> closing[Call]:
        self._fleet.mark_chosen(worker)
        return closing(Call(worker, dispatch))

    def _deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._queue_timeout


async def _fail_together(prefill: Call, decode: Call) -> None:
    """Decode would otherwise wait, with its pages reserved, for a half that is not coming."""
    try:
        async with aclosing(prefill.events()) as events:
            async for event in events:
                if isinstance(event, HandedOver):
                    return
    except RequestError as error:
        if error.code == "worker_lost":
            await asyncio.sleep(_COMMIT_GRACE_SECONDS)
        decode.fail(error)
