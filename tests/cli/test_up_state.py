"""What `baton up` serves after all its children have been killed."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.operator.harness import pool
from tests.pool.operations.test_admin import COUNT, PROMPT, update
from tests.support.calls import Call
from tests.support.checkpoints import reference_tokens
from tests.support.hub import MODEL
from tests.support.lora import Lora
from tests.support.pool import ADMIN_KEY
from tests.support.publishing import hub_variables, model_versions, push, running_hub
from tests.support.up import alive, baton_up
from tests.support.waiting import eventually


def kill_children(up):
    children = [each for each in psutil.Process(up.process.pid).children() if "baton_cli" in each.cmdline()]
    assert len(children) == 2
    for child in children:
        child.kill()
    eventually(lambda: not alive(children))


@pytest.mark.slow
def test_children_come_back_with_the_first_commits_and_with_updated_weights(tmp_path, tmp_path_factory):
    versions = model_versions(tmp_path_factory, 3)
    loras = [Lora(versions[0], tmp_path / f"lora-{seed}", seed) for seed in range(2)]
    model = {"source": MODEL, "name": "model", "adapters": [{"name": "sql", "source": MODEL, "revision": "sql"}]}
    spec = pool(model=model, prefill={"replicas": 0}, decode={"engine": {"kvCacheTokens": 2048}})
    (tmp_path / "pool.yaml").write_text(json.dumps(spec))
    with running_hub() as hub:
        variables = hub_variables(hub, tmp_path / "cache") | {"BATON_ADMIN_KEY": ADMIN_KEY}
        push(hub, versions[0]), push(hub, loras[0].folder, "sql")
        with baton_up(tmp_path, "-f", "pool.yaml", **variables) as up:
            up.wait_for("Serving model")
            push(hub, versions[1]), push(hub, loras[1].folder, "sql")
            # Another program fetches both, which moves the branches in the shared cache.
            fetch = (
                f"import baton.store.weights.source as s; s.fetch_model('{MODEL}'); s.fetch_adapter('{MODEL}', 'sql')"
            )
            subprocess.run([sys.executable, "-c", fetch], env=os.environ | variables, check=True)
            kill_children(up)
            assert Call(up, PROMPT, COUNT).tokens() == reference_tokens(versions[0], PROMPT, COUNT)
            assert Call(up, PROMPT, COUNT, model="sql").tokens() == loras[0].tokens(PROMPT, COUNT)

            update(up, versions[2])
            kill_children(up)
            assert Call(up, PROMPT, COUNT).tokens() == reference_tokens(versions[2], PROMPT, COUNT)
