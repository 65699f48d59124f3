import os
from contextlib import ExitStack

import pytest

from tests.support.calls import Reference, in_thread
from tests.support.checkpoints import tiny_checkpoint
from tests.support.lab import Lab
from tests.support.pool import TRANSPORTS, Server, with_numbered_tokens


@pytest.fixture(params=TRANSPORTS)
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


def _scenario(item):
    return getattr(getattr(item, "function", None), "scenario", None)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: bool(_scenario(item)))


@pytest.fixture(scope="session")
def background(request, lab_model, reference, tmp_path_factory):
    """Starts every selected test that is `in_background`."""
    with ExitStack() as labs:
        started = {}
        for item in filter(_scenario, request.session.items):
            lab = labs.enter_context(Lab(lab_model, reference, tmp_path_factory.mktemp("background")))
            started[item] = lab, in_thread(_scenario(item), lab, item.callspec.params["transport"])
        yield started


@pytest.fixture(scope="session", autouse=True)
def _head_start(request):
    # Of several processes, none knows yet which will read the results.
    if "PYTEST_XDIST_WORKER" not in os.environ and any(map(_scenario, request.session.items)):
        request.getfixturevalue("background")
