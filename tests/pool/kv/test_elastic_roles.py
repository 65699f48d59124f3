"""A real prefill worker takes streams while decode is full, and hands them back with their KV when prompts come."""

import itertools
import json
import socket
import time
from contextlib import contextmanager
from functools import partial

import pytest

from tests.support.calls import Call, Reference
from tests.support.checkpoints import GEMMA3, tiny_checkpoint
from tests.support.engine_faults import never_prefill_locally
from tests.support.lora import Lora, write_list
from tests.support.pool import eventually, fetch, prompt, with_numbered_tokens
from tests.support.recurrent import RECURRENT_MODELS

pytestmark = pytest.mark.slow

SLOTS, PROMPT_TOKENS, ANSWER_TOKENS = 8, 200, 400
ARRIVAL_TOKENS = 1500
MODELS = {"llama": {}, "sliding": GEMMA3 | {"sliding_window": 130}, "recurrent": RECURRENT_MODELS["qwen3.5"]}


def logging_recomputation(brake, log):
    """Makes each token take 0.2 ms longer. `log` gets how many tokens each job with an answer so far must compute."""
    from baton.engine.executor.model_runner import ModelRunner
    from baton.engine.scheduler.scheduler import Scheduler

    admit, launch = Scheduler.admit, ModelRunner.launch

    def slowed(runner, plan, hooks=None):
        time.sleep(2e-4 * sum(len(each.tokens) for each in plan.segments))
        return launch(runner, plan, hooks)

    def logged(scheduler):
        before = set(scheduler._running)
        yield from admit(scheduler)
        for each in scheduler._running.values():
            if each.number not in before and each.job.begun:
                with log.open("a") as file:
                    print(0 if each.remote else len(each.tokens) - each.computed, file=file)

    Scheduler.admit, ModelRunner.launch = logged, slowed
    brake()


class ElasticPool:
    def __init__(self, lab, ranks=(1, 1), **settings):
        self.brake, self._log, self._seeds = lab.brake(), lab.folder / "recomputed", itertools.count(1000)
        prepare = partial(logging_recomputation, self.brake, self._log)
        router = {"disaggregate": "auto", "first_token_ms": 1000, "inter_token_ms": 5000}
        self.pool = lab.pool(
            prefill={"prepare": prepare, "tensor_parallel": ranks[0]},
            decode={"prepare": prepare, "max_requests": SLOTS, "tensor_parallel": ranks[1]},
            router=router | {"prepare": never_prefill_locally},
            **settings,
        )
        self.router = self.pool.router

    def lend(self, *requests):
        """Starts these on the prefill worker, by filling the decode worker meanwhile."""
        self.brake.apply(0.02)
        blockers = [Call(self.router, [5], 1900).wait_for() for _ in range(SLOTS * 3 // 4)]
        eventually(lambda: self.pool.workers()["prefill"]["spare"])
        calls = [
            Call(self.router, prompt(PROMPT_TOKENS, seed), ANSWER_TOKENS, **fields).wait_for(60)
            for seed, fields in enumerate(requests)
        ]
        assert self.router.metric("baton_lent_requests_total") == len(calls)
        assert self.pool.workers()["prefill"]["lent_streams"] == sum(len(call.choices()) for call in calls)
        for call in blockers:
            call.connection.sock.shutdown(socket.SHUT_RDWR)
        return calls

    @contextmanager
    def prompts_arriving(self):
        calls = []

        def keep_coming():
            if sum(not call.ended for call in calls) < 2:
                calls.append(Call(self.router, prompt(ARRIVAL_TOKENS, next(self._seeds)), 1))

        yield keep_coming
        self.brake.release()
        assert all(call.wait().done for call in calls)

    def moves(self, outcome="moved"):
        return self.router.metric("baton_moves_total", outcome=outcome)

    def hand_back(self, calls):
        with self.prompts_arriving() as keep_coming:
            eventually(lambda: keep_coming() or self.moves() == len(calls), 30)

    def recomputed(self):
        return [int(line) for line in self._log.read_text().split()]

    def attempts(self, call):
        requests = json.loads(fetch(self.router.url + "/status/requests")[1])
        (key,) = [each["id"] for each in requests if each["id"] in call.id]
        return json.loads(fetch(f"{self.router.url}/status/timeline?id={key}")[1])["attempts"]


def assert_moved_with_kv(elastic, calls):
    pool = elastic.pool
    for call in calls:
        lent, moved = elastic.attempts(call)
        assert (lent["prefill"], lent["decode"], lent["interruption"]) == (None, pool.prefill.status().id, "move")
        assert moved["decode"] == pool.decode.status().id and moved["tokens"] > 0 and moved["transfer_bytes"] > 0
        assert moved["cached_tokens"] > PROMPT_TOKENS
    assert 0 < max(elastic.recomputed()) <= 48  # of over 220 tokens, on either worker
    moved_bytes = sum(elastic.attempts(call)[1]["transfer_bytes"] for call in calls)
    assert elastic.router.metric("baton_moved_bytes_total") == moved_bytes
    assert not pool.resumptions() and not elastic.router.metric("baton_lent_streams")
    pool.wait_until_clean()


def test_streams_of_every_kind_move_with_their_kv_and_no_token_changes(lab, transport):
    elastic = ElasticPool(lab, transport=transport)
    calls = elastic.lend(
        {},
        {"temperature": 1, "seed": 6, "top_k": 20, "logprobs": 2},
        {"temperature": 0.8, "seed": 4, "frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.2},
        {"temperature": 1, "seed": 5, "n": 2},
    )
    elastic.hand_back(calls)
    lab.reference.assert_same(*calls)
    assert_moved_with_kv(elastic, calls)
    page_bytes = 3 * 2 * 2 * 16 * 64 * 4
    moved = elastic.attempts(calls[0])[1]
    assert moved["transfer_bytes"] == moved["cached_tokens"] // 16 * page_bytes + page_bytes


@pytest.mark.parametrize("name", MODELS)
def test_the_kv_of_an_adapter_a_sliding_window_and_a_recurrent_state_moves_too(lab, tmp_path, name):
    (tmp_path / "model").mkdir()
    model = with_numbered_tokens(tiny_checkpoint(tmp_path / "source", **MODELS[name]), tmp_path / "model")
    settings, fields = {"model": model}, {}
    if name == "llama":
        lora = Lora(model, tmp_path / "adapter", 0, r=8, target_modules="all-linear")
        settings["adapters_file"], fields = write_list(tmp_path / "list.json", one=lora.folder), {"model": "one"}
    elastic, reference = ElasticPool(lab, **settings), Reference(lab.server("serve", prefix_cache=False, **settings))
    calls = elastic.lend(fields, fields | {"temperature": 1, "seed": 5, "n": 2})
    elastic.hand_back(calls)
    reference.assert_same(*calls)
    assert_moved_with_kv(elastic, calls)


@pytest.mark.parametrize("ranks", [(2, 1), (1, 2)], ids=str)
def test_streams_move_between_workers_with_unequal_ranks(lab, ranks):
    elastic = ElasticPool(lab, ranks)
    calls = elastic.lend({}, {"temperature": 1, "seed": 5, "n": 2})
    elastic.hand_back(calls)
    lab.reference.assert_same(*calls)
    assert_moved_with_kv(elastic, calls)


def test_a_grammar_is_followed_on_prefill_and_goes_on_after_the_move(lab, tmp_path):
    model = tiny_checkpoint(tmp_path / "model")
    elastic, reference = ElasticPool(lab, model=model), Reference(lab.server("serve", model=model))
    calls = elastic.lend({"temperature": 1, "seed": 1, "structured_outputs": {"regex": "([a-f]{5}-[0-9]{3};)*"}})
    body = calls[0].body
    elastic.hand_back(calls)
    # A move may end a jump early, so the chunks may differ.
    ours, expected = ("".join(it["text"] for it in each.wait().chunks) for each in (*calls, reference.answer(**body)))
    assert ours == expected and ours[9::10] == ";" * (ANSWER_TOKENS // 10)
    assert_moved_with_kv(elastic, calls)


@pytest.mark.parametrize("cause", ["lost", "drain"])
def test_a_lent_stream_outlives_its_prefill_worker(lab, cause):
    elastic = ElasticPool(lab)
    calls, worker = elastic.lend({}), elastic.pool.prefill
    worker.stop() if cause == "lost" else worker.process.terminate()
    eventually(lambda: elastic.pool.resumptions() == {cause: 1})
    elastic.brake.release()
    lab.reference.assert_same(*calls)
    assert elastic.attempts(calls[0])[0]["culprit"] == "decode"
