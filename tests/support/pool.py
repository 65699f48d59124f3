"""Real Baton servers as child processes on loopback, which end with the test process however it ends."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from baton.core.sockets import listen, url_of
from baton_cli.lifeline import LISTENER_VARIABLE, PIPE_VARIABLE

TOKEN = "test-pool-token"
TRANSPORTS = ["nixl", "tcp"] if sys.platform == "linux" else ["tcp"]


def eventually(check, seconds=30, interval=0.02):
    """Return the first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(interval)
    return result


def open_url(url, body=None, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)


def fetch(url, body=None, token=None):
    """Return the status and the body, whatever the status."""
    try:
        with open_url(url, body, token) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def with_numbered_tokens(source, folder):
    """The same weights, under a tokenizer that spells token 7 as <7>. An answer's text then gives its very tokens."""
    from tokenizers import Tokenizer, decoders, models

    folder = Path(folder)
    for path in [source / "config.json", *source.glob("*.safetensors")]:
        (folder / path.name).symlink_to(path.resolve())
    size = json.loads((source / "config.json").read_text())["vocab_size"]
    tokenizer = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(size)}, unk_token="<0>"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def tokens_in(text):
    return [int(token) for token in re.findall(r"<(\d+)>", text)]


def freeze(process, frozen=True):
    """Stop or continue a process and its children."""
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        member.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)


class Server:
    def __init__(self, command, logs, host="127.0.0.1", wrapper=(), **settings):
        self.command = command
        self._log = Path(logs) / f"{command}-{id(self)}.log"
        self._wrapper = wrapper
        self._address = host, 0
        defaults = {"host": host, "threads": 1, "bootstrap_port": 0, "model_name": "model"}
        settings = defaults | ({} if command == "serve" else {"pool_token": TOKEN}) | settings
        self._environment = os.environ | {f"BATON_{name.upper()}": str(value) for name, value in settings.items()}
        self.start()

    def start(self):
        """Again on the same port, if it has run before."""
        theirs, ours = os.pipe()
        self._lifeline = open(ours, "wb")  # noqa: SIM115 - closed by `stop`
        with listen(*self._address) as listener, self._log.open("ab") as log, open(theirs):
            self._address, self.url = listener.getsockname()[:2], url_of(listener)
            self.process = subprocess.Popen(
                [*self._wrapper, sys.executable, "-m", "baton_cli", self.command],
                env=self._environment | {PIPE_VARIABLE: str(theirs), LISTENER_VARIABLE: str(listener.fileno())},
                pass_fds=[theirs, listener.fileno()],
                stdout=log,
                stderr=log,
            )

    def stop(self):
        """SIGKILL, for both of a worker's processes."""
        if self.process.poll() is None:
            for member in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        self.process.wait()
        self._lifeline.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        print(f"--- {self.command}\n{self.log()[-4000:]}")

    def log(self):
        return self._log.read_text()

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.log()
            with suppress(OSError):
                return fetch(self.url + "/ready")[0] == 200

        eventually(ready, 180, 0.1)
        return self

    def metric(self, name, **labels):
        families = text_string_to_metric_families(fetch(self.url + "/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))

    def pages(self, state):
        return self.metric("baton_kv_pages", state=state)

    def computed(self):
        return self.metric("baton_prompt_tokens_computed_total")

    @functools.cached_property
    def client(self):
        return OpenAI(base_url=self.url + "/v1", api_key=TOKEN, max_retries=0, timeout=240)

    def request(self, prompt, count, stream=False, **fields):
        """Greedy, and to the full count, unless `fields` say otherwise."""
        fields = {"temperature": 0, "ignore_eos": True} | fields
        return self.client.completions.create(
            model="model", prompt=prompt, max_tokens=count, stream=stream, extra_body=fields
        )

    def complete(self, prompt, count, **fields):
        return tokens_in(self.request(prompt, count, **fields).choices[0].text)

    def complete_together(self, prompts, count, **fields):
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(lambda prompt: self.complete(prompt, count, **fields), prompts))


class Pool:
    """A router, a prefill worker and a decode worker."""

    def __init__(self, model, logs, prefill=None, decode=None, router=None, host="127.0.0.1", **both):
        both = {"model": model} | both
        self.transport = both.get("transport")
        self.prefill = Server("prefill", logs, host, **both | (prefill or {}))
        self.decode = Server("decode", logs, host, **both | (decode or {}))
        addresses = {"prefill": self.prefill.url, "decode": self.decode.url, "disaggregate": "always"}
        self.router = Server("router", logs, host, **addresses | (router or {}))
        self.servers = [self.prefill, self.decode, self.router]

    def workers(self):
        return {worker["role"]: worker for worker in json.loads(fetch(self.router.url + "/workers")[1])}

    def moved_bytes(self):
        return self.decode.metric("baton_kv_transfer_bytes_total", transport=self.transport)

    def wait_until_clean(self, seconds=10):
        """No living worker has a request, or a page in use or in quarantine."""
        living = [worker for worker in (self.prefill, self.decode) if worker.process.poll() is None]

        def clean():
            queued = any(worker["running"] or worker["waiting"] for worker in self.workers().values())
            return not queued and not any(worker.pages("in_use") or worker.pages("quarantined") for worker in living)

        eventually(clean, seconds)


@contextmanager
def running_pool(*arguments, **settings):
    pool = Pool(*arguments, **settings)
    with pool.prefill, pool.decode, pool.router:
        for server in pool.servers:
            server.wait_until_ready()
        yield pool
