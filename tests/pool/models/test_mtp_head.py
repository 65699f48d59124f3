"""A checkpoint's MTP head in real servers. The model counts, which prompt lookup cannot draft, so the head did."""

import pytest

from tests.pool.models.test_ranks import numbered
from tests.pool.operations.test_admin import admin
from tests.support.calls import Call
from tests.support.checkpoints import reference_tokens
from tests.support.engine_faults import never_prefill_locally
from tests.support.mtp import MTP_MODELS, counting_checkpoint, without_head
from tests.support.pool import eventually, prompt

pytestmark = pytest.mark.slow

PROMPT = [*prompt(69, 0), 10]
SEEDED = {"temperature": 1.2, "seed": 5}


def counting(folder, name, **options):
    """The checkpoint that transformers reads, and its copy whose text spells out its tokens."""
    source = counting_checkpoint(folder, **MTP_MODELS[name], **options)
    return source, numbered(source)


def drafts(worker):
    """How many were accepted, and how many proposed."""
    return tuple(worker.metric(f"baton_speculated_tokens{kind}_total") for kind in ("_accepted", ""))


def assert_every_draft_is_accepted(server, worker, source):
    """Drafts may not pay on so small a model, but a new worker always tries them."""
    assert server.complete(PROMPT, 100) == reference_tokens(source, PROMPT, 100)
    accepted, drafted = drafts(worker)
    assert accepted == drafted > 0


@pytest.mark.parametrize(("name", "ranks"), [("deepseek v3", 2), ("glm-4.5", 1), ("qwen3-next", 2), ("nemotron 3", 1)])
def test_a_pair_drafts_cold_warm_and_after_a_kill_and_answers_as_one_worker_without_the_head(
    lab, tmp_path, name, ranks
):
    (source, model), tap = counting(tmp_path / "source", name), lab.tap()
    decode, router = {"speculative_tokens": 3, "tensor_parallel": ranks}, {"prepare": never_prefill_locally}
    pool = lab.pool(model=model, detour=tap.detour, decode=decode, router=router)
    pool.decode.wait_for_log("with the checkpoint's MTP head")
    for _ in "cold", "warm":
        assert_every_draft_is_accepted(pool.router, pool.decode, source)
    assert pool.moved_bytes() > 0 and "MTP" not in pool.prefill.log()

    plain = lab.server("serve", model=model)
    sampled = plain.complete(PROMPT, 100, **SEEDED)
    assert pool.router.complete(PROMPT, 100, **SEEDED) == sampled != plain.complete(PROMPT, 100)
    assert drafts(plain) == (0, 0)

    tap.limits = {(other := (*prompt(40, 1), 10)): 20}
    call = Call(pool.router, other, 100)
    eventually(lambda: tap.withheld[other])
    pool.decode.stop()
    pool.decode.start()
    assert call.tokens() == reference_tokens(source, other, 100) and pool.resumptions() == {"lost": 1}
    pool.wait_until_clean()
    assert drafts(pool.decode)[0] > 0


def test_one_worker_drafts_with_the_head_of_its_latest_weights_and_goes_on_without_one(lab, tmp_path):
    (first, model), (second, update) = (counting(tmp_path / str(step), "qwen3.5", step=step) for step in (1, 2))
    headless = without_head(counting_checkpoint(tmp_path / "headless", **MTP_MODELS["qwen3.5"]))
    server, plain = lab.server("serve", model=model, speculative_tokens=3), lab.server("serve", model=model)
    assert_every_draft_is_accepted(server, server, first)
    assert server.complete(PROMPT, 100, **SEEDED) == plain.complete(PROMPT, 100, **SEEDED)

    admin(server, "update_weights", source=str(numbered(headless)))
    server.wait_for_log("only from prompt lookup", "lacks the tensor mtp.")
    assert server.complete(PROMPT, 30) == reference_tokens(headless, PROMPT, 30)

    admin(server, "update_weights", source=str(update))
    before, _ = drafts(server)
    expected, answers = reference_tokens(second, PROMPT, 100), []
    # The worker has learned that drafts miss, and has to find out that they no longer do.
    eventually(lambda: answers.append(server.complete(PROMPT, 100)) or drafts(server)[0] > before)
    assert answers == [expected] * len(answers)
