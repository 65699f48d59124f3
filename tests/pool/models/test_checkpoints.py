"""Other checkpoints and surroundings, through running servers."""

import json
import random

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.pool import Server, running_pool, with_numbered_tokens

PROMPT = random.Random(0).choices(range(3, 259), k=70)


@pytest.mark.parametrize(
    ("architecture", "config", "transport"),
    [("mistral", {"sliding_window": 24}, "tcp"), ("qwen2", {}, "auto"), ("qwen3", {"head_dim": 128}, "auto")],
)
def test_each_architecture_matches_transformers_through_a_handover(tmp_path, architecture, config, transport):
    model = with_numbered_tokens(tiny_checkpoint(tmp_path / "source", architecture, **config), tmp_path)
    with running_pool(model, tmp_path, transport=transport, page_size=8, max_batch_tokens=20, forked=True) as pool:
        assert pool.router.complete(PROMPT, 20) == reference_tokens(model, PROMPT, 20)
        pool.wait_until_clean()
        assert (pool.prefill.computed(), pool.decode.computed()) == (69, 1)


@pytest.mark.slow
def test_a_second_end_token_and_a_template_file_are_honoured_through_the_router(tmp_path):
    model = tiny_checkpoint(tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages | tojson }}<|im_start|>")
    messages = [{"role": "user", "content": "a < b & café"}]
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(messages, return_dict=True)["input_ids"]
    answer = reference_tokens(model, prompt, 12)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, answer[-1]]}))

    with running_pool(model, tmp_path) as pool:
        reply = pool.router.client.chat.completions.create(model="model", messages=messages, temperature=0)
    assert reply.choices[0].finish_reason == "stop"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), answer.index(answer[-1]) + 1)


@pytest.mark.slow
def test_the_colocated_server_ignores_what_a_service_named_baton_injects(numbered_model, tmp_path):
    link = "tcp://127.0.0.1:8000"
    injected = {"port": link, "port_8000_tcp": link, "service_host": "127.0.0.1", "bootstrap_port": link}
    with Server("serve", tmp_path, model=numbered_model, **injected) as server:
        assert server.wait_until_ready().complete(PROMPT, 4) == reference_tokens(numbered_model, PROMPT, 4)
        assert server.computed() == len(PROMPT)
