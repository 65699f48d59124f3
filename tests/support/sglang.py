"""SGLang's own router as a child process on loopback, and a client of /generate."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest
import requests

from baton.utils.sockets import listen, url_of
from tests.support.calls import NEAR_TIE
from tests.support.pool import TOKEN, eventually, fetch

# The router takes no notice of its parent's death, so a wrapper does.
_TIED = """
import subprocess, sys
router = subprocess.Popen([sys.executable, "-m", "sglang_router.launch_router", *sys.argv[1:]])
sys.stdin.read()
router.kill()
router.wait()
"""
_VARYING = {"id", "created", "e2e_latency", "cached_tokens"}


class SglangRouter(ExitStack):
    def __init__(self, prefill, decode, logs):
        super().__init__()
        self.hub = self.enter_context(listen("127.0.0.1", 0))  # where it would ask for a tokenizer
        with listen("127.0.0.1", 0) as main, listen("127.0.0.1", 0) as metrics:
            self.url, ports = url_of(main), [each.getsockname()[1] for each in (main, metrics)]
        arguments = (
            f"--host 127.0.0.1 --port {ports[0]} --prometheus-host 127.0.0.1 --prometheus-port {ports[1]} "
            f"--pd-disaggregation --prefill {prefill.url} {prefill.status().bootstrap_port} --decode {decode.url} "
            f"--api-key {TOKEN} --health-check-endpoint /ready --worker-startup-check-interval 1 --log-level warn"
        )
        self._log = logs / f"sglang-router-{ports[0]}.log"
        process = subprocess.Popen(
            [sys.executable, "-c", _TIED, *arguments.split()],
            env={"HOME": str(logs), "HF_ENDPOINT": url_of(self.hub)},
            stdin=subprocess.PIPE,
            stdout=self.enter_context(self._log.open("wb")),
            stderr=subprocess.STDOUT,
        )
        self.callback(lambda: print(f"--- sglang-router\n{self._log.read_text()[-4000:]}"))
        self.enter_context(process)

    def wait_until_ready(self):
        eventually(lambda: fetch(self.url + "/readiness")[0] == 200, 60)
        return self


def send(server, path, body, **options):
    with requests.Session() as session:
        session.trust_env = False
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return session.post(server.url + path, json=body, headers=headers, timeout=120, **options)


def events_of(response):
    assert response.status_code == 200, response.text
    for line in response.iter_lines(chunk_size=None):
        if line == b"data: [DONE]":
            return
        if line.startswith(b"data: "):
            yield json.loads(line[6:])
    pytest.fail("The stream broke off")


def ask(server, path, body):
    """The reply, or the list of a stream's events."""
    response = send(server, path, body)
    assert response.status_code == 200, response.text
    return list(events_of(response)) if body.get("stream") else response.json()


def generate(server, prompt, count, params=None, **fields):
    """Greedy, and to the full count, unless `params` say otherwise."""
    is_text = isinstance(prompt, str) or isinstance(prompt[0], str)
    params = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True} | (params or {})
    return ask(server, "/generate", {"text" if is_text else "input_ids": prompt, "sampling_params": params} | fields)


def lasting(value, roughly=False):
    """Without what differs from one run to the next."""
    if isinstance(value, dict):
        return {key: lasting(item, roughly) for key, item in value.items() if key not in _VARYING}
    if isinstance(value, list):
        return [lasting(item, roughly) for item in value]
    return pytest.approx(value, abs=NEAR_TIE) if roughly and isinstance(value, float) else value


def assert_alike(reply, expected):
    assert lasting(reply) == lasting(expected, roughly=True)


def consistent(body):
    """Fix what the OpenAPI document cannot say of /generate: lists have an entry for each prompt, and so on."""
    prompts = body.get("text") or body["input_ids"]
    count = len(prompts) if isinstance(prompts, list) and isinstance(prompts[0], str | list) else 1
    unknowable = {"regex", "json_schema", "ebnf", "custom_logit_processor", "logprob_start_len"}
    unknowable |= {"image_data", "video_data", "lora_path", "session_params"}

    def known(fields):
        return {name: value for name, value in fields.items() if name not in unknowable}

    def short(params):
        return known(params or {}) | {"max_new_tokens": 4}

    body = known(body)
    for name, value in body.items():
        if isinstance(value, list) and name not in ("text", "input_ids"):
            body[name] = (value * count)[:count]
    params = body.get("sampling_params")
    return body | {"sampling_params": list(map(short, params)) if isinstance(params, list) else short(params)}
