"""Host syncs and launches in a decode step of the GPU back end, counted without a card."""

from unittest import mock

import pytest
import torch

pytest.importorskip("flashinfer", reason="pip install --no-deps flashinfer-python==0.6.18.post1")
pytest.importorskip("triton", reason="pip install --no-deps triton")

from baton.config.hf_config import language_config
from baton.kernels import device
from baton.layers.embedding import ParallelLMHead
from baton.layers.linear import GatedMLP
from baton.models.registry import ARCHITECTURES
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.slow_paths import slow_paths
from benchmarks.harness.steady_steps import PENALISED, Workload
from benchmarks.harness.step_counts import count_step
from benchmarks.suites import host
from tests.support.checkpoints import tiny_checkpoint
from tests.support.step_cases import ARCHITECTURE_CASES, FORMAT_CASES, TRANSFORMERS_CASES

pytestmark = pytest.mark.slow

CASES = ARCHITECTURE_CASES | {f"format {name}": make for name, make in FORMAT_CASES.items()}


@pytest.fixture(autouse=True)
def own_slow_paths():
    """The record is one for the whole process."""
    with mock.patch.dict("baton.utils.slow_paths._first_details", clear=True):
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), num_hidden_layers=2)


@pytest.mark.parametrize("name", CASES)
def test_a_decode_step_is_one_graph_and_has_no_host_sync(tmp_path, name):
    folder, settings = CASES[name](tmp_path)
    counts = count_step(folder, **settings)
    assert (counts.syncs, counts.launches["graph"], slow_paths()) == ({}, 1, {})


def test_the_cases_cover_every_architecture(tmp_path):
    folders = [make(tmp_path / str(number))[0] for number, make in enumerate(ARCHITECTURE_CASES.values())]
    covered = {ARCHITECTURES[language_config(read_checkpoint(each).config)["model_type"]] for each in folders}
    assert covered == set(ARCHITECTURES.values())


@pytest.mark.parametrize("name", TRANSFORMERS_CASES)
def test_the_transformers_implementation_has_no_graph_and_syncs_only_for_experts(tmp_path, name):
    folder, settings = TRANSFORMERS_CASES[name](tmp_path)
    counts = count_step(folder, **settings)
    assert not counts.launches["graph"] and bool(counts.syncs) == (name == "mixtral")


def plant(monkeypatch, layer, sync):
    real = layer.__call__
    monkeypatch.setattr(layer, "__call__", lambda self, x: (sync(x), real(self, x))[1])


SYNCS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "upload": lambda x: torch.ones(2).to(x.device),
    "list": lambda x: torch.tensor([1], device=x.device),
    "list index": lambda x: x[[0]],
    "host index": lambda x: x[torch.zeros(1, dtype=torch.int64)],
    "event": lambda x: device.download(x)(),
}


@pytest.mark.parametrize("name", SYNCS)
def test_a_planted_sync_is_counted(llama, monkeypatch, name):
    plant(monkeypatch, ParallelLMHead, SYNCS[name])
    assert count_step(llama).syncs.total() == 1


def test_a_sync_inside_the_model_costs_the_graph_and_is_counted_in_each_layer(llama, monkeypatch):
    plant(monkeypatch, GatedMLP, SYNCS["item"])
    counts = count_step(llama)
    assert (counts.syncs.total(), counts.launches["graph"]) == (2, 0)


def test_launches_do_not_depend_on_the_number_of_experts(tmp_path):
    few, many = (host.count_with_experts(tmp_path / str(each), each) for each in host.EXPERTS)
    assert few == many and few.launches["graph"] == 1


def test_launches_do_not_depend_on_the_number_of_adapters(tmp_path, llama):
    few, many = (host.count_with_adapters(tmp_path / str(each), each) for each in host.ADAPTERS)
    assert few == many and few.launches["graph"] == 1 and not few.syncs
    assert few.kernels.total() > count_step(llama).kernels.total()


def test_the_kernels_inside_a_graph_are_counted(llama, monkeypatch):
    before = count_step(llama)
    plant(monkeypatch, GatedMLP, torch.cos)
    after = count_step(llama)
    assert (after.kernels - before.kernels, after.launches) == ({"cos": 2}, before.launches)


def test_the_timed_steps_run(tmp_path):
    times = list(host.host_milliseconds(tmp_path, Workload(4, 40, sampling=PENALISED), repeats=2))
    assert len(times) == 2 and all(0 < runner < step for step, runner in times)
