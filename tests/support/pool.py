"""Real Baton servers as child processes on loopback, which end with the test process however it ends."""

import functools
import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
import psutil
import pytest
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from baton.protocol.wire import LINK_PATH, WorkerStatus
from baton.utils.sockets import listen, url_of
from baton_cli.local.parent_watch import LISTENER_VARIABLE, PIPE_VARIABLE
from tests.support.forking import ForkedCommand
from tests.support.waiting import eventually

TOKEN, ADMIN_KEY = "test-pool-token", "test-admin-key"
TRANSPORTS = ["nixl", "tcp"] if sys.platform == "linux" else ["tcp"]
# For tests that `make test` has time for only once.
EACH_TRANSPORT = [TRANSPORTS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in TRANSPORTS[1:])]
CLEAN_SECONDS = 5


def prompt(length, seed):
    """Tokens of the tiny models."""
    return random.Random(seed).choices(range(3, 259), k=length)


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


def with_numbered_tokens(source, folder, as_bytes=()):
    """The same weights, under a tokenizer that spells token 7 as <7>. An answer's text then gives its very tokens.

    A token in `as_bytes` stands for the byte of its own number instead.
    """
    from tokenizers import Tokenizer, decoders, models

    folder = Path(folder)
    for path in [source / "config.json", *source.glob("hf_quant_config.json"), *source.glob("*.safetensors")]:
        (folder / path.name).symlink_to(path.resolve())
    config = json.loads((source / "config.json").read_text())
    size = config.get("text_config", config)["vocab_size"]
    names = {f"<0x{token:02X}>" if token in as_bytes else f"<{token}>": token for token in range(size)}
    tokenizer = Tokenizer(models.WordLevel(names, unk_token="<0>"))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def tokens_in(text):
    return [int(token) for token in re.findall(r"<(\d+)>", text)]


def freeze(process, frozen=True):
    """Stop or continue a process and its children."""
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        member.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)


class Server:
    """`forked` starts it several times as fast: see `forking`. `prepare` implies that, and runs in the new process."""

    def __init__(self, command, logs, host="127.0.0.1", forked=False, prepare=None, **settings):
        self.command = command
        self._log = Path(logs) / f"{command}-{id(self)}.log"
        self._forked, self._prepare = forked or prepare, prepare
        self._address = host, 0
        defaults = {"host": host, "threads": 1, "bootstrap_port": 0, "model_name": "model", "admin_key": ADMIN_KEY}
        self._settings = defaults | ({} if command == "serve" else {"pool_token": TOKEN})
        self.start(**settings)

    def start(self, **settings):
        """Again on the same port, if it has run before."""
        self._settings |= settings
        given = {name: value for name, value in self._settings.items() if value is not None}
        environment = os.environ | {f"BATON_{name.upper()}": str(value) for name, value in given.items()}
        theirs, self._lifeline = multiprocessing.Pipe(duplex=False)
        with listen(*self._address) as listener, self._log.open("ab") as log, theirs:
            self._address, self.url = listener.getsockname()[:2], url_of(listener)
            if self._forked:
                self.process = ForkedCommand(self.command, environment, self._log, theirs, listener, self._prepare)
                return
            self.process = subprocess.Popen(
                [sys.executable, "-m", "baton_cli", self.command],
                env=environment | {PIPE_VARIABLE: str(theirs.fileno()), LISTENER_VARIABLE: str(listener.fileno())},
                pass_fds=[theirs.fileno(), listener.fileno()],
                stdout=log,
                stderr=log,
            )

    def stop(self):
        """SIGKILL, for both of a worker's processes. The frontend goes first, so that it says nothing of the engine."""
        with suppress(psutil.NoSuchProcess):
            for member in self.processes() if self.alive else []:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        self.process.wait()
        self._lifeline.close()

    @property
    def alive(self):
        return self.process.poll() is None

    def processes(self):
        """A worker's frontend, and then its engine."""
        frontend = psutil.Process(self.process.pid)
        return [frontend, *frontend.children(recursive=True)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        print(f"--- {self.command}\n{self.log()[-4000:]}")

    def log(self):
        return self._log.read_text()

    def wait_for_log(self, *texts):
        """Return the log once it has every text. A thread writes it, so a request's line may follow its reply."""
        eventually(lambda: all(text in self.log() for text in texts))
        return self.log()

    def probe(self, path):
        return fetch(self.url + path)[0]

    def wait_until_ready(self):
        eventually(lambda: not self.alive or self.probe("/ready") == 200, 180)
        if not self.alive:
            pytest.fail(self.log())
        return self

    def link(self):
        """To a worker, as a router opens it."""
        headers = {"Authorization": f"Bearer {self._settings['pool_token']}"}
        return connect("ws" + self.url[4:] + LINK_PATH, additional_headers=headers, proxy=None, max_queue=None)

    def status(self):
        with self.link() as link:
            return msgspec.msgpack.decode(link.recv(30), type=WorkerStatus)

    def jobs(self):
        load = self.status().load
        return load.running + load.waiting

    def metric(self, name, **labels):
        families = text_string_to_metric_families(fetch(self.url + "/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))

    def pages(self, state):
        return self.metric("baton_kv_pages", state=state)

    def computed(self):
        return self.metric("baton_prompt_tokens_computed_total")

    def hits(self, tier):
        return self.metric("baton_tier_hit_tokens_total", tier=tier)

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
    """A router and its workers. A role with a list of settings has a worker for each, and `decode` is the first.

    The router reaches each decode worker at the URL that `detour` gives for its own.
    """

    def __init__(self, model, logs, prefill=None, decode=None, router=None, host="127.0.0.1", detour=str, **both):
        def started(role, settings):
            each = settings if isinstance(settings, list) else [settings or {}]
            return [Server(role, logs, host, **{"model": model} | both | own) for own in each]

        self.transport = both.get("transport")
        self.prefills, self.decodes = started("prefill", prefill), started("decode", decode)
        self.prefill, self.decode = self.prefills[0], self.decodes[0]
        routing = {
            "prefill": ",".join(worker.url for worker in self.prefills),
            "decode": ",".join(detour(worker.url) for worker in self.decodes),
            "disaggregate": "always",
            "forked": both.get("forked", False),
        }
        self.router = Server("router", logs, host, **routing | (router or {}))
        self.servers = [*self.prefills, *self.decodes, self.router]

    def living_workers(self):
        return [worker for worker in self.prefills + self.decodes if worker.alive]

    def listing(self):
        return json.loads(fetch(self.router.url + "/workers")[1])

    def workers(self):
        """One of each role, as the router lists it."""
        return {worker["role"]: worker for worker in self.listing()}

    def moved_bytes(self):
        decodes = [worker for worker in self.decodes if worker.alive]
        return sum(worker.metric("baton_kv_transfer_bytes_total", transport=self.transport) for worker in decodes)

    def resumptions(self):
        """By cause, of the causes that there have been."""
        causes = "lost", "transfer", "drain", "refused", "slow_reader"
        return +Counter({cause: self.router.metric("baton_resumptions_total", cause=cause) for cause in causes})

    def wait_until_ready(self):
        """Every living worker is, and the router knows."""
        ids = {worker.wait_until_ready().status().id for worker in self.living_workers()}
        self.router.wait_until_ready()
        eventually(lambda: {worker["id"] for worker in self.listing() if worker["ready"]} == ids)

    def wait_until_clean(self, seconds=CLEAN_SECONDS):
        """No living worker has a request, or a page in use or in quarantine. A room counts as a request."""

        def clean():
            for worker in self.living_workers():
                load = worker.status().load
                assert not (load.running or load.waiting or load.pages.in_use or load.pages.quarantined), load
                assert load.pages.free + load.pages.cached == load.pages.total, load
            return True

        eventually(clean, seconds)


@contextmanager
def running_pool(*arguments, **settings):
    pool = Pool(*arguments, **settings)
    with ExitStack() as servers:
        for server in pool.servers:
            servers.enter_context(server)
        for server in pool.servers:
            server.wait_until_ready()
        if len(pool.servers) > 3:
            pool.wait_until_ready()
        yield pool
