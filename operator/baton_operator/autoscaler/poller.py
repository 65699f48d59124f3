"""Keeps in touch with each pool's routers, and asks for a pass when their reports change what it should be or say."""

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
from baton_operator.autoscaler.router_reports import RouterReports, admin_states, shows_state
from baton_operator.controller.state_links import StateLinks, Store
from baton_operator.resources.objects import Object, PoolKey

log = logging.getLogger(__name__)

_REPORTS = Counter("baton_operator_router_reports", "Reports asked of routers", ["result"])
_CALM_SECONDS = 15  # between polls of a pool that is neither autoscaled nor changing
_TIMEOUT_SECONDS = 5
_MISSES_TO_MENTION = 5
_MAX_REPORT_BYTES = 8 << 20  # 4,000 workers take 3 MB


@dataclass(frozen=True)
class Subscription:
    """What the last pass over a pool saw."""

    uid: str
    spec: PoolSpec
    status: Object
    token: str = field(repr=False)
    routers: dict[str, bool]  # by URL: whether it is ready, and so must answer
    calm: bool
    state: PoolState
    store: Store
    outdated: frozenset[str]  # routers of another release. They get no link, and report only their admin states.


@dataclass
class _Followed:
    uid: str
    autoscaler: Autoscaler
    links: StateLinks
    findings: RouterReports = field(default_factory=RouterReports)
    polled: float = -math.inf
    state_version: int = 0
    eager_until: float = -math.inf  # the state has changed, and workers are about to
    misses: int = 0
    full_rounds: int = 0  # in a row, in which every router showed its admin state
    task: asyncio.Task[None] | None = None


class Poller:
    """Passes run in threads. They use only `subscriptions` and `findings`, whose values are never changed in place."""

    def __init__(self, patience: float) -> None:
        self.subscriptions: dict[PoolKey, Subscription] = {}
        self._patience = patience
        self._followed: dict[PoolKey, _Followed] = {}

    def findings(self, key: PoolKey, uid: str) -> RouterReports:
        followed = self._followed.get(key)
        return followed.findings if followed and followed.uid == uid else RouterReports()

    async def run(self, ask: Callable[[PoolKey], None]) -> None:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
        )
        async with session, asyncio.TaskGroup() as polls:
            while True:
                subscriptions, now = self.subscriptions.copy(), time.monotonic()
                before = self._followed
                self._followed = {key: self._follow(key, each.uid) for key, each in subscriptions.items()}
                for key, followed in before.items():
                    if self._followed.get(key) is not followed:
                        followed.links.close()
                for key, followed in self._followed.items():
                    pool = subscriptions[key]
                    followed.links.set_routers(session, pool.routers.keys() - pool.outdated, pool.token, pool.store)
                    if followed.state_version != pool.state.version:
                        followed.state_version, followed.eager_until = pool.state.version, now + _CALM_SECONDS
                        polls.create_task(followed.links.tell_all(pool.state))
                    due = not pool.calm or now < followed.eager_until or now - followed.polled >= _CALM_SECONDS
                    if due and (not followed.task or followed.task.done()):
                        followed.polled = now
                        followed.task = polls.create_task(_poll(session, key, pool, followed, ask))
                await asyncio.sleep(SAMPLE_SECONDS)

    def _follow(self, key: PoolKey, uid: str) -> _Followed:
        known = self._followed.get(key)
        if known and known.uid == uid:
            return known
        return _Followed(uid, Autoscaler(self._patience), StateLinks(f"Pool {key.name} in {key.namespace}"))


async def _poll(
    session: aiohttp.ClientSession,
    key: PoolKey,
    pool: Subscription,
    followed: _Followed,
    ask: Callable[[PoolKey], None],
) -> None:
    try:
        answers = await asyncio.gather(*(_fetch(session, url, pool.token) for url in pool.routers))
        if _take(answers, pool, followed):
            ask(key)
    except Exception as error:  # whatever one pool's routers say, it must not stop the others
        log.warning("Pool %s in %s: its routers' reports make no sense: %r", key.name, key.namespace, error)


def _take(answers: list[RouterReport | str], pool: Subscription, followed: _Followed) -> bool:
    """Return whether a pass would change anything."""
    given = dict(zip(pool.routers, answers, strict=True))
    every_report = [answer for answer in answers if isinstance(answer, RouterReport)]
    reports = [each for url, each in given.items() if isinstance(each, RouterReport) and url not in pool.outdated]
    missing = {url: each for url, each in given.items() if isinstance(each, str) and pool.routers[url]}
    # Once the state is stored, nothing waits for an outdated router.
    failures = [why for url, why in missing.items() if url not in pool.outdated or not pool.state.version]
    followed.misses = followed.misses + 1 if failures else 0
    # One round is not enough, as it may come between a worker's loading and its being given the state.
    full = every_report and not missing and all(map(shows_state, every_report))
    followed.full_rounds = followed.full_rounds + 1 if full else 0
    counts = {role: pool.status[role]["desired"] for role in ROLES}
    needs = followed.autoscaler.observe(pool.spec, counts, reports, bool(reports) and not failures, time.monotonic())
    before, published = followed.findings, pool.status.get("transfer")
    after = followed.findings = replace(
        RouterReports.of(reports, needs, failures[0] if followed.misses >= _MISSES_TO_MENTION else None),
        admin=admin_states(every_report),
        has_all_states=not pool.state.version and followed.full_rounds > 1,
        unlinked=followed.links.failure,
    )
    return (
        any(needs[role].applied_to(count, pool.spec, role) != count for role, count in counts.items())
        or after.transfer_status(published) != published
        or after != replace(before, needs=after.needs, transfer=after.transfer)
    )


async def _fetch(session: aiohttp.ClientSession, url: str, token: str) -> RouterReport | str:
    """The report, or why there is none."""
    answer: RouterReport | str
    try:
        headers = {"Authorization": f"Bearer {token}"}
        async with session.get(
            url + REPORT_PATH, headers=headers, allow_redirects=False, auto_decompress=False
        ) as reply:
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
