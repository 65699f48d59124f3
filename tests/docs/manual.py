"""The manual, as a reader's browser parses it."""

import re
from functools import cache

from markdown_it import MarkdownIt

from tests.support.tools import ROOT

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    "CHANGELOG.md",
    *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md")),
]


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or []]


def blocks(page, *languages):
    """Each as (language, text)."""
    return [(token.info, token.content) for token in _tokens(page) if token.type == "fence" and token.info in languages]


def code(page):
    """What stands in backticks, and each command of the shell blocks."""
    spans = [token.content for token in _inline(page) if token.type == "code_inline"]
    return spans + [command for _, text in blocks(page, "sh") for command in commands(text)]


def commands(text):
    return [line for line in text.replace("\\\n", " ").splitlines() if line.strip() and not line.startswith("#")]


def links(page):
    return [target for token in _inline(page) if (target := token.attrs.get("href") or token.attrs.get("src"))]


def anchors(page):
    """As GitHub makes them of headings."""
    tokens = _tokens(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
