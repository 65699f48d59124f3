"""Chunk sizes and placement on real workers, which learn their costs from their own steps."""

import statistics
import time
from functools import partial

import pytest

from tests.support.calls import Call
from tests.support.checkpoints import tiny_checkpoint
from tests.support.pool import eventually, prompt, with_numbered_tokens

pytestmark = pytest.mark.slow


def with_fixed_cost(log):
    """A step takes 13 ms. One with a chunk takes 6 ms more, and 0.05 ms for each token. `log` gets their sizes."""
    from baton.engine.executor.model_runner import ModelRunner

    launch = ModelRunner.launch

    def slowed(runner, plan, hooks=None):
        tokens = sum(len(each.tokens) for each in plan.segments if not each.samples or len(each.tokens) > 1)
        end = time.monotonic() + 0.013 + (tokens and 0.006 + 5e-5 * tokens)
        result = launch(runner, plan, hooks)
        if tokens:
            with log.open("a") as file:
                print(tokens, file=file)
        time.sleep(max(0, end - time.monotonic()))
        return result

    ModelRunner.launch = slowed


def test_chunks_stay_large_when_a_step_with_a_prompt_has_a_fixed_cost(lab):
    log, routing = lab.folder / "chunks", {"disaggregate": "auto", "inter_token_ms": 30}
    pool = lab.pool(decode={"prepare": partial(with_fixed_cost, log)}, router=routing)
    pool.prefill.stop()
    eventually(lambda: [each["role"] for each in pool.listing() if each["ready"]] == ["decode"])
    stream = Call(pool.router, prompt(8, 0), 8000).wait_for(10)
    for seed in 1, 2, 3:
        log.write_text("")
        assert Call(pool.router, prompt(2000, seed), 1).wait().done
        chunks = [int(line) for line in log.read_text().split()]
        assert sum(chunks) >= 1999 and 10 < statistics.fmean(chunks) < 200
    assert not stream.ended


def test_a_second_long_prompt_goes_to_prefill_as_the_first_did(lab, tmp_path_factory):
    length, shape = 24_000, {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    source = tiny_checkpoint(tmp_path_factory.mktemp("source"), max_position_embeddings=65536, **shape)
    model = with_numbered_tokens(source, tmp_path_factory.mktemp("model"))
    pool = lab.pool(model=model, kv_cache_tokens=131072, router={"disaggregate": "auto"})
    eventually(lambda: sum(each["ready"] for each in pool.listing()) == 2)
    stream = Call(pool.router, prompt(8, 0), 65000).wait_for(10)
    for seed in 1, 2:
        before = pool.prefill.computed()
        assert Call(pool.router, prompt(length, seed), 1).wait().done
        eventually(lambda: pool.prefill.computed() - before == length - 1, 5)  # noqa: B023
    assert not stream.ended
