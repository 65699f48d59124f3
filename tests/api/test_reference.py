"""The manual names every route, and every field."""

import re
from pathlib import Path

import pytest

from baton.api.admin.serving import admin_endpoints
from baton.api.anthropic.protocol import MessagesRequest
from baton.api.app import ENDPOINTS
from baton.api.openai.protocol import UNSUPPORTED, ChatRequest, CompletionRequest
from baton.api.pooling.embeddings import EmbeddingRequest
from baton.api.pooling.rerank import RerankRequest
from baton.api.responses.protocol import ResponseRequest
from baton.api.sglang.protocol import GenerateRequest
from baton.api.sglang.sampling_params import SGLangSamplingParams

DOCS = Path(__file__).parents[2] / "docs/reference/api"


def test_every_route_is_listed():
    text = "".join((DOCS / page).read_text() for page in ("openai.md", "agents.md", "sglang.md"))
    paths = [each.path.replace(":path}", "}") for each in ENDPOINTS]
    assert [path for path in paths if not re.search(f"[` ]{re.escape(path)}`", text)] == []


def test_every_field_is_listed():
    text = (DOCS / "openai.md").read_text() + (DOCS / "tools.md").read_text()
    names = {*ChatRequest.model_fields, *CompletionRequest.model_fields, *UNSUPPORTED}
    assert names - set(re.findall(r"`(\w+)[`.]", text)) == set()


@pytest.mark.parametrize(
    ("body", "page"),
    [
        (ResponseRequest, "agents.md"),
        (MessagesRequest, "agents.md"),
        (GenerateRequest, "sglang.md"),
        (SGLangSamplingParams, "sglang.md"),
    ],
)
def test_every_field_of_the_other_apis_is_listed(body, page):
    text = "".join((DOCS / each).read_text() for each in (page, "openai.md", "tools.md"))
    assert set(body.model_json_schema()["properties"]) - set(re.findall(r"`(\w+)[`.:]", text)) == set()


@pytest.mark.parametrize(
    ("body", "page"),
    [(EmbeddingRequest, "embeddings.md"), (RerankRequest, "embeddings.md")]
    + [(each.body, "admin.md") for each in admin_endpoints(None)],
)
def test_every_field_for_retrieval_and_training_is_listed(body, page):
    assert set(body.model_fields) - set(re.findall(r"`(\w+)`", (DOCS / page).read_text())) == set()
