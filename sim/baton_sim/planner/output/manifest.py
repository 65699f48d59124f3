"""Writes a layout into the user's manifest. Values keep their spelling, and comments stay with their fields."""

import re
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from typing import Any, NamedTuple, cast

import yaml

from baton.config.spec import API_VERSION, KIND, ROLES, PoolSpec
from baton_sim.planner.replay import PoolLayout

Changes = dict[str, Any]  # nested like the spec. None removes a field.
_Path = tuple[str | int, ...]
_COMMENT = re.compile("#[^\r\n\x85\u2028\u2029]*")
_LINE = re.compile("[^\n\x85\u2028\u2029]*[\n\x85\u2028\u2029]")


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
    """Return the manifest with the changes applied. `text` must hold one valid pool."""
    for document in yaml.compose_all(text, yaml.SafeLoader):
        comments = _comments_in(text, document)
        if edited := _with_pool(document, changes):
            above, below = text[: document.start_mark.index], text[document.end_mark.index :]
            # A document may begin on the line of its marker, or be indented.
            above = above.rstrip(" ") + "\n" * bool(above.rpartition("\n")[2].strip())
            content = _with_comments(yaml.serialize(edited, allow_unicode=True, width=120), comments)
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
    """Return a changed copy, since a YAML alias may share the node with the other role."""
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


class _Comment(NamedTuple):
    text: str
    path: _Path | None  # of the entry that it is about. None is the document's end.
    trailing: bool  # it follows that entry on its line


def _comments_in(text: str, document: yaml.Node) -> list[_Comment]:
    """Find the comments of `document` in `text`, since PyYAML drops them. One on its own line is the next entry's."""
    entries, comments = sorted(_entries(document, (), set()), key=lambda entry: entry[1].index), []
    for match in _matches(text):
        if document.start_mark.index <= (index := match.start()) < document.end_mark.index:
            line_start = text.rfind("\n", 0, index) + 1
            on_line = [path for path, mark in entries if line_start <= mark.index < index]
            following = next((path for path, mark in entries if mark.index > index), None)
            comments.append(_Comment(match[0].rstrip(), on_line[0] if on_line else following, bool(on_line)))
    return comments


def _with_comments(text: str, comments: list[_Comment]) -> str:
    """`text` is one document from `yaml.serialize`. A comment whose entry is gone moves to the entry's parent."""
    lines = _LINE.findall(text)
    (document,) = yaml.compose_all(text, yaml.SafeLoader)
    line_of = {path: mark.line for path, mark in _entries(document, (), set())}
    # A line that ends or begins inside a quoted or plain scalar can take no comment.
    unfinished = {
        line
        for token, start, end in _tokens(text)
        if isinstance(token, yaml.ScalarToken) and token.style not in ("|", ">")
        for line in range(start.line, end.line)
    }
    above, beside = defaultdict[int, list[str]](list), dict[int, str]()
    for comment in comments:
        path = comment.path
        while path and path not in line_of:
            path = path[:-1]
        line = len(lines) if path is None else line_of.get(path, 0)
        if comment.trailing and path == comment.path and line not in beside and line not in unfinished:
            beside[line] = comment.text
        else:
            while line - 1 in unfinished:
                line -= 1
            above[line].append(comment.text)
    merged = []
    for number, content in enumerate([*lines, ""]):
        indent = " " * (len(content) - len(content.lstrip(" ")))
        merged += [f"{indent}{each}\n" for each in above[number]]
        merged.append(f"{content[:-1]}  {beside[number]}\n" if number in beside else content)
    return "".join(merged)


def _matches(text: str) -> Iterator[re.Match[str]]:
    """Comments lie between tokens, or after the indicator that begins a block scalar."""
    position = 0
    for token, start, end in _tokens(text):
        yield from _COMMENT.finditer(text, position, start.index)
        if isinstance(token, yaml.ScalarToken) and token.style in ("|", ">"):
            header = _LINE.match(text, start.index)
            yield from _COMMENT.finditer(text, start.index, header.end() if header else len(text))
        position = max(position, end.index)


def _tokens(text: str) -> Iterator[tuple[yaml.Token, yaml.Mark, yaml.Mark]]:
    """Each token with its start and end. The scanner sets both, though PyYAML's type stubs make them optional."""
    for token in yaml.scan(text, yaml.SafeLoader):
        yield token, cast(yaml.Mark, token.start_mark), cast(yaml.Mark, token.end_mark)


def _entries(node: yaml.Node, path: _Path, seen: set[int]) -> Iterator[tuple[_Path, yaml.Mark]]:
    """Where each field and item begins. What an alias repeats is found only at its anchor."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield (own := (*path, str(key.value))), key.start_mark
            yield from _entries(value, own, seen)
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            if id(item) not in seen:
                yield (*path, index), item.start_mark
                yield from _entries(item, (*path, index), seen)
