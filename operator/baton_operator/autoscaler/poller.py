"""Polls each pool's routers, and queues a reconcile when their reports change its replica counts or its status."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import aiohttp
import msgspec
from prometheus_client import Counter

from baton.config.spec import ROLES, PoolSpec
from baton.protocol.admin import PoolState
from baton.protocol.router_report import REPORT_PATH, RouterReport
from baton_operator.autoscaler.policy import SAMPLE_SECONDS, Autoscaler
from baton_operator.autoscaler.router_reports import RouterReports, admin_states
from baton_operator.controller.state_links import RouterStateConnections, StoreProposal
from baton_operator.resources.objects import Object, PoolKey

log = logging.getLogger(__name__)

_REPORTS = Counter("baton_operator_router_reports", "Requests for a router's report", ["result"])
_STEADY_POLL_SECONDS = 15
_TIMEOUT_SECONDS = 5
_FAILURES_TO_REPORT = 5
_MAX_REPORT_BYTES = 16 << 20  # 4,000 workers take 3 MB, and 10 MB with every kind of slow path


@dataclass(frozen=True)
class PollTarget:
    """What the last reconcile of a pool saw, for the poller."""

    uid: str
    spec: PoolSpec
    status: Object
    token: str = field(repr=False)
    routers: dict[str, bool]  # by URL: whether it is ready, and so must answer
    steady: bool  # The pool is neither autoscaled nor changing, so it is polled less often.
    state: PoolState
    store: StoreProposal
    outdated: frozenset[str]  # routers of another release. They get no link, and only their admin states are used.


class RouterPoller:
    """Reconciles run in threads. They use only `subscriptions` and `reports`, whose values are never mutated."""

    def __init__(self, stabilization_seconds: float) -> None:
        self.subscriptions: dict[PoolKey, PollTarget] = {}
        self._stabilization_seconds = stabilization_seconds
        self._pools: dict[tuple[PoolKey, str], _PoolPoller] = {}  # by key and uid

    def reports(self, key: PoolKey, uid: str) -> RouterReports:
        return poller.reports if (poller := self._pools.get((key, uid))) else RouterReports()

    async def run(self, enqueue: Callable[[PoolKey], None]) -> None:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http, asyncio.TaskGroup() as tasks:
            while True:
                subscribed = {(key, pool.uid): pool for key, pool in self.subscriptions.copy().items()}
                for gone in self._pools.keys() - subscribed.keys():
                    self._pools.pop(gone).links.close()
                for (key, uid), pool in subscribed.items():
                    if (key, uid) not in self._pools:
                        self._pools[key, uid] = _PoolPoller(key, Autoscaler(self._stabilization_seconds), http, enqueue)
                    self._pools[key, uid].tick(pool, tasks)
                await asyncio.sleep(SAMPLE_SECONDS)


class _PoolPoller:
    def __init__(
        self, key: PoolKey, autoscaler: Autoscaler, http: aiohttp.ClientSession, enqueue: Callable[[PoolKey], None]
    ) -> None:
        self.reports, self.links = RouterReports(), RouterStateConnections(key, http)
        self._key, self._autoscaler, self._http, self._enqueue = key, autoscaler, http, enqueue
        self._polled_at = self._state_changed_at = -math.inf
        self._state_version = 0
        self._failed_polls = self._complete_polls = 0  # each in a row
        self._task: asyncio.Task[None] | None = None

    def tick(self, pool: PollTarget, tasks: asyncio.TaskGroup) -> None:
        now = time.monotonic()
        self.links.set_routers(pool.routers.keys() - pool.outdated, pool.token, pool.store)
        if self._state_version != pool.state.version:
            self._state_version, self._state_changed_at = pool.state.version, now
            tasks.create_task(self.links.broadcast(pool.state))
        steady = pool.steady and now - self._state_changed_at >= _STEADY_POLL_SECONDS
        if (not steady or now - self._polled_at >= _STEADY_POLL_SECONDS) and (not self._task or self._task.done()):
            self._polled_at, self._task = now, tasks.create_task(self._poll(pool))

    async def _poll(self, pool: PollTarget) -> None:
        try:
            answers = await asyncio.gather(*(_fetch(self._http, url, pool.token) for url in pool.routers))
            if self._update(pool, dict(zip(pool.routers, answers, strict=True))):
                self._enqueue(self._key)
        except Exception as error:  # One pool's bad reports must not stop the others.
            log.warning("%s: its routers' reports are invalid: %r", self._key, error)

    def _update(self, pool: PollTarget, answers: dict[str, RouterReport | str]) -> bool:
        """Feed the autoscaler and update `reports`. Return whether a reconcile would change anything."""
        received = {url: each for url, each in answers.items() if isinstance(each, RouterReport)}
        current = [each for url, each in received.items() if url not in pool.outdated]
        missing = {url: each for url, each in answers.items() if isinstance(each, str) and pool.routers[url]}
        # Once the state is stored, nothing waits for an outdated router.
        errors = [error for url, error in missing.items() if url not in pool.outdated or not pool.state.version]
        self._failed_polls = self._failed_polls + 1 if errors else 0
        # A router's admin state shows only in a worker that has loaded. One such poll is not enough, since it may come
        # between the worker's loading and its receiving the state.
        loaded = [any(worker.status.fingerprint for worker in each.workers) for each in received.values()]
        self._complete_polls = self._complete_polls + 1 if loaded and all(loaded) and not missing else 0
        counts = {role: pool.status[role]["desired"] for role in ROLES}
        ranges = self._autoscaler.observe(pool.spec, counts, current, bool(current) and not errors, time.monotonic())
        before, published = self.reports, pool.status.get("transfer")
        after = self.reports = replace(
            RouterReports.of(current),
            replica_ranges=ranges,
            report_error=errors[0] if self._failed_polls >= _FAILURES_TO_REPORT else None,
            admin=admin_states(received.values()),
            has_all_states=not pool.state.version and self._complete_polls > 1,
            link_error=self.links.error,
        )
        return (
            any(ranges[role].clamp(count, pool.spec, role) != count for role, count in counts.items())
            or after.transfer_status(published) != published
            or after != replace(before, replica_ranges=ranges, transfer=after.transfer)
        )


async def _fetch(http: aiohttp.ClientSession, url: str, token: str) -> RouterReport | str:
    """Return a router's report, or the reason why there is none."""
    answer: RouterReport | str
    try:
        headers = {"Authorization": f"Bearer {token}"}
        async with http.get(url + REPORT_PATH, headers=headers, allow_redirects=False, auto_decompress=False) as reply:
            if reply.status != 200:
                answer = f"it answers {reply.status}"
            elif (reply.content_length or math.inf) > _MAX_REPORT_BYTES:
                answer = "its answer is too long"
            else:
                answer = msgspec.json.decode(await reply.read(), type=RouterReport)
    except (aiohttp.ClientError, OSError):
        answer = "it cannot be reached"
    except (ValueError, RecursionError, msgspec.DecodeError):
        answer = "the token or the answer is malformed"
    _REPORTS.labels("failed" if isinstance(answer, str) else "received").inc()
    return answer
