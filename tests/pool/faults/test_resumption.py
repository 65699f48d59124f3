"""A decode worker is killed after a chosen token of each kind of request, and no client can tell."""

import itertools
from dataclasses import dataclass

import pytest

from tests.support.calls import Call
from tests.support.engine_faults import never_prefill_locally
from tests.support.pool import eventually, prompt

LENGTH = 40
SEEDED = {"temperature": 0.9, "seed": 7, "top_p": 0.9, "top_k": 50}
PENALTIES = {"frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.5}
KINDS = {
    "greedy": {},
    "seeded": SEEDED,
    "unseeded": {"temperature": 1},
    "penalised": PENALTIES,
    "two choices": SEEDED | PENALTIES | {"n": 2},
    "logprobs": SEEDED | {"logprobs": 3},
    "not streamed": SEEDED | {"stream": False, "n": 2, "logprobs": 1},
}


@dataclass
class Case:
    name: str
    prompt: tuple
    fields: dict
    cut: int  # tokens that reach the router before the kill, of all choices together
    held_back: bool = False  # the last of them has no text yet


def plain_cases(prompts):
    for (name, fields), cut in itertools.product(KINDS.items(), [0, 1, 21, LENGTH - 1]):
        yield Case(f"{name}, after {cut}", next(prompts), fields, cut)


def stop_cases(prompts, reference):
    for name, ending in [("stop string", None), ("near miss of a stop string", "<none>")]:
        tokens = next(prompts)
        texts = [chunk["text"] for chunk in reference.answer(tokens, LENGTH, **SEEDED).chunks]
        at = next(at for at in range(10, LENGTH) if texts.index(texts[at]) == at and all(texts[at - 1 : at + 2]))
        yield Case(name, tokens, SEEDED | {"stop": texts[at] + (ending or texts[at + 1])}, at + 1, held_back=True)


def character_cases(prompts, reference):
    fields = {"temperature": 5, "seed": 3, "logit_bias": {0xF0: 100, 0x9F: 100}}
    for emitted in (1, 2, 3):
        tokens = next(prompts)
        texts = [chunk["text"] for chunk in reference.answer(tokens, LENGTH, **fields).chunks]
        start = texts.index(b"\xf0\x9f\x9f\x9f".decode()) - 3
        yield Case(f"{emitted} bytes of a character", tokens, fields, start + emitted, held_back=emitted > 1)


@pytest.mark.parametrize("successor", ["another worker", pytest.param("the same port", marks=pytest.mark.slow)])
def test_every_kind_of_request_survives_a_kill_after_any_token(lab, transport, successor):
    prompts = (tuple(prompt(30 + seed, seed)) for seed in itertools.count())
    cases = [*plain_cases(prompts), *stop_cases(prompts, lab.reference), *character_cases(prompts, lab.reference)]
    tap = lab.tap()
    tap.limits = {case.prompt: case.cut for case in cases}
    pool = lab.pool(transport, decode=[{}, {}], detour=tap.detour, router={"prepare": never_prefill_locally})
    victim, spare = pool.decodes
    spare.stop()
    pool.wait_until_ready()

    calls = [Call(pool.router, case.prompt, LENGTH, **case.fields) for case in cases]
    eventually(lambda: all(tap.withheld[case.prompt] for case in cases))
    for case, call in zip(cases, calls, strict=True):
        if call.body["stream"]:
            assert len(call.wait_for(case.cut).chunks) == case.cut, case.name
            assert not case.held_back or call.chunks[-1]["text"] == "", case.name
    assert victim.metric("baton_kv_transfer_bytes_total", transport=transport) > 0
    if successor == "another worker":
        spare.start()
        pool.wait_until_ready()
        victim.stop()
    else:
        victim.stop()
        victim.start()

    for case, call in zip(cases, calls, strict=True):
        print(case.name)
        call.wait()
        first, second = tap.attempts[case.prompt]
        assert sum(map(len, second.choices)) == case.cut
        lab.reference.assert_same(call, seed=call.body.get("seed", first.sampling.seed))
    assert pool.resumptions() == {"lost": len(cases)} and pool.moved_bytes() > 0
    pool.wait_until_clean()


def test_a_choice_that_had_ended_is_not_begun_again(lab, transport):
    tokens, fields = tuple(prompt(30, 0)), SEEDED | {"n": 2}
    short, long = (
        [chunk["text"] for chunk in each] for each in lab.reference.answer(tokens, LENGTH, **fields).choices()
    )
    stop = "".join(short[2:5])
    assert stop not in "".join(long)
    tap, brake = lab.tap(), lab.brake()
    pool = lab.pool(transport, detour=tap.detour, decode={"prepare": brake})

    with brake.applied(0.2):
        call = Call(pool.router, tokens, LENGTH, stop=stop, **fields)
        eventually(lambda: any(chunk["finish_reason"] for chunk in call.chunks))
        pool.decode.stop()
    pool.decode.start()
    lab.reference.assert_same(call)
    assert [job.ended for job in tap.attempts[tokens]] == [[], [0]]


def test_a_begun_stream_needs_no_prefill_worker(lab, transport):
    brake = lab.brake()
    pool = lab.pool(transport, decode={"prepare": brake})
    with brake.applied():
        call = Call(pool.router, prompt(30, 0), 300).wait_for(2)
        pool.prefill.stop()
        pool.decode.stop()
    pool.decode.start()
    lab.reference.assert_same(call)
    assert pool.resumptions() == {"lost": 1} and pool.moved_bytes() == 0


def test_with_no_worker_left_requests_wait_for_one_to_return(lab, transport):
    brake = lab.brake()
    pool = lab.pool(transport, decode={"prepare": brake})
    with brake.applied():
        begun = Call(pool.router, prompt(30, 0), 300).wait_for(2)
        pool.decode.stop()
    eventually(lambda: pool.resumptions() == {"lost": 1})
    calls = [begun, Call(pool.router, prompt(30, 1), 8), Call(pool.router, prompt(30, 2), 8, stream=False)]
    assert not pool.workers()["decode"]["ready"] and not any(call.ended for call in calls)
    pool.decode.start()
    lab.reference.assert_same(*calls)
    pool.wait_until_clean()


def test_when_no_worker_returns_a_stream_ends_with_an_error_event_and_the_rest_get_503(lab, transport):
    brake = lab.brake()
    pool = lab.pool(transport, decode={"prepare": brake}, router={"queue_timeout_seconds": 2})
    with brake.applied():
        begun = Call(pool.router, prompt(30, 0), 300).wait_for(2)
        unstreamed = Call(pool.router, prompt(30, 1), 300, stream=False)
        eventually(lambda: pool.decode.jobs() == 2)
        pool.decode.stop()
    late = [Call(pool.router, prompt(30, 2), 8, stream=stream) for stream in (True, False)]

    begun.assert_broke_off("unavailable")
    assert begun.chunks == lab.reference.answer(**begun.body).chunks[: len(begun.chunks)]
    for call in [unstreamed, *late]:
        call.assert_refused(503, "unavailable")
    assert all(2 <= call.seconds + 0.1 < 7 for call in late)
    pool.wait_until_clean()
