"""The Kubernetes events for a change of status. Only the operator whose write made the change posts them."""

from collections.abc import Iterator

from baton.config.spec import ROLES
from baton_operator.resources.objects import MANAGER, Object, PoolRef, condition
from baton_operator.resources.pods import ADMIN_KEY
from baton_operator.status.pool_status import MAX_MESSAGE, ObservedState

_MILESTONES = {"Serving", "Asleep", "Waking", "RollingOut", "Complete"}
_COMPARED_CHARACTERS = 200  # Only a message's start is compared, since a condition may truncate it.


def events_of(observed: ObservedState, status: Object, now: str) -> list[Object]:
    return [event_about(observed.body, *each, now) for each in _changes(observed, status)]


def event_about(body: Object, kind: str, reason: str, message: str, now: str) -> Object:
    pool = PoolRef.of(body)
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{pool.name}.", "namespace": pool.namespace},
        "involvedObject": pool.reference() | {"namespace": pool.namespace},
        "type": kind,
        "reason": reason,
        "message": message[:MAX_MESSAGE],
        "source": {"component": MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def _changes(observed: ObservedState, status: Object) -> Iterator[tuple[str, str, str]]:
    before = observed.body.get("status", {})
    last_message = condition(observed.body, "Progressing").get("message", "")
    if (cause := observed.fault or observed.activity) and cause.message[:_COMPARED_CHARACTERS] not in last_message:
        yield "Warning" if observed.fault else "Normal", cause.event_reason or cause.name, cause.message
    for each in status["conditions"]:
        earlier = condition(observed.body, each["type"])
        if each["reason"] in _MILESTONES and each["reason"] != earlier.get("reason"):
            yield "Normal", each["reason"], each["message"]
        elif each["type"] == "Ready" and (earlier.get("status"), each["status"]) == ("True", "False"):
            yield "Warning", "NotReady", each["message"]
        elif each["reason"] == "SlowPath" and each["message"] != earlier.get("message"):
            yield "Warning", "SlowPath", each["message"]
    if (secret := status.get("adminKeySecretName")) != before.get("adminKeySecretName"):
        yield "Normal", "AdminKey", f"The key for /admin/ is {ADMIN_KEY} in the Secret {secret}"
    if (model := status.get("model")) and model != before.get("model"):
        commit = f" at commit {model['commit']}" if model.get("commit") else ""
        message = f"Serving {model['source']}{commit}, with fingerprint {model['fingerprint'][:16]}"
        yield "Normal", "ModelChanged", message
    for role in ROLES:
        if role in before and before[role].get("desired") != status[role]["desired"]:
            yield "Normal", "Scaled", f"{role} goes from {before[role].get('desired')} to {status[role]['desired']}"
    if (transfer := status.get("transfer")) and transfer["path"] != before.get("transfer", {}).get("path"):
        fell_back = transfer["path"] == "tcp" and observed.spec and observed.spec.transfer.transport == "rdma"
        message = f"KV is transferred by {transfer['path']}, at {transfer['megabytesPerSecond']:,} MB/s"
        yield "Warning" if fell_back else "Normal", "TransferPath", message
