"""A draft model on real workers."""

import json
from functools import partial

import pytest

from tests.pool.models.test_images import ONE, assert_equal, chat
from tests.pool.operations.test_admin import admin, update
from tests.support.calls import Call
from tests.support.checkpoints import reference_tokens
from tests.support.drafts import blurred
from tests.support.hub import MODEL
from tests.support.lora import Lora, write_list
from tests.support.pool import eventually, prompt
from tests.support.publishing import hub_variables, model_versions, push, running_hub, use_hub
from tests.support.vision import FAMILIES, reference_inputs

pytestmark = pytest.mark.slow

KINDS = [{}, {"n": 2, "temperature": 0.7, "seed": 1}, {"frequency_penalty": 1}]


def always_draft(overlap=False):
    """A tiny draft model costs as much as its target, so the controller is off. So is prompt lookup."""
    from baton.engine.loop import Engine
    from baton.engine.spec_decode import loader
    from baton.engine.spec_decode.draft_scheduler import DraftScheduler
    from baton.engine.spec_decode.prompt_lookup import PromptLookup

    create_drafts, create_engine = DraftScheduler.__init__, Engine.__init__
    DraftScheduler.__init__ = lambda self, proposer, _: create_drafts(self, proposer)
    PromptLookup.propose = lambda *_: []
    if overlap:
        loader.samples_on_host = lambda _: False
        Engine.__init__ = lambda self, *given: create_engine(self, *given[:3], True, *given[4:])


def counts(worker):
    return [worker.metric(f"baton_speculated_tokens{each}_total") for each in ("_accepted", "")]


def accepted_share(worker, ask):
    before = counts(worker)
    ask()
    accepted, drafted = (now - then for now, then in zip(counts(worker), before, strict=True))
    return accepted / drafted


@pytest.fixture(scope="module")
def draft(lab_model, tmp_path_factory):
    return blurred(lab_model, tmp_path_factory.mktemp("draft"))


def assert_answers_equal_the_reference(lab, server):
    calls = [Call(server, prompt(150, seed), 40, stream=False, **each) for seed, each in enumerate(KINDS)]
    lab.reference.assert_same(*calls)


def test_decode_drafts_for_a_prompt_whose_kv_came_from_prefill_or_a_tier(lab):
    pool = lab.pool(decode={"draft_model": lab.model, "prepare": always_draft, "kv_host_size": "16Mi"})
    expected = lab.reference.answer(prompt(150, 0), 40).tokens()

    def ask():
        assert Call(pool.router, prompt(150, 0), 40).tokens() == expected

    assert accepted_share(pool.decode, ask) > 0.95 and pool.moved_bytes()
    eventually(lambda: pool.decode.metric("baton_tier_bytes", tier="host"))
    admin(pool.router, "release_memory")
    admin(pool.router, "resume_memory")
    assert accepted_share(pool.decode, ask) > 0.95 and eventually(lambda: pool.decode.hits("host"))


@pytest.mark.parametrize("prepare", [None, partial(always_draft, True)], ids=["adaptive", "overlapped"])
def test_the_first_rank_drafts_for_both(lab, draft, prepare):
    server = lab.server("serve", tensor_parallel=2, draft_model=draft, speculative_tokens=3, prepare=prepare)
    for seed in range(3):
        lab.reference.assert_same(Call(server, prompt(9, seed), 30, stream=False))
    assert_answers_equal_the_reference(lab, server)
    accepted, drafted = counts(server)
    assert 0 < accepted < drafted


def test_adapters_and_new_weights_keep_the_draft_model(lab, tmp_path, tmp_path_factory):
    first, second = model_versions(tmp_path_factory, 2)
    lora = Lora(first, tmp_path / "lora", 0)
    listing = write_list(tmp_path / "adapters.json", tuned=lora.folder)
    server = lab.server("serve", model=first, draft_model=second, adapters_file=listing, prepare=always_draft)

    def ask(expected, **fields):
        assert Call(server, prompt(20, 0), 24, **fields).tokens() == expected

    assert accepted_share(server, partial(ask, lora.tokens(prompt(20, 0), 24), model="tuned")) < 0.5
    update(server, second)
    assert accepted_share(server, partial(ask, reference_tokens(second, prompt(20, 0), 24))) == 1


def test_a_draft_model_reads_the_text_after_an_image(lab, vision_model):
    folder, parts = vision_model(FAMILIES[0]), (ONE, "What?")
    server = lab.server("serve", model=folder, draft_model=folder, prepare=always_draft)
    assert_equal(chat(server, *parts, count=24), folder, reference_inputs(folder, *parts))
    assert counts(server)[1]


def test_a_restarted_worker_loads_the_pinned_commit_of_the_draft_model(lab, draft, tmp_path):
    state, cache = tmp_path / "state.json", tmp_path / "cache"
    with running_hub() as hub:
        first = push(hub, lab.model)
        decode = {"draft_model": MODEL, "prepare": partial(use_hub, hub_variables(hub, cache))}
        pool = lab.pool(decode=decode, state_file=state, router={"state_file": state})
        assert list(json.loads(state.read_text())["commits"].values()) == [first]
        push(hub, draft)
        pool.decode.stop()
        pool.decode.start()
        pool.decode.wait_until_ready()
    assert [each.name for each in cache.glob("hub/*/snapshots/*")] == [first]
