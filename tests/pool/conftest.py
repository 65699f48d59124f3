import os
import time
from contextlib import ExitStack

import pytest

from tests.support.calls import Reference, in_thread
from tests.support.checkpoints import tiny_checkpoint
from tests.support.lab import Lab
from tests.support.pool import EACH_TRANSPORT, Server, running_pool, with_numbered_tokens
from tests.support.tap import Tap
from tests.support.templates import HERMES


@pytest.fixture(params=EACH_TRANSPORT)
def transport(request):
    return request.param


@pytest.fixture(scope="session")
def lab_model(tmp_path_factory):
    """Its text spells out its tokens, but for two bytes from which a character of four can be made."""
    source = tiny_checkpoint(tmp_path_factory.mktemp("source"), max_position_embeddings=8192)
    return with_numbered_tokens(source, tmp_path_factory.mktemp("model"), as_bytes=[0xF0, 0x9F])


@pytest.fixture(scope="session")
def reference(lab_model, tmp_path_factory):
    settings = {"model": lab_model, "dtype": "float32", "prefix_cache": False, "kv_cache_tokens": 65536}
    with Server("serve", tmp_path_factory.mktemp("logs"), forked=True, **settings) as server:
        yield Reference(server.wait_until_ready())


@pytest.fixture
def lab(lab_model, reference, tmp_path):
    with Lab(lab_model, reference, tmp_path) as lab:
        yield lab


@pytest.fixture(scope="session")
def tool_tap():
    with Tap() as tap:
        yield tap


@pytest.fixture(scope="session")
def tool_pool(smollm, tool_tap, tmp_path_factory):
    """The real model, under a template that has a place for tools. A test that kills a worker starts it again."""
    settings = {"dtype": "float32", "kv_cache_tokens": 4096, "chat_template": HERMES, "parser": "hermes"}
    logs = tmp_path_factory.mktemp("logs")
    with running_pool(smollm, logs, transport="tcp", detour=tool_tap.detour, forked=True, **settings) as pool:
        yield pool


def _scenario(item):
    return getattr(getattr(item, "function", None), "scenario", None)


def _in_turn(turn, scenario, *arguments):
    time.sleep(5 * turn)  # Each is busy only at its start. All at once, they would starve the tests in the foreground.
    scenario(*arguments)


def pytest_collection_modifyitems(items):
    """One process reads the background's results last. Of several, one is given those tests first, and waits."""
    items.sort(key=lambda item: bool(_scenario(item)), reverse="PYTEST_XDIST_WORKER" in os.environ)


@pytest.fixture(scope="session")
def background(request, lab_model, reference, tmp_path_factory):
    """Starts every selected test that is `in_background`."""
    with ExitStack() as labs:
        started = {}
        for turn, item in enumerate(filter(_scenario, request.session.items)):
            lab = labs.enter_context(Lab(lab_model, reference, tmp_path_factory.mktemp("background")))
            started[item] = lab, in_thread(_in_turn, turn, _scenario(item), lab, item.callspec.params["transport"])
        yield started


@pytest.fixture(scope="session", autouse=True)
def _head_start(request):
    # Of several processes, none knows yet which will read the results.
    if "PYTEST_XDIST_WORKER" not in os.environ and any(map(_scenario, request.session.items)):
        request.getfixturevalue("background")
