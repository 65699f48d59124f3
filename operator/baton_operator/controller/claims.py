"""Which of several Helm releases serves a pool.

The first operator to see a pool writes its user name in `status.operator`. Another takes over only when that user may
no longer write the status, as after `helm uninstall`. So a claim needs no renewal, and outlasts a restart.
"""

import logging
from datetime import datetime
from functools import cached_property

from baton_operator.controller.kube_client import ApiError, KubeClient
from baton_operator.resources.objects import Object, PoolKey, is_going
from baton_operator.status.events import event_about

log = logging.getLogger(__name__)


class PoolClaims:
    def __init__(self, cluster: KubeClient) -> None:
        self._cluster = cluster
        self._reported: dict[
            PoolKey, tuple[str, str]
        ] = {}  # of each pool that another serves: its uid, and that operator

    @cached_property
    def _user(self) -> str:
        return self._cluster.user_name()

    def claim(self, key: PoolKey, body: Object | None, now: datetime) -> Object | None:
        """Return the pool if it exists and this operator serves it."""
        if body is None or is_going(body):
            self._reported.pop(key, None)
            return None
        holder = body.get("status", {}).get("operator")
        if holder == self._user:
            return body
        if holder and self._cluster.may_write_status(holder, key.namespace):
            self._report(key, body, holder, now)
            return None
        claimed = self._cluster.patch(body, {"status": {"operator": self._user}}, "/status")
        if claimed.get("status", {}).get("operator") != self._user:
            raise ApiError(422, "the CRD is of an earlier release. Upgrade the Helm release that has installCRD")
        if holder:
            log.info("Pool %s in %s: taking over from %s, which has lost its rights", key.name, key.namespace, holder)
        self._reported.pop(key, None)
        return claimed

    def _report(self, key: PoolKey, body: Object, holder: str, now: datetime) -> None:
        if self._reported.get(key) == (case := (body["metadata"]["uid"], holder)):
            return
        self._reported[key] = case
        message = f"{self._user} leaves this pool to {holder}, and takes over if that release is uninstalled"
        log.warning("Pool %s in %s: %s", key.name, key.namespace, message)
        stamp = now.strftime("%Y-%m-%dT%H:%M:%SZ")
        self._cluster.create(event_about(body, "Warning", "OtherOperator", message, stamp))
