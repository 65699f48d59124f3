"""Decides which of several installed operators manages a pool.

The first operator to see a pool writes its user name in `status.operator`. Another takes over only when that user may
no longer write the status, as after `helm uninstall`. So a claim needs no renewal, and survives a restart.
"""

import logging
from datetime import datetime
from functools import cached_property

from baton_operator.controller.kube_client import ApiError, KubeClient
from baton_operator.resources.objects import Object, PoolKey, is_terminating, timestamp
from baton_operator.status.events import event_about

log = logging.getLogger(__name__)


class HelmOwnership:
    def __init__(self, kube: KubeClient) -> None:
        self._kube = kube
        self._reported: dict[PoolKey, tuple[str, str]] = {}  # for pools that another operator manages: (uid, operator)

    @cached_property
    def _user(self) -> str:
        return self._kube.user_name()

    def claim(self, key: PoolKey, body: Object | None, now: datetime) -> Object | None:
        """Return the pool if it exists and this operator manages it."""
        if body is None or is_terminating(body):
            self._reported.pop(key, None)
            return None
        holder = body.get("status", {}).get("operator")
        if holder == self._user:
            return body
        if holder and self._kube.may_write_status(holder, key.namespace):
            if self._reported.get(key) != (case := (body["metadata"]["uid"], holder)):
                self._reported[key] = case
                message = f"{self._user} leaves this pool to {holder}, and takes over if that release is uninstalled"
                log.warning("%s: %s", key, message)
                self._kube.create(event_about(body, "Warning", "OtherOperator", message, timestamp(now)))
            return None
        claimed = self._kube.patch(body, {"status": {"operator": self._user}}, "/status")
        if claimed.get("status", {}).get("operator") != self._user:
            raise ApiError(422, "the CRD is of an earlier release. Upgrade the Helm release that has installCRD")
        if holder:
            log.info("%s: taking over from %s, which has lost its rights", key, holder)
        self._reported.pop(key, None)
        return claimed
