"""Hard grammars, floods of them and pauses, through a router and a pair of workers. Each token is one byte."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.calls import Call, in_thread
from tests.support.checkpoints import tiny_checkpoint
from tests.support.lab import Lab
from tests.support.pool import eventually, freeze, prompt

CONSTANTS = {"type": "array", "minItems": 10_000, "items": {"const": "hello world " * 100}}
AFTER_A_CHOICE = {"type": "array", "prefixItems": [{"type": "boolean"}, CONSTANTS], "minItems": 2}
_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tiny_checkpoint(tmp_path_factory.mktemp("model")), None, tmp_path_factory.mktemp("logs")) as lab:
        lab.steps = lab.brake()
        yield lab


@pytest.fixture(scope="module")
def pool(lab):
    return lab.pool(decode={"prepare": lab.steps})


def new_schema(properties):
    names = [f"field_{next(_NUMBERS)}" for _ in range(properties)]
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def ask(pool, max_tokens=3, **fields):
    return Call(pool.router, prompt(20, 0), max_tokens, **fields)


@contextmanager
def peak_memory(server):
    """A list that ends up with the bytes by which its engine grew at most."""
    engine, done, growth = server.processes()[1], threading.Event(), []

    def watch():
        sizes = [engine.memory_info().rss]
        while not done.wait(0.01):
            sizes.append(engine.memory_info().rss)
        growth.append(max(sizes) - sizes[0])

    watching = in_thread(watch)
    try:
        yield growth
    finally:
        done.set()
        watching.result()


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"regex": "(x{500}){1000}"}, 400),
        ({"guided_json": CONSTANTS}, 400),
        ({"regex": "[ab]{5}(x{500}){1000}"}, 200),
        ({"guided_json": AFTER_A_CHOICE}, 200),
    ],
    ids=["regex", "schema", "regex in mid-answer", "schema in mid-answer"],
)
@pytest.mark.slow
def test_a_grammar_that_forces_megabytes_is_rejected_while_other_streams_go_on(lab, pool, fields, status):
    with lab.steps.applied(0.01):
        other = ask(pool, 4000).wait_for()
        with peak_memory(pool.decode) as growth:
            before, refused = len(other.chunks), ask(pool, 100, **fields).wait()
            meanwhile = len(other.chunks) - before
    assert (refused.status, refused.error["code"]) == (status, "invalid_request")
    assert "forces more than 16384 bytes" in refused.error["message"]
    assert growth[0] < 64 << 20 and meanwhile > 0
    assert other.wait_for(len(other.chunks) + 1).longest_pause < 1
    other.connection.sock.shutdown(2)
    pool.wait_until_clean()


@pytest.mark.slow
def test_a_small_schema_and_a_compiled_one_overtake_a_flood_of_large_ones(pool):
    compiled = new_schema(3000)
    assert ask(pool, guided_json=compiled).wait().done
    schemas = [new_schema(3000) for _ in range(40)]
    with ThreadPoolExecutor(8) as threads:
        flood = list(threads.map(lambda schema: ask(pool, guided_json=schema), schemas))
    eventually(lambda: any(call.ended for call in flood), 60, 0.01)
    others = [ask(pool, guided_json=schema) for schema in (new_schema(2), compiled)]
    assert all(call.wait().done for call in others)
    assert sum(call.ended for call in flood) < len(flood) / 2
    assert all(call.wait().done for call in flood)

    # The router has checked these, so all of them reach a new worker at once.
    pool.decode.stop()
    pool.decode.start()
    pool.wait_until_ready()
    assert ask(pool, guided_json=compiled).wait().done
    with ThreadPoolExecutor(8) as threads:
        flood = list(threads.map(lambda schema: ask(pool, guided_json=schema), schemas))
    eventually(lambda: pool.decode.jobs() + sum(call.ended for call in flood) >= len(flood), 60, 0.01)
    waiting = [call for call in flood if not call.ended]
    others = [ask(pool, guided_json=schema) for schema in (new_schema(2), compiled)]
    assert all(call.wait().done for call in others)
    assert sum(call.ended for call in waiting) < len(waiting) / 2
    assert all(call.wait().done for call in flood)
    pool.wait_until_clean()


@pytest.mark.slow
def test_a_pause_of_the_whole_pool_fails_no_schema_and_no_stream(lab, pool):
    schemas, resumed = [new_schema(3000) for _ in range(12)], pool.resumptions()
    for call in [ask(pool, 0, guided_json=schema) for schema in schemas[:8]]:  # checked, and not yet compiled
        assert call.wait().done
    with lab.steps.applied(0.01):
        streams = [ask(pool, 1500, **fields).wait_for() for fields in ({}, {"regex": "[a-z]*"})]
        calls = [ask(pool, guided_json=schema) for schema in schemas]
        eventually(lambda: any(call.ended for call in calls), 60, 0.01)
        try:
            for server in pool.servers:
                freeze(server.process)
            assert not any(stream.ended for stream in streams) and sum(not call.ended for call in calls) > 2
            calls.append(ask(pool, guided_json=new_schema(2)))
            time.sleep(11)
        finally:
            for server in pool.servers:
                freeze(server.process, frozen=False)
    assert [call.wait().error for call in calls + streams] == [None] * len(calls + streams)
    assert [stream.usage["completion_tokens"] for stream in streams] == [1500, 1500]
    assert pool.resumptions() == resumed
    pool.wait_until_clean()


def test_the_first_grammar_does_not_index_the_vocabulary(lab):
    """That holds the GIL, so a worker does it before its first step."""
    record = lab.folder / "indexed"
    server = lab.server("serve", prepare=RecordIndexing(record))
    assert Call(server, prompt(20, 0), 1).wait().done and record.read_text() == "."
    assert Call(server, prompt(20, 0), 1, regex="a").wait().done and record.read_text() == "."


class RecordIndexing:
    def __init__(self, path):
        self._path = path

    def __call__(self):
        from baton.worker.core import grammar_tokenizer

        index = grammar_tokenizer.LLTokenizer

        def recorded(*arguments, **keywords):
            with self._path.open("a") as file:
                file.write(".")
            return index(*arguments, **keywords)

        grammar_tokenizer.LLTokenizer = recorded
