"""One pass over one pool: look, put right what differs, report."""

import base64
import logging
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from pydantic import ValidationError

from baton.config.spec import KIND, ROLES, PoolSpec
from baton.protocol.pool_state import pinned_adapters
from baton.utils.parsing import explain
from baton_operator.autoscaler.poller import Poller, Subscription
from baton_operator.controller.claims import PoolClaims
from baton_operator.controller.kube_client import ApiError, KubeClient
from baton_operator.controller.owned_objects import Applied, OwnedObjects
from baton_operator.controller.state_store import StoredState, store
from baton_operator.controller.sync import PoolSync
from baton_operator.resources.objects import COMPONENTS, Changed, Object, ObjectVersion, PoolKey, condition, is_outdated
from baton_operator.resources.pods import router_urls
from baton_operator.resources.render import Pool, revision_of
from baton_operator.rollout.desired_state import desired_counts, model_without_prefill
from baton_operator.settings import OperatorSettings
from baton_operator.status.diagnosis import Reason, diagnose, downloading
from baton_operator.status.events import events_of
from baton_operator.status.pool_status import ObservedState, pool_status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReconcileCache:
    """Of the last pass over a pool. It only saves work."""

    applied: Applied = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)  # by uid
    reusable: list[Object] = field(default_factory=list)  # kept only while more passes are about to follow
    ready: bool = False
    complete: bool = False


class Reconciler:
    def __init__(self, cluster: KubeClient, settings: OperatorSettings, poller: Poller) -> None:
        self.memories: dict[PoolKey, ReconcileCache] = {}
        self._cluster = cluster
        self._settings = settings
        self._poller = poller
        self._claims = PoolClaims(cluster)

    def has_seen(self, key: PoolKey, version: ObjectVersion) -> bool:
        return key in self.memories and version.number <= self.memories[key].versions.get(version.uid, 0)

    def reconcile(self, key: PoolKey, changed: Changed) -> None:
        """Two passes over one pool must not overlap."""
        body, now = self._cluster.get(KIND, *key), datetime.now(UTC)
        if not (body := self._claims.claim(key, body, now)):
            self.memories.pop(key, None)
            self._poller.subscriptions.pop(key, None)
            return
        memory = self.memories.get(key, ReconcileCache())
        unchanged = [each for each in memory.reusable if changed and each["metadata"]["uid"] not in changed]
        holdings = OwnedObjects(self._cluster, body, memory.applied, unchanged, now)
        try:
            spec = PoolSpec.model_validate(body.get("spec"))
        except ValidationError as error:  # the CRD is of another release than this operator
            self._poller.subscriptions.pop(key, None)
            body = self._publish(_unreadable(body, holdings, error), now)
        else:
            try:
                body = self._tend(key, body, spec, holdings, now)
            except ApiError:  # A retry that repeated every write would be slow, and likely to meet another conflict.
                self.memories[key] = replace(memory, applied=holdings.applied_so_far(), reusable=[])
                raise
        self.memories[key] = ReconcileCache(
            applied=holdings.applied,
            versions=dict(map(ObjectVersion.of, [body, *holdings.seen()])),
            reusable=[] if _is_complete(body) else holdings.reusable(),
            ready=condition(body, "Ready")["status"] == "True",
            complete=_is_complete(body),
        )

    def _tend(self, key: PoolKey, body: Object, spec: PoolSpec, holdings: OwnedObjects, now: datetime) -> Object:
        pool = Pool.of(body)
        findings = self._poller.findings(key, pool.uid)
        if without_prefill := model_without_prefill(body, spec, revision_of(spec, self._settings), findings):
            spec = spec.without_prefill()
        desired = desired_counts(body, spec, holdings.groups, findings)
        stored = StoredState(self._cluster, holdings, pool)
        convergence = PoolSync(self._cluster, holdings, pool, _with_commits(spec, stored), self._settings)
        revision, autoscaled = convergence.revision, any(spec.workers(role).max_replicas for role in ROLES)
        fault = convergence.run(desired) or diagnose(holdings.deployments, holdings.pods, revision, findings)
        if not fault or fault.word != "Conflict":
            unrestored = stored.update(spec, findings)
            fault = fault or unrestored
        if not fault and autoscaled and findings.unreachable:
            fault = Reason("NoReports", f"Autoscaling needs each router's report, but of one, {findings.unreachable}")
        counts = {"prefill": desired["prefill"], "decode": desired["decode"], "router": spec.router.replicas}
        activity = downloading(holdings.pods, revision, findings)
        sight = ObservedState(body, spec, revision, holdings.groups, counts, fault, activity, findings, without_prefill)
        body = self._publish(sight, now)

        # A foreign Secret's content goes nowhere.
        routers = {} if fault and fault.word == "Conflict" else router_urls(holdings.routers)
        token = base64.b64decode(convergence.token).decode("latin-1").strip()
        calm = _is_complete(body) and not autoscaled and not findings.changing and bool(stored.state.version)
        outdated = frozenset(router_urls([*filter(is_outdated, holdings.routers)]))
        merge = partial(store, self._cluster, pool, spec)
        self._poller.subscriptions[key] = Subscription(
            pool.uid, spec, body["status"], token, routers, calm, stored.state, merge, outdated
        )
        return body

    def _publish(self, sight: ObservedState, now: datetime) -> Object:
        """Return the pool as it then is."""
        body, stamp = sight.body, now.strftime("%Y-%m-%dT%H:%M:%SZ")
        status = pool_status(sight, stamp)
        if status == body.get("status"):
            return body
        # A merge patch removes only what it sets to null.
        model = {"model": {"commit": None} | status["model"]} if "model" in status else {}
        changes = {"transfer": None, "withoutPrefill": None} | status | model
        updated = self._cluster.patch(body, {"status": changes}, "/status")
        pool, (ready, progressing) = Pool.of(body), status["conditions"]
        log.info("Pool %s in %s: %s; %s", pool.name, pool.namespace, ready["reason"], progressing["message"])
        for event in events_of(sight, status, stamp):
            try:
                self._cluster.create(event)
            except ApiError as error:  # the status has said it already
                log.warning("Pool %s in %s: an event was refused: %s", pool.name, pool.namespace, error)
        return updated


def _with_commits(spec: PoolSpec, stored: StoredState) -> PoolSpec:
    adapters = pinned_adapters(spec.model.adapters, stored.state.commits)
    return spec.model_copy(update={"model": spec.model.model_copy(update={"adapters": adapters})})


def _unreadable(body: Object, holdings: OwnedObjects, error: ValidationError) -> ObservedState:
    before = body.get("status", {})
    desired = {part: before.get(part, {}).get("desired", 0) for part in COMPONENTS}
    fault = Reason("InvalidSpec", explain(error, lambda path: f"spec.{path}"))
    return ObservedState(body, None, before.get("revision", ""), holdings.groups, desired, fault)


def _is_complete(body: Object) -> bool:
    return bool(condition(body, "Progressing")["reason"] == "Complete")
