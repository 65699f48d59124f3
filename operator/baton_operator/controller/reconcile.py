"""Reconciles one pool: reads it and its owned objects, writes what differs from the spec, and updates its status."""

import base64
import logging
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from pydantic import ValidationError

from baton.config.spec import KIND, ROLES, PoolSpec
from baton.protocol.pool_state import pinned_adapters
from baton.utils.parsing import explain
from baton_operator.autoscaler.poller import PollTarget, RouterPoller
from baton_operator.controller.helm_ownership import HelmOwnership
from baton_operator.controller.kube_client import ApiError, KubeClient
from baton_operator.controller.owned_objects import Applied, OwnedObjects
from baton_operator.controller.state_store import StoredState, store_proposal
from baton_operator.controller.sync import PoolSync
from baton_operator.resources import objects
from baton_operator.resources.objects import Changed, Object, ObjectVersion, PoolKey, PoolRef, condition, timestamp
from baton_operator.resources.pods import router_urls
from baton_operator.resources.render import revision_of
from baton_operator.rollout.desired_state import desired_counts, model_without_prefill
from baton_operator.settings import OperatorSettings
from baton_operator.status.diagnosis import ConditionReason, diagnose, downloading, slow_path
from baton_operator.status.events import events_of
from baton_operator.status.pool_status import ObservedState, pool_status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReconcileCache:
    """What the last reconcile of a pool learned. Losing it costs only repeated work."""

    applied: Applied = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)  # by uid
    reusable: list[Object] = field(default_factory=list)  # kept only while the pool is still progressing
    ready: bool = False
    complete: bool = False


class Reconciler:
    def __init__(self, kube: KubeClient, settings: OperatorSettings, poller: RouterPoller) -> None:
        self.caches: dict[PoolKey, ReconcileCache] = {}
        self._kube, self._settings, self._poller, self._claims = kube, settings, poller, HelmOwnership(kube)

    def has_seen(self, key: PoolKey, version: ObjectVersion) -> bool:
        return key in self.caches and version.number <= self.caches[key].versions.get(version.uid, 0)

    def reconcile(self, key: PoolKey, changed: Changed) -> None:
        """Two reconciles of one pool must not overlap."""
        body, now = self._kube.get(KIND, *key), datetime.now(UTC)
        if not (body := self._claims.claim(key, body, now)):
            self.caches.pop(key, None)
            self._poller.subscriptions.pop(key, None)
            return
        cache = self.caches.get(key, ReconcileCache())
        unchanged = [each for each in cache.reusable if changed and each["metadata"]["uid"] not in changed]
        owned = OwnedObjects(self._kube, PoolRef.of(body), cache.applied, unchanged, now)
        try:
            spec = PoolSpec.model_validate(body.get("spec"))
        except ValidationError as error:  # the CRD is of another release than this operator
            self._poller.subscriptions.pop(key, None)
            body = self._update_status(key, _invalid_spec(body, owned, error), now)
        else:
            try:
                body = self._sync(key, body, spec, owned, now)
            except ApiError:  # A retry that repeated every write would be slow, and likely to meet another conflict.
                self.caches[key] = replace(cache, applied=owned.applied_so_far(), reusable=[])
                raise
        self.caches[key] = ReconcileCache(
            applied=owned.applied,
            versions=dict(map(ObjectVersion.of, [body, *owned.seen()])),
            reusable=[] if _is_complete(body) else owned.reusable(),
            ready=condition(body, "Ready")["status"] == "True",
            complete=_is_complete(body),
        )

    def _sync(self, key: PoolKey, body: Object, spec: PoolSpec, owned: OwnedObjects, now: datetime) -> Object:
        pool = owned.pool
        reports = self._poller.reports(key, pool.uid)
        if without_prefill := model_without_prefill(body, spec, revision_of(spec, self._settings), reports):
            spec = spec.without_prefill()
        desired = desired_counts(body, spec, owned.groups, reports)
        stored = StoredState(owned)
        pinned = spec.with_model(adapters=pinned_adapters(spec.model.adapters, stored.state.commits))
        sync = PoolSync(owned, pinned, self._settings)
        revision, autoscaled = sync.revision, any(spec.workers(role).max_replicas for role in ROLES)
        fault = sync.run(desired) or diagnose(owned.deployments, owned.pods, revision, reports)
        if not fault or fault.name != "Conflict":
            restore_fault = stored.update(spec, reports)
            fault = fault or restore_fault
        if not fault and autoscaled and reports.report_error:
            message = f"Autoscaling needs every router's report, and one is missing: {reports.report_error}"
            fault = ConditionReason("NoReports", message)
        counts = {"prefill": desired["prefill"], "decode": desired["decode"], "router": spec.router.replicas}
        activity, slow = downloading(owned.pods, revision, reports), slow_path(owned.pods, reports)
        observed = ObservedState(
            body, spec, revision, owned.groups, counts, fault, activity, reports, without_prefill, slow
        )
        body = self._update_status(key, observed, now)

        # In a conflict the token may come from a Secret that the pool does not own, so it is sent to no router.
        routers = {} if fault and fault.name == "Conflict" else router_urls(owned.routers)
        token = base64.b64decode(sync.token).decode("latin-1").strip()
        steady = _is_complete(body) and not autoscaled and not reports.applying_state and bool(stored.state.version)
        outdated = frozenset(router_urls([*filter(objects.is_outdated, owned.routers)]))
        store, status = partial(store_proposal, self._kube, pool, spec), body["status"]
        subscription = PollTarget(pool.uid, spec, status, token, routers, steady, stored.state, store, outdated)
        self._poller.subscriptions[key] = subscription
        return body

    def _update_status(self, key: PoolKey, observed: ObservedState, now: datetime) -> Object:
        """Write the status and post its events, if it has changed. Return the updated pool."""
        body, stamp = observed.body, timestamp(now)
        status = pool_status(observed, stamp)
        if status == body.get("status"):
            return body
        # A merge patch removes only what it sets to null.
        model = {"model": {"commit": None} | status["model"]} if "model" in status else {}
        changes = {"transfer": None, "withoutPrefill": None} | status | model
        updated = self._kube.patch(body, {"status": changes}, "/status")
        ready, progressing, _ = status["conditions"]
        log.info("%s: %s; %s", key, ready["reason"], progressing["message"])
        for event in events_of(observed, status, stamp):
            try:
                self._kube.create(event)
            except ApiError as error:  # The status already says the same.
                log.warning("%s: an event was refused: %s", key, error)
        return updated


def _invalid_spec(body: Object, owned: OwnedObjects, error: ValidationError) -> ObservedState:
    before = body.get("status", {})
    desired = {part: before.get(part, {}).get("desired", 0) for part in objects.COMPONENTS}
    fault = ConditionReason("InvalidSpec", explain(error, lambda path: f"spec.{path}"))
    return ObservedState(body, None, before.get("revision", ""), owned.groups, desired, fault)


def _is_complete(body: Object) -> bool:
    return bool(condition(body, "Progressing")["reason"] == "Complete")
