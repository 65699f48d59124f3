"""Two ranks whose steps overlap as on GPUs, so that the follower depends on the leader for tokens and positions."""

from functools import partial

import pytest

from tests.support.calls import Call, Reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.lab import Lab
from tests.support.pool import prompt


@pytest.fixture
def lab(tmp_path_factory):
    """Each token of its model is one byte, so that a grammar can spell with them."""
    with Lab(tiny_checkpoint(tmp_path_factory.mktemp("model")), None, tmp_path_factory.mktemp("logs")) as lab:
        lab.reference = Reference(lab.server("serve"))
        yield lab


def overlap_and_note(path):
    """Each step that follows drafts, or is launched before its masks, adds a line to the file."""
    from baton.engine.executor.model_runner import ModelRunner
    from baton.engine.loop import Engine

    create, launch = Engine.__init__, ModelRunner.launch

    def noting(runner, plan, hooks=None):
        with path.open("a") as notes:
            notes.write("drafts\n" * any(each.unverified for each in plan.segments) + "masks\n" * plan.masks_pending)
        return launch(runner, plan, hooks)

    Engine.__init__ = lambda self, scheduler, runner, publish, _, *rest: create(
        self, scheduler, runner, publish, True, *rest
    )
    ModelRunner.launch = noting


@pytest.mark.slow
def test_drafts_and_grammars_equal_the_reference(lab, tmp_path):
    prepare = partial(overlap_and_note, notes := tmp_path / "notes")
    server = lab.server("serve", tensor_parallel=2, max_batch_tokens=64, speculative_tokens=3, prepare=prepare)
    narrow = {"logit_bias": dict.fromkeys(["70", "71"], 100), "temperature": 1, "seed": 1}
    kinds = [
        narrow,
        narrow | {"n": 2, "frequency_penalty": 0.2},
        {"structured_outputs": {"regex": "([0-9]{2} and ){9}"}},
    ]
    lab.reference.assert_same(
        *(Call(server, prompt(30, seed), 60, stream=False, **each) for seed, each in enumerate(kinds))
    )
    assert server.metric("baton_jumped_tokens_total")
    assert 0 < server.metric("baton_speculated_tokens_accepted_total") < server.metric("baton_speculated_tokens_total")
    assert set(notes.read_text().split()) == {"drafts", "masks"}
