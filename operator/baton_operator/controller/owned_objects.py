"""One pass's view of the objects that a pool owns, and its writes to them."""

import logging
from datetime import datetime

from baton_operator.controller.drift import claim_edits, fingerprint
from baton_operator.controller.kube_client import KubeClient
from baton_operator.resources.objects import POOL_LABEL, ROLE_LABEL, Object, is_going, is_owned, title
from baton_operator.rollout.replica_counts import ReplicaCounts, is_living

log = logging.getLogger(__name__)

_REUSED_KINDS = ("Service", "PodDisruptionBudget", "NetworkPolicy")  # A stale copy of these steers no rollout.

Applied = dict[tuple[str, str], str]
"""By kind and name, the fingerprints of the objects that are as wanted."""


class OwnedObjects:
    def __init__(
        self, cluster: KubeClient, body: Object, applied_before: Applied, unchanged: list[Object], now: datetime
    ) -> None:
        """Losing `applied_before` costs one apply of each object, and losing `unchanged` one read of each."""
        self.applied: Applied = {}
        self._cluster = cluster
        self._body = body
        self._namespace = body["metadata"]["namespace"]
        self._applied_before = applied_before
        selector = f"{POOL_LABEL}={body['metadata']['name']}"
        # In this order, a pod that a Deployment counts as ready is either listed or really gone.
        deployments, self._all_pods = (cluster.find(kind, self._namespace, selector) for kind in ("Deployment", "Pod"))
        self._live: dict[tuple[str, str], Object | None] = {_key(each): each for each in (*unchanged, *deployments)}
        self.pods = [pod for pod in self._all_pods if is_living(pod, now)]

    @property
    def deployments(self) -> list[Object]:
        found = (live for (kind, _), live in self._live.items() if live and kind == "Deployment")
        return [live for live in found if is_owned(live, self._body) and not is_going(live)]

    @property
    def groups(self) -> list[ReplicaCounts]:
        return [ReplicaCounts.of(live, self.pods) for live in self.deployments]

    @property
    def routers(self) -> list[Object]:
        return [pod for pod in self.pods if pod["metadata"]["labels"].get(ROLE_LABEL) == "router"]

    def seen(self) -> list[Object]:
        return [*filter(None, self._live.values()), *self._all_pods]

    def reusable(self) -> list[Object]:
        """What the next pass need not read again, unless a watch reports a change."""
        found = (live for (kind, _), live in self._live.items() if live and kind in _REUSED_KINDS)
        return [
            live for live in found if is_owned(live, self._body) and POOL_LABEL in live["metadata"].get("labels", {})
        ]

    def applied_so_far(self) -> Applied:
        """For a pass that has failed: this pass's and earlier ones', less the Deployments that are gone."""
        known = self._applied_before | self.applied
        return {key: known[key] for key in known if key[0] != "Deployment" or self._live.get(key)}

    def get(self, kind: str, name: str) -> Object | None:
        if (kind, name) not in self._live:
            self._live[kind, name] = self._cluster.get(kind, self._namespace, name)
        return self._live[kind, name]

    def live(self, wanted: Object) -> Object | None:
        return self.get(*_key(wanted))

    def is_foreign(self, wanted: Object) -> bool:
        return (live := self.live(wanted)) is not None and not is_owned(live, self._body)

    def is_current(self, wanted: Object) -> bool:
        live = self.live(wanted)
        return live is not None and fingerprint(wanted, live) == self._applied_before.get(_key(wanted))

    def apply(self, wanted: Object) -> None:
        live = before = self.live(wanted)
        if not live or not self.is_current(wanted):
            if live and (managed_fields := claim_edits(live)):
                live = self._cluster.patch(live, {"metadata": {"managedFields": managed_fields}})
            live = self._keep(self._cluster.apply(wanted, live), before)
        self.applied[_key(wanted)] = fingerprint(wanted, live)

    def amend(self, live: Object, changes: Object) -> None:
        if not _includes(live, changes):
            self._keep(self._cluster.patch(live, changes), live)

    def delete(self, live: Object) -> None:
        self._cluster.delete(live)
        self._live[_key(live)] = None
        log.info("Deleted %s in %s", title(live), self._namespace)

    def _keep(self, result: Object, before: Object | None) -> Object:
        if not before or result["metadata"]["resourceVersion"] != before["metadata"]["resourceVersion"]:
            log.info("%s %s in %s", "Updated" if before else "Created", title(result), self._namespace)
        self._live[_key(result)] = result
        return result


def _key(found: Object) -> tuple[str, str]:
    return found["kind"], found["metadata"]["name"]


def _includes(live: object, changes: object) -> bool:
    if isinstance(live, dict) and isinstance(changes, dict):
        return all(_includes(live.get(key, {}), value) for key, value in changes.items())
    return live == changes
