"""An adapter comes and goes on real pods, and none restarts."""

import os

import pytest

from tests.e2e.pool import Pool
from tests.support import SMOLLM
from tests.support.waiting import eventually

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(1200)]

_MAKE = """
from pathlib import Path

import torch
from safetensors.torch import save_file

(folder := Path("/tmp/adapter")).mkdir()
name = "base_model.model.model.layers.0.self_attn.o_proj.lora_"
tensors = {name + "A.weight": torch.ones(8, 576), name + "B.weight": torch.ones(576, 8)}
save_file(tensors, folder / "adapter_model.safetensors")
(folder / "adapter_config.json").write_text("{}")
"""


def test_an_edit_loads_and_unloads_an_adapter_and_a_bad_one_shows_in_the_status(tools, namespace, tmp_path):
    pool, engine = Pool(tools, namespace, tmp_path), {"engine": {"kvCacheTokens": 2048}}
    pool.apply(model={"source": os.environ.get("E2E_MODEL", SMOLLM)}, prefill={"replicas": 0}, decode=engine)
    pool.expect("Ready", "Serving")
    (pod,) = pool.pods("decode")

    def edit(*names):
        pool.edit(model={"adapters": [{"name": name, "source": "/tmp/adapter"} for name in names]})

    with pool.client() as client:

        def answers():
            names = [each.id for each in client.models.list()]
            return [
                client.completions.create(model=each, prompt="The sky is", max_tokens=4, temperature=0).choices[0].text
                for each in names
            ]

        (plain,) = answers()
        edit("loud")
        pool.expect("Progressing", "AdapterRefused", "adapter_config.json")
        pool.kubectl("exec", pod, "--", "python", "-c", _MAKE)
        pool.expect("Progressing", "Complete")
        base, adapted = answers()
        assert base == plain != adapted
        edit()
        eventually(lambda: len(client.models.list().data) == 1, 180, 2)
    assert pool.get(f"pod/{pod}")["status"]["containerStatuses"][0]["restartCount"] == 0
