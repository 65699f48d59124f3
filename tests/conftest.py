import functools
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from benchmarks.harness.redis_server import LocalRedis
from tests.api.scripted import ScriptedBackend, app_of, model_of, serving
from tests.support import SMOLLM
from tests.support.checkpoints import tiny_checkpoint
from tests.support.pool import with_numbered_tokens
from tests.support.tools import tool
from tests.support.vision import tiny_vision_checkpoint

os.environ["UCX_NET_DEVICES"] = "lo"
os.environ["LANGSMITH_TRACING_V2"] = "false"  # it overrules every other switch by which LangChain would upload its runs
# The references run beside real servers, and spinning threads would take the cores that those need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
settings.register_profile("baton", derandomize=True, deadline=None, database=None)
settings.load_profile("baton")


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Where servers keep the admin key that they mint."""
    os.environ["XDG_STATE_HOME"] = str(folder := tmp_path_factory.mktemp("state"))
    return folder


@pytest.fixture(scope="session")
def smollm():
    """The real model's folder. Treat it as read-only: it is the hub's cache."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "merges.txt"]
    return Path(snapshot_download(SMOLLM, allow_patterns=patterns, ignore_patterns=["*/*"]))


@pytest.fixture(scope="session")
def numbered_model(tmp_path_factory):
    """A tiny model whose text spells out its tokens, deep enough that a long prompt's transfer can be interrupted."""
    source = tiny_checkpoint(tmp_path_factory.mktemp("source"), num_hidden_layers=12)
    return with_numbered_tokens(source, tmp_path_factory.mktemp("numbered"))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the tiny checkpoint of a family."""
    return functools.cache(lambda family: tiny_vision_checkpoint(tmp_path_factory.mktemp("vision"), family))


@pytest.fixture
def start_redis(tmp_path_factory):
    with ExitStack() as servers:
        yield lambda **options: servers.enter_context(
            LocalRedis(tool("redis-server"), tmp_path_factory.mktemp("redis"), **options)
        )


@pytest.fixture
def redis(start_redis):
    return start_redis()


@pytest.fixture
def backend(smollm):
    return ScriptedBackend(model_of(smollm))


@pytest.fixture
async def url(backend):
    async with serving(app_of(backend)) as url:
        yield url


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, only tests that need special hardware may skip."""
    report = yield
    if report.skipped and os.environ.get("CI") and not any(map(item.get_closest_marker, ["gpu", "rdma"])):
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr[-1]}"
    return report
