from functools import partial

import pytest

from tests.support import processors
from tests.support.checkpoints import tiny_checkpoint
from tests.support.pool import Server


@pytest.fixture(scope="package")
def settings(tmp_path_factory):
    """Settings for workers on a tiny model whose tokens are bytes, with the tests' logit processors installed."""
    return {
        "model": tiny_checkpoint(tmp_path_factory.mktemp("model")),
        "prepare": partial(processors.activate, processors.install(tmp_path_factory.mktemp("packages"))),
        "kv_cache_tokens": 32768,
    }


@pytest.fixture(scope="package")
def alone(settings, tmp_path_factory):
    """A single `baton serve` server, which the pool must agree with."""
    with Server("serve", tmp_path_factory.mktemp("logs"), **settings) as server:
        yield server
