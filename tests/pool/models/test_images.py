"""Images and videos through a real handover, against transformers."""

import json
import random
from functools import partial

import pytest
from PIL import Image

from tests.support.calls import in_thread
from tests.support.engine_faults import loading_pays, together
from tests.support.folders import from_hub
from tests.support.pool import eventually, fetch
from tests.support.vision import (
    FAMILIES,
    SMOLVLM,
    asking,
    data_url,
    picture,
    reference_answer,
    reference_inputs,
    reference_processor,
    reference_video_inputs,
    video,
    with_preprocessing,
)

ONE, TWO = picture(90, 50, 1), picture(90, 50, 2)
COUNT = 6


def chat(server, *parts, count=COUNT):
    extra = {"ignore_eos": True}
    return server.client.chat.completions.create(
        model="model", messages=asking(*parts), max_tokens=count, temperature=0, logprobs=True, extra_body=extra
    )


def assert_equal(reply, folder, inputs):
    tokens, logprobs = reference_answer(folder, inputs, reply.usage.completion_tokens)
    assert reply.usage.prompt_tokens == inputs["input_ids"].numel()
    assert reply.choices[0].message.content == reference_processor(folder).decode(tokens, skip_special_tokens=True)
    assert [each.logprob for each in reply.choices[0].logprobs.content] == pytest.approx(logprobs, abs=1e-3)
    return logprobs


def views(worker):
    return worker.metric("baton_vision_views_total")


@pytest.mark.parametrize(
    "family",
    [FAMILIES[0], *(pytest.param(each, marks=pytest.mark.slow) for each in [*FAMILIES[1:], "llava with granite"])],
)
def test_images_that_span_chunks_equal_transformers_and_only_kv_crosses(lab, vision_model, family):
    pool = lab.pool("nixl", model=(folder := vision_model(family)), max_batch_tokens=23)
    answers = [
        assert_equal(chat(pool.router, *parts), folder, reference_inputs(folder, *parts))
        for parts in [(ONE, "What?"), (TWO, "What?"), ("A ", picture(30, 70), " or ", ONE, "?"), ("No image.",)]
    ]
    assert answers[0] != pytest.approx(answers[1], abs=1e-2)
    assert pool.moved_bytes() and views(pool.prefill) and not views(pool.decode)

    encoded, again = views(pool.prefill), chat(pool.router, ONE, "What?")
    assert_equal(again, folder, reference_inputs(folder, ONE, "What?"))
    assert again.usage.prompt_tokens_details.cached_tokens == (again.usage.prompt_tokens - 1) // 16 * 16
    moved = chat(pool.router, "Elsewhere: ", ONE)
    assert_equal(moved, folder, reference_inputs(folder, "Elsewhere: ", ONE))
    assert moved.usage.prompt_tokens_details.cached_tokens == 0 and views(pool.prefill) == encoded
    pool.wait_until_clean()


@pytest.mark.slow
def test_choices_may_fork_within_an_image_and_a_large_file_stays_out_of_redis(lab, vision_model, redis):
    pool = lab.pool(model=(folder := vision_model("llava")), router={"shared_queue": True, "redis_url": redis.url})
    eventually(lambda: pool.router.metric("baton_shared_queue_up"))
    for large, image in enumerate([ONE, Image.frombytes("RGB", (400, 400), random.Random(0).randbytes(480_000))]):
        ids = (inputs := reference_inputs(folder, "A ", image))["input_ids"][0].tolist()
        body = {"input_ids": ids, "image_data": data_url(image)}
        body["sampling_params"] = {"temperature": 0, "max_new_tokens": COUNT, "ignore_eos": True, "n": 2}
        replies = json.loads(fetch(pool.router.url + "/generate", body)[1])
        assert [each["output_ids"] for each in replies] == [reference_answer(folder, inputs, COUNT)[0]] * 2
        assert [pool.router.metric(f"baton_shared_queue_{name}_total") for name in ("taken", "bypassed")] == [1, large]


def test_a_stream_with_an_image_outlives_its_worker(lab, vision_model):
    folder, brake = vision_model("llava"), lab.brake()
    pool = lab.pool(model=folder, decode=[{}, {}], prepare=brake, router={"disaggregate": "auto"})
    expected, _ = reference_answer(folder, inputs := reference_inputs(folder, ONE, "What?"), 40)
    body = {"input_ids": inputs["input_ids"][0].tolist(), "image_data": data_url(ONE)}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}
    with brake.applied(0.1):
        answer = in_thread(fetch, pool.router.url + "/generate", body)
        eventually(pool.moved_bytes)
        next(each for each in pool.decodes if each.jobs()).stop()
    assert json.loads(answer.result()[1])["output_ids"] == expected and pool.resumptions()


@pytest.mark.slow
def test_retraction_ranks_and_a_tier_keep_each_image_to_its_own_answer(lab, vision_model):
    folder, brake = vision_model("llava"), lab.brake()
    prepare = partial(together, loading_pays, brake)
    # Of 30 pages, two requests need 26 to be admitted together and 40 to finish.
    settings = {"kv_cache_tokens": 480, "kv_host_size": "16Mi", "tensor_parallel": 2, "prepare": prepare}
    server, pictures = lab.server("serve", model=folder, **settings), [picture(40, 40, seed) for seed in range(3)]
    question = "What is this? " * 4  # so that the prompt fills a tier's chunk
    for _ in range(2):
        with brake.applied(0.2):
            replies = [in_thread(chat, server, each, question, count=180) for each in pictures]
            eventually(lambda: server.pages("in_use") >= 18)  # two prompts
        for reply, each in zip(replies, pictures, strict=True):
            assert_equal(reply.result(), folder, reference_inputs(folder, each, question))
    assert server.metric("baton_retractions_total") and server.hits("host")


def test_a_video_that_only_decoding_shows_to_be_damaged_fails_alone_and_leaves_no_kv(lab, vision_model):
    pool, clip = lab.pool(model=vision_model("llava")), video([picture(32, 32, seed) for seed in range(4)])
    start, end = clip.index(b"mdat") + 4, clip.index(b"moov") - 4
    for _ in range(2):
        status, text = fetch(
            pool.router.url + "/v1/chat/completions",
            {"messages": asking(clip[:start] + bytes(end - start) + clip[end:])},
        )
        assert status == 400 and "damaged" in text
    assert chat(pool.router, clip, "What?").usage.prompt_tokens > 2 * 64 and views(pool.prefill) == 2
    pool.wait_until_clean()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_smolvlm_equals_transformers_for_one_image_two_and_a_video(lab, tmp_path):
    # Of 1,024 pixels in place of 2,048, an image has five tiles at most, and not seventeen.
    (folder := tmp_path / "smolvlm").mkdir()
    with_preprocessing(from_hub(SMOLVLM), folder, size={"longest_edge": 1024})
    pool = lab.pool("nixl", model=folder, dtype="float32", kv_cache_tokens=2048, threads=2)
    red, clip = Image.new("RGB", (200, 90), "red"), video([picture(64, 48, seed) for seed in range(4)])
    for parts in [(red, "What colour is this?"), (red, picture(80, 200), "How do they differ?")]:
        assert_equal(reply := chat(pool.router, *parts, count=10), folder, reference_inputs(folder, *parts))
    assert "red" in chat(pool.router, red, "What colour is this?").choices[0].message.content.lower()
    assert reply.usage.prompt_tokens_details.cached_tokens >= 3 * 64 and views(pool.prefill) == 6
    assert_equal(
        chat(pool.router, clip, "What?", count=10), folder, reference_video_inputs(folder, clip, [0, 3], 2, "What?")
    )
    assert views(pool.prefill) == 8 and not views(pool.decode) and pool.moved_bytes()
