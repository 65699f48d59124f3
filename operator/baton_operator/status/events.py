"""The Kubernetes events that a change of status is worth. Only the operator whose write made the change posts them."""

from collections.abc import Iterator

from baton.config.spec import API_VERSION, KIND, ROLES
from baton_operator.resources.objects import MANAGER, Object, condition
from baton_operator.resources.pods import ADMIN_KEY
from baton_operator.status.pool_status import MAX_MESSAGE, ObservedState

_MILESTONES = {"Serving", "Asleep", "Waking", "RollingOut", "Complete"}
_RECOGNISED_CHARACTERS = 200  # of a message, which a condition may have cut short


def events_of(sight: ObservedState, status: Object, now: str) -> list[Object]:
    return [event_about(sight.body, *each, now) for each in _news(sight, status)]


def event_about(body: Object, kind: str, reason: str, message: str, now: str) -> Object:
    metadata = body["metadata"]
    pool = {"apiVersion": API_VERSION, "kind": KIND} | {key: metadata[key] for key in ("name", "namespace", "uid")}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{metadata['name']}.", "namespace": metadata["namespace"]},
        "involvedObject": pool,
        "type": kind,
        "reason": reason,
        "message": message[:MAX_MESSAGE],
        "source": {"component": MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def _news(sight: ObservedState, status: Object) -> Iterator[tuple[str, str, str]]:
    before = sight.body.get("status", {})
    said = condition(sight.body, "Progressing").get("message", "")
    if (cause := sight.fault or sight.activity) and cause.message[:_RECOGNISED_CHARACTERS] not in said:
        yield "Warning" if sight.fault else "Normal", cause.detail or cause.word, cause.message
    for each in status["conditions"]:
        earlier = condition(sight.body, each["type"])
        if each["reason"] in _MILESTONES and each["reason"] != earlier.get("reason"):
            yield "Normal", each["reason"], each["message"]
        elif each["type"] == "Ready" and (earlier.get("status"), each["status"]) == ("True", "False"):
            yield "Warning", "NotReady", each["message"]
    if (secret := status.get("adminKeySecretName")) != before.get("adminKeySecretName"):
        yield "Normal", "AdminKey", f"The key for /admin/ is {ADMIN_KEY} in the Secret {secret}"
    if (model := status.get("model")) and model != before.get("model"):
        commit = f" at commit {model['commit']}" if model.get("commit") else ""
        yield (
            "Normal",
            "ModelChanged",
            f"Serving {model['source']}{commit}, with fingerprint {model['fingerprint'][:16]}",
        )
    for role in ROLES:
        if role in before and before[role].get("desired") != status[role]["desired"]:
            yield "Normal", "Scaled", f"{role} goes from {before[role].get('desired')} to {status[role]['desired']}"
    if (transfer := status.get("transfer")) and transfer["path"] != before.get("transfer", {}).get("path"):
        fell_back = transfer["path"] == "tcp" and sight.spec and sight.spec.transfer.transport == "rdma"
        message = f"KV crosses by {transfer['path']}, at {transfer['megabytesPerSecond']:,} MB/s"
        yield "Warning" if fell_back else "Normal", "TransferPath", message
