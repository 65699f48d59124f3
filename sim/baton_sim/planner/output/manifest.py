"""The user's manifest with a layout in it. Values keep their spelling, and comments stay with their fields."""

from copy import copy
from typing import Any

import yaml

from baton.config.spec import API_VERSION, KIND, ROLES, PoolSpec
from baton_sim.planner.output.yaml_comments import comments_in, with_comments
from baton_sim.planner.replay import PoolLayout

Changes = dict[str, Any]  # nested like the spec. None removes a field.


def changes_for(layout: PoolLayout, spec: PoolSpec) -> Changes:
    changes: Changes = {"targets": spec.targets.model_dump(by_alias=True)}
    for role, count in zip(ROLES, layout[:2], strict=True):
        changes[role] = {"replicas": count}
        if most := spec.workers(role).max_replicas:
            changes[role]["maxReplicas"] = max(most, count) if count else None
    if layout.prefill:
        changes["routing"] = {"disaggregate": layout.disaggregate}
    if layout.chunk:
        changes["decode"]["engine"] = {"maxBatchTokens": layout.chunk}
    return changes


def rewritten(text: str, changes: Changes) -> str:
    """`text` must hold one valid pool."""
    for document in yaml.compose_all(text, yaml.SafeLoader):
        comments = comments_in(text, document)
        if edited := _with_pool(document, changes):
            above, below = text[: document.start_mark.index], text[document.end_mark.index :]
            # A document may begin on the line of its marker, or be indented.
            above = above.rstrip(" ") + "\n" * bool(above.rpartition("\n")[2].strip())
            content = with_comments(yaml.serialize(edited, allow_unicode=True, width=120), comments)
            return above + content + below.lstrip(" \n")
    raise AssertionError("The manifest holds no pool")


def _with_pool(node: yaml.Node, changes: Changes) -> yaml.Node | None:
    fields = _fields(node)
    if isinstance(items := fields.get("items"), yaml.SequenceNode):  # what `kubectl get` prints
        for index, item in enumerate(items.value):
            if edited := _with_pool(item, changes):
                items.value[index] = edited
                return node
    elif [fields[name].value for name in ("apiVersion", "kind") if name in fields] == [API_VERSION, KIND]:
        return _changed(node, {"spec": changes})
    return None


def _changed(node: yaml.Node | None, changes: Changes) -> yaml.Node:
    """A copy, since an alias may share the node with the other role."""
    fields = _fields(node)
    for name, value in changes.items():
        if value is None:
            fields.pop(name, None)
        else:
            fields[name] = _changed(fields.get(name), value) if isinstance(value, dict) else _scalar(value)
    pairs = [(_scalar(name), value) for name, value in fields.items()]
    return yaml.MappingNode("tag:yaml.org,2002:map", pairs, flow_style=bool(getattr(node, "flow_style", False)))


def _fields(node: yaml.Node | None) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        return {}
    merged = copy(node)
    merged.value = list(node.value)
    yaml.constructor.SafeConstructor().flatten_mapping(merged)
    return {key.value: value for key, value in merged.value}


def _scalar(value: str | int) -> yaml.Node:
    return yaml.representer.SafeRepresenter().represent_data(value)
