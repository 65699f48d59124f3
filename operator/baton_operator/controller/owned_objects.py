"""One reconcile's cache of the objects that a pool owns, and its writes to them."""

import logging
from datetime import datetime

from baton_operator.controller.drift import claim_edits, fingerprint
from baton_operator.controller.kube_client import KubeClient
from baton_operator.resources import objects
from baton_operator.resources.objects import POOL_LABEL, Object, PoolRef, display_name, is_owned, is_terminating
from baton_operator.rollout.replica_counts import ReplicaCounts, is_active

log = logging.getLogger(__name__)

_REUSED_KINDS = ("Service", "PodDisruptionBudget", "NetworkPolicy")  # A stale copy of these affects no rollout.

Applied = dict[tuple[str, str], str]
"""By kind and name, the fingerprints of the objects that are in their desired state."""


class OwnedObjects:
    def __init__(
        self, kube: KubeClient, pool: PoolRef, applied_before: Applied, unchanged: list[Object], now: datetime
    ):
        """`applied_before` and `unchanged` come from the last reconcile, and only save applies and reads."""
        self.applied: Applied = {}
        self.kube, self.pool, self._applied_before = kube, pool, applied_before
        selector = f"{POOL_LABEL}={pool.name}"
        # In this order, a pod that a Deployment counts as ready is either listed or really gone.
        deployments = kube.find("Deployment", pool.namespace, selector)
        self._all_pods = kube.find("Pod", pool.namespace, selector)
        self._live: dict[tuple[str, str], Object | None] = {_key(each): each for each in (*unchanged, *deployments)}
        self.pods = [pod for pod in self._all_pods if is_active(pod, now)]

    @property
    def deployments(self) -> list[Object]:
        found = (live for (kind, _), live in self._live.items() if live and kind == "Deployment")
        return [live for live in found if is_owned(live, self.pool) and not is_terminating(live)]

    @property
    def groups(self) -> list[ReplicaCounts]:
        return [ReplicaCounts.of(live, self.pods) for live in self.deployments]

    @property
    def routers(self) -> list[Object]:
        return [pod for pod in self.pods if objects.role_of(pod) == "router"]

    def seen(self) -> list[Object]:
        return [*filter(None, self._live.values()), *self._all_pods]

    def reusable(self) -> list[Object]:
        """The objects that the next reconcile need not read again, unless a watch reports a change."""
        found = (live for (kind, _), live in self._live.items() if live and kind in _REUSED_KINDS)
        return [it for it in found if is_owned(it, self.pool) and POOL_LABEL in it["metadata"].get("labels", {})]

    def applied_so_far(self) -> Applied:
        """For a failed reconcile: what it and earlier ones have applied, without the Deployments that are gone."""
        known = self._applied_before | self.applied
        return {key: known[key] for key in known if key[0] != "Deployment" or self._live.get(key)}

    def get(self, kind: str, name: str) -> Object | None:
        if (kind, name) not in self._live:
            self._live[kind, name] = self.kube.get(kind, self.pool.namespace, name)
        return self._live[kind, name]

    def live(self, wanted: Object) -> Object | None:
        return self.get(*_key(wanted))

    def is_foreign(self, wanted: Object) -> bool:
        return (live := self.live(wanted)) is not None and not is_owned(live, self.pool)

    def apply(self, wanted: Object) -> None:
        live = before = self.live(wanted)
        if not live or fingerprint(wanted, live) != self._applied_before.get(_key(wanted)):
            if live and (managed_fields := claim_edits(live)):
                live = self.kube.patch(live, {"metadata": {"managedFields": managed_fields}})
            live = self._record(self.kube.apply(wanted, live), before)
        self.applied[_key(wanted)] = fingerprint(wanted, live)

    def patch(self, live: Object, changes: Object) -> None:
        if not _includes(live, changes):
            self._record(self.kube.patch(live, changes), live)

    def delete(self, live: Object) -> None:
        self.kube.delete(live)
        self._live[_key(live)] = None
        log.info("Deleted %s in %s", display_name(live), self.pool.namespace)

    def _record(self, result: Object, before: Object | None) -> Object:
        if not before or result["metadata"]["resourceVersion"] != before["metadata"]["resourceVersion"]:
            log.info("%s %s in %s", "Updated" if before else "Created", display_name(result), self.pool.namespace)
        self._live[_key(result)] = result
        return result


def _key(found: Object) -> tuple[str, str]:
    return found["kind"], found["metadata"]["name"]


def _includes(live: object, changes: object) -> bool:
    if isinstance(live, dict) and isinstance(changes, dict):
        return all(_includes(live.get(key, {}), value) for key, value in changes.items())
    return live == changes
