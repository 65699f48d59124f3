"""The manual names every route, and every field of OpenAI's."""

import re
from pathlib import Path

from baton.api.app import ENDPOINTS
from baton.api.openai.requests import UNSUPPORTED, ChatRequest, CompletionRequest

DOCS = Path(__file__).parents[2] / "docs"


def test_every_route_is_listed():
    text = "".join((DOCS / page).read_text() for page in ("api.md", "agents.md", "sglang.md"))
    assert [each.path for each in ENDPOINTS if not re.search(f"[` ]{each.path}`", text)] == []


def test_every_field_is_listed():
    text = (DOCS / "api.md").read_text() + (DOCS / "tools.md").read_text()
    names = {*ChatRequest.model_fields, *CompletionRequest.model_fields, *UNSUPPORTED}
    assert names - set(re.findall(r"`(\w+)[`.]", text)) == set()
