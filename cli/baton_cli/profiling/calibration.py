"""How much slower a CPU worker's steps are in service than on the stopwatch.

Its front, its transfers, the router and the other workers take from the same cores and memory. So a real pool gets a
short fixed load, which has nothing to do with the user's, and the simulator gets the same.
"""

import asyncio
import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
from msgspec.structs import replace

from baton.config.spec import API_VERSION, KIND, PoolSpec
from baton.utils.errors import BatonError
from baton_cli.local.parent_watch import PIPE_VARIABLE
from baton_cli.local.scratch import scratch_folder
from baton_sim.planner.fitting import fit_slowdown
from baton_sim.planner.profile import Profile, ProfiledCosts, Slowdown
from baton_sim.planner.replay import PoolLayout, Replay, RequestTiming
from baton_sim.planner.traces import TraceRequest

GREETING = re.compile(r"Serving (.*) at (http\S+)\. ")  # of `baton up`
_SECONDS = 10.0
_KV_TOKENS = 4096
_AT_ONCE, _MOST_TURNS = 2, 8  # requests on each colocated worker, and how many times over
_PROMPT_TOKENS, _ANSWER_TOKENS = 256, 32
_TOKEN_IDS = range(10, 100)
_TIMEOUT_SECONDS = 3600


def calibrate(spec: PoolSpec, profile: Profile, layout: PoolLayout, environment: dict[str, str]) -> Slowdown:
    """Of the steps in this layout, of workers that are all like the profile's decode worker."""
    worker = replace(profile.decode, kv_tokens=min(_KV_TOKENS, profile.decode.kv_tokens), slowdown=Slowdown())
    costs, room = ProfiledCosts(worker), worker.context_tokens // 4
    request = TraceRequest(0, min(_PROMPT_TOKENS, room), min(_ANSWER_TOKENS, room))
    turn = _AT_ONCE * costs.prompt(0, request.tokens_in, worker.batch_tokens)
    turn += 0 if layout.prefill else request.tokens_out * costs.step(_AT_ONCE, 0)
    turns = min(_MOST_TURNS, max(2, round(_SECONDS / turn)))
    requests = [request] * ((layout.prefill or layout.decode) * _AT_ONCE * turns)
    engine = {"tensorParallel": spec.decode.engine.tensor_parallel, "kvCacheTokens": worker.kv_tokens}
    decode_engine = engine if layout.prefill else engine | {"maxRequests": _AT_ONCE}
    pool = {
        "model": spec.model.model_dump(by_alias=True, exclude_unset=True, exclude={"adapters"}),
        "kvCache": spec.kv_cache.model_dump(by_alias=True, exclude_unset=True, include={"dtype", "page_size"}),
        "transfer": spec.transfer.model_dump(by_alias=True, exclude_unset=True),
        "prefill": {"replicas": layout.prefill, "engine": engine},
        "decode": {"replicas": layout.decode, "engine": decode_engine},
        "routing": {"disaggregate": layout.disaggregate, "queueTimeoutSeconds": _TIMEOUT_SECONDS},
    }
    with _serving(pool, environment) as (model, url):
        try:
            deliveries = asyncio.run(_time(model, url, requests, layout.decode))
        except aiohttp.ClientError as error:
            raise BatonError(f"A request failed while a pool was measured: {error}") from None

    def simulate(slowdown: Slowdown) -> list[RequestTiming]:
        slowed = replace(profile, decode=replace(worker, slowdown=slowdown), prefill=None)
        return Replay(PoolSpec.model_validate(pool), slowed, layout, requests).run()

    return fit_slowdown(deliveries, simulate)


@contextmanager
def _serving(pool: dict[str, Any], environment: dict[str, str]) -> Iterator[tuple[str, str]]:
    """`baton up` on a free port. It ends when the pipe does, however this process leaves."""
    theirs, ours = os.pipe()
    with scratch_folder() as folder, Path(folder, "log").open("w+") as log, open(theirs, "rb"):
        manifest = Path(folder, "pool.yaml")
        document = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "plan"}, "spec": pool}
        manifest.write_text(json.dumps(document))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "baton_cli", "up", "--file", manifest, "--port", "0"],
            env=environment | {PIPE_VARIABLE: str(theirs)},
            pass_fds=[theirs],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        )
        with process, open(ours, "wb"):
            greetings = (GREETING.match(line) for line in process.stdout or ())
            if not (found := next(filter(None, greetings), None)):
                log.seek(0)
                raise BatonError(f"A pool could not start, in order to be measured:\n{log.read()[-4000:]}")
            yield found[1], found[2]
            process.terminate()  # so that its workers have gone before anything else is timed
            process.wait()


async def _time(model: str, url: str, requests: list[TraceRequest], workers: int) -> list[RequestTiming]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, raise_for_status=True) as http:

        async def send(request: TraceRequest) -> RequestTiming:
            body = {"model": model, "prompt": random.choices(_TOKEN_IDS, k=request.tokens_in), "stream": True}
            body |= {"max_tokens": request.tokens_out, "ignore_eos": True}
            delivery = RequestTiming(time.perf_counter())
            async with http.post("/v1/completions", json=body) as reply:
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        delivery.tokens.append(time.perf_counter())
                        if error := json.loads(line.removeprefix(b"data:")).get("error"):
                            raise aiohttp.ClientPayloadError(error)
            delivery.ended = True
            return delivery

        await asyncio.gather(*(send(TraceRequest(0, 16, 4)) for _ in range(workers * _AT_ONCE)))
        return list(await asyncio.gather(*map(send, requests)))
