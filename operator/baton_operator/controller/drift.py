"""Detects drift of an owned object from its desired state, and makes server-side apply revert all of it."""

from baton_operator.resources.objects import MANAGER, TEMPLATE_ANNOTATION, Object, digest, merge
from baton_operator.resources.pods import main_container


def fingerprint(wanted: Object, live: Object) -> str:
    """A digest of both objects. While it is the same as after the last apply, another apply would change nothing."""
    metadata = {name: live["metadata"].get(name) for name in ("uid", "labels", "ownerReferences")}
    return digest([wanted, metadata, live.get("spec"), live.get("data")])


def has_older_template(wanted: Object, live: Object) -> bool:
    """Whether another release rendered the Deployment's pods differently, and nobody has edited them since.

    Such a Deployment is only scaled, or every upgrade of the operator would restart every pool.
    """
    made_with, would_be = (each["metadata"].get("annotations", {}).get(TEMPLATE_ANNOTATION) for each in (live, wanted))
    theirs = (entry for entry in live["metadata"].get("managedFields", []) if entry["manager"] != MANAGER)
    edited = any("f:spec" in entry.get("fieldsV1", {}).get("f:spec", {}).get("f:template", {}) for entry in theirs)
    # The chart sets the pull policy and no revision covers it, so a change to it must be applied.
    policy, live_policy = (main_container(each["spec"]["template"]).get("imagePullPolicy") for each in (wanted, live))
    return bool(made_with != would_be) and not edited and policy in (None, live_policy)


def claim_edits(live: Object) -> list[Object] | None:
    """Return `managedFields` in which whatever others wrote in the spec is ours, or None if they wrote nothing.

    An apply resets the fields that we set, but keeps what another manager added, such as a variable from
    `kubectl set env`. Once such a field counts as ours, the next apply removes it. Pod annotations are left to
    others, because `kubectl rollout restart` works through one.
    """
    entries: list[Object] = live["metadata"].get("managedFields", [])
    claimed: Object = {}
    kept = []
    ours = {"manager": MANAGER, "operation": "Apply", "apiVersion": live["apiVersion"], "fieldsType": "FieldsV1"}
    owned: Object = {}
    for entry in entries:
        fields = entry.get("fieldsV1", {})
        if (entry["manager"], entry["operation"]) == (MANAGER, "Apply"):
            owned = fields
            continue
        edits, annotations = _split(fields.get("f:spec", {}), ["f:template", "f:metadata", "f:annotations"])
        claimed = merge(claimed, edits)
        others = {name: value for name, value in (fields | {"f:spec": annotations}).items() if value}
        kept.append(entry | {"fieldsV1": others})
    return [ours | {"fieldsV1": merge(owned, {"f:spec": claimed})}, *kept] if claimed else None


def _split(fields: Object, path: list[str]) -> tuple[Object, Object]:
    """Return the fields that lie outside the path, and those under it."""
    if not path:
        return {}, fields
    if path[0] not in fields:
        return fields, {}
    outside, under = _split(fields[path[0]], path[1:])
    return merge(fields, {path[0]: None}) | ({path[0]: outside} if outside else {}), {path[0]: under} if under else {}
