"""Telling whether an object has drifted, and making an apply undo all of it."""

from baton_operator.resources.objects import MANAGER, TEMPLATE_ANNOTATION, Object, digest, merge


def fingerprint(wanted: Object, live: Object) -> str:
    """While this stays what it was after an apply, another apply would change nothing."""
    metadata = {name: live["metadata"].get(name) for name in ("uid", "labels", "ownerReferences")}
    return digest([wanted, metadata, live.get("spec"), live.get("data")])


def is_of_another_release(wanted: Object, live: Object) -> bool:
    """Then its pods stay as they are, or every upgrade would restart every pool. An edit to them has done so anyway."""
    made_with, would_be = (each["metadata"].get("annotations", {}).get(TEMPLATE_ANNOTATION) for each in (live, wanted))
    theirs = (entry for entry in live["metadata"].get("managedFields", []) if entry["manager"] != MANAGER)
    edited = any("f:spec" in entry.get("fieldsV1", {}).get("f:spec", {}).get("f:template", {}) for entry in theirs)
    repulled = _pull_policy(wanted) not in (None, _pull_policy(live))  # the chart sets it, and it is in no revision
    return bool(made_with != would_be) and not edited and not repulled


def _pull_policy(deployment: Object) -> object:
    containers = deployment["spec"]["template"]["spec"]["containers"]
    return next((each.get("imagePullPolicy") for each in containers if each["name"] == "main"), None)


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
