"""Steps that are launched before the last one's tokens are known, and graphs under layer hooks."""

from functools import partial
from unittest import mock

import pytest
import torch

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import CallQueue, Engine
from baton.engine.plan import LayerHooks, StepPlan
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.kernels.cpu.backend import NativeKernels
from baton.kernels.cuda.flashinfer_backend import FlashInferKernels
from baton.kernels.torch_backend import TorchKernels
from baton.layers.parallel import TensorParallelGroup
from baton.models.decoder import DecoderModel
from baton.protocol.job import Admitted, Failed, Job, Media, PlaceholderRange
from baton.utils import slow_paths
from baton_sim.workers.grammar import GRAMMAR, SimulatedGrammars
from tests.support.checkpoints import tiny_checkpoint
from tests.support.flashinfer import Library
from tests.support.overlap import assert_overlap_changes_nothing
from tests.support.recurrent import RECURRENT_MODELS
from tests.support.steps import CONTEXT_TOKENS, MODELS, make_runner, whole_segment
from tests.support.structured_output import gathered

CPU = torch.device("cpu")
stand_ins = partial(FlashInferKernels, CPU)


def plain(dtype, shape):
    return TorchKernels(CPU, dtype)


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    """One layer has full attention, and the other a window."""
    options = MODELS["group of 7, two windows"] | {"num_attention_heads": 2, "num_hidden_layers": 2}
    return tiny_checkpoint(tmp_path_factory.mktemp("windows"), **options)


@pytest.mark.parametrize("make_kernels", [plain, lambda dtype, _: NativeKernels(dtype)], ids=["torch", "native"])
def test_positions_that_the_host_corrects(windows, make_kernels):
    assert_overlap_changes_nothing(make_runner(windows, make_kernels), windows, 1e-4, max_tokens=40)


@pytest.mark.slow
def test_a_recurrent_state_survives_a_late_mask(tmp_path):
    folder = tiny_checkpoint(tmp_path, **RECURRENT_MODELS["nemotron 3"])
    assert_overlap_changes_nothing(make_runner(folder, plain), folder, 1e-4, max_tokens=40)


@pytest.mark.slow
def test_positions_that_the_device_corrects(windows, monkeypatch):
    library, reference = Library(monkeypatch), make_runner(windows, plain)
    runner = make_runner(windows, stand_ins, "float16")
    with mock.patch.object(runner._batch, "corrected", side_effect=AssertionError("the host read the counts back")):
        assert_overlap_changes_nothing(runner, windows, 0.03, max_tokens=20, reference=reference)
    assert library.calls["replay"]


class Overlapped(Engine):
    """Its runner can read no image."""

    def __init__(self, folder, batch_tokens, drafts=0):
        runner, inbox, self.events = make_runner(folder, plain), CallQueue(), []
        pool = PagePool(runner.pages, True, None, runner.kv_spec.window_pages, -(-batch_tokens // 4))
        grammars = SimulatedGrammars(inbox.call_soon, runner.model.vocab_size)
        limits = SchedulerConfig(4, CONTEXT_TOKENS, batch_tokens, 4, drafts)
        scheduler = Scheduler(pool, limits, b"", structured_output=grammars)
        super().__init__(scheduler, runner, lambda new, _: self.events.extend(new), True, inbox)

    def add(self, name, length, image_at=None, **fields):
        media = [] if image_at is None else [Media(content=b"x", digest=b"d", views=[PlaceholderRange(1, image_at)])]
        self.scheduler.add(Job(id=name, fingerprint="", prompt=[9] * length, max_tokens=10, media=media, **fields))

    def finish(self, name):
        while self.step():
            pass
        return [event for job, event in self.events if job == name]


def test_an_unreadable_image_in_a_step_whose_masks_are_late_fails_only_its_job(windows):
    engine = Overlapped(windows, 64)
    engine.add("guided", 3, grammar=GRAMMAR)
    engine.step()
    engine.add("image", 8, image_at=4)
    with mock.patch("baton_sim.workers.grammar._LATE_EVERY", 1):
        engine.step()
    assert [each.discarded for each in engine._in_flight[0].segments] == [True, True]
    assert isinstance(engine.finish("image")[-1], Failed) and len(gathered(engine.finish("guided"))) == 10


@pytest.mark.parametrize(
    ("length", "image_at", "cached"), [(24, 4, 0), (7, 4, 0), (12, 11, 8)], ids=["a chunk", "a token", "behind drafts"]
)
def test_no_step_behind_an_unreadable_image_caches_its_kv(windows, length, image_at, cached):
    engine = Overlapped(windows, 11, drafts=3)
    for name, tokens in ("first", length), ("again", 24):
        engine.add(name, tokens, image_at)
        admitted, failed = engine.finish(name)
        assert isinstance(failed, Failed)
    assert admitted == Admitted(cached) and not engine.scheduler.load().pages.in_use


@pytest.mark.slow
def test_no_rank_captures_graphs_if_another_cannot(windows, monkeypatch):
    Library(monkeypatch)
    monkeypatch.setattr(slow_paths, "_first_details", {})
    monkeypatch.setattr(TensorParallelGroup, "min", lambda *_: 0)
    assert make_runner(windows, stand_ins, "float16")._graphs is None and "graphs" in slow_paths.slow_paths()


@pytest.mark.slow
@pytest.mark.parametrize("awaits_kv", [False, True])
def test_hooks_surround_a_cuda_graph_unless_the_step_awaits_kv(windows, monkeypatch, awaits_kv):
    library, calls, hooks = Library(monkeypatch), [], LayerHooks()
    runner = make_runner(windows, stand_ins, "float16")
    hooks.before_layer = lambda layer: calls.append(("before", layer, library.calls["replay"]))
    hooks.after_layer = lambda layer, _: calls.append(("after", layer, library.calls["replay"]))
    segment = whole_segment(0, 0, [5, 6], [0])
    segment.pages = [[0], [1]]
    runner.launch(StepPlan([segment], awaits_kv=awaits_kv), hooks)()
    in_turn = [("before", 0, 0), ("after", 0, 0), ("before", 1, 0), ("after", 1, 0)]
    assert calls == (in_turn if awaits_kv else [("before", 0, 0), ("before", 1, 0), ("after", 0, 1), ("after", 1, 1)])


@pytest.mark.slow
def test_only_a_gpu_back_end_reports_a_model_that_has_no_graphs(windows, monkeypatch):
    Library(monkeypatch)
    monkeypatch.setattr(slow_paths, "_first_details", {})
    monkeypatch.setattr(DecoderModel, "supports_graphs", False)
    make_runner(windows, plain)
    assert not slow_paths.slow_paths()
    make_runner(windows, stand_ins, "float16")
    assert "cannot be captured" in slow_paths.slow_paths()["graphs"]
