"""Versions of one model, and of an adapter, on a stand-in hub on loopback."""

import importlib
import os
import threading
from contextlib import contextmanager

from huggingface_hub import constants

from tests.support.checkpoints import tiny_checkpoint
from tests.support.hub import Hub
from tests.support.pool import with_numbered_tokens


def model_versions(tmp_path_factory, count):
    made = tmp_path_factory.mktemp
    return [with_numbered_tokens(tiny_checkpoint(made("source"), seed=seed), made("version")) for seed in range(count)]


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def push(hub, folder, branch="main"):
    """Return the commit."""
    return hub.publish({path.name: path.read_bytes() for path in sorted(folder.iterdir())}, branch)


def hub_variables(hub, cache):
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    folders = {"HF_HOME": str(cache), "HF_HUB_CACHE": str(cache / "hub")}
    return folders | {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}


def use_hub(variables):
    """A forked Server's `prepare`. The hub's client has read its variables already."""
    os.environ.update(variables)
    importlib.reload(constants)
