"""Carries a YAML document's comments over to its edited form. PyYAML drops them, but says where its tokens were."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import yaml

_COMMENT = re.compile("#[^\r\n\x85\u2028\u2029]*")
_LINE = re.compile("[^\n\x85\u2028\u2029]*[\n\x85\u2028\u2029]")

_Path = tuple[str | int, ...]


class Comment(NamedTuple):
    text: str
    path: _Path | None  # of the entry that it is about. None is the document's end.
    trailing: bool  # it follows that entry on its line


def comments_in(text: str, document: yaml.Node) -> list[Comment]:
    """Those within `document`, which was composed from `text`. One on a line of its own is about the next entry."""
    entries, comments = sorted(_entries(document, (), set()), key=lambda entry: entry[1].index), []
    for match in _matches(text):
        if document.start_mark.index <= (index := match.start()) < document.end_mark.index:
            line_start = text.rfind("\n", 0, index) + 1
            on_line = [path for path, mark in entries if line_start <= mark.index < index]
            following = next((path for path, mark in entries if mark.index > index), None)
            comments.append(Comment(match[0].rstrip(), on_line[0] if on_line else following, bool(on_line)))
    return comments


def with_comments(text: str, comments: list[Comment]) -> str:
    """`text` is one document from `yaml.serialize`. A comment whose entry is gone moves to the entry's parent."""
    lines = _LINE.findall(text)
    (document,) = yaml.compose_all(text, yaml.SafeLoader)
    line_of = {path: mark.line for path, mark in _entries(document, (), set())}
    # A line that ends or begins inside a quoted or plain scalar can take no comment.
    scalars = [each for each in yaml.scan(text) if isinstance(each, yaml.ScalarToken) and each.style not in ("|", ">")]
    unfinished = {line for each in scalars for line in range(each.start_mark.line, each.end_mark.line)}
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
    for token in yaml.scan(text):
        yield from _COMMENT.finditer(text, position, token.start_mark.index)
        if isinstance(token, yaml.ScalarToken) and token.style in ("|", ">"):
            header = _LINE.match(text, token.start_mark.index)
            yield from _COMMENT.finditer(text, token.start_mark.index, header.end() if header else len(text))
        position = max(position, token.end_mark.index)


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
