"""Measures how much slower a CPU worker's steps are in a serving pool than when they are timed alone.

Its frontend, its KV transfers, the router and the other workers use the same cores and memory. So a real pool gets a
short fixed load, and the slowdown is fitted until the simulator matches it on the same load.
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
from typing import Any

import aiohttp
from msgspec.structs import replace

from baton.config.spec import API_VERSION, KIND, PoolSpec
from baton.utils.errors import BatonError
from baton_cli.local.parent_watch import PIPE_VARIABLE, scratch_folder
from baton_sim.planner.fitting import fit_slowdown
from baton_sim.planner.profile import Profile, ProfiledCosts, Slowdown
from baton_sim.planner.replay import PoolLayout, Replay, RequestTiming
from baton_sim.planner.traces import TraceRequest

READY_MESSAGE = re.compile(r"Serving (.*) at (http\S+)\. ")  # of `baton up`
_SECONDS = 10.0
_KV_TOKENS = 4096
_CONCURRENCY, _MAX_ROUNDS = 2, 8  # concurrent requests on each worker, and the most rounds of them
_PROMPT_TOKENS, _ANSWER_TOKENS = 256, 32
_TOKEN_IDS = range(10, 100)
_TIMEOUT_SECONDS = 3600


def calibrate(spec: PoolSpec, profile: Profile, layout: PoolLayout, environment: dict[str, str]) -> Slowdown:
    """Measure the slowdown in this layout, with every worker sized like the profile's decode worker."""
    worker = replace(profile.decode, kv_tokens=min(_KV_TOKENS, profile.decode.kv_tokens), slowdown=Slowdown())
    costs, max_tokens = ProfiledCosts(worker), worker.context_tokens // 4
    request = TraceRequest(0, min(_PROMPT_TOKENS, max_tokens), min(_ANSWER_TOKENS, max_tokens))
    round_seconds = _CONCURRENCY * costs.prompt(0, request.tokens_in, worker.batch_tokens)
    round_seconds += 0 if layout.prefill else request.tokens_out * costs.step(_CONCURRENCY, 0)
    rounds = min(_MAX_ROUNDS, max(2, round(_SECONDS / round_seconds)))
    requests = [request] * ((layout.prefill or layout.decode) * _CONCURRENCY * rounds)
    engine = {"tensorParallel": spec.decode.engine.tensor_parallel, "kvCacheTokens": worker.kv_tokens}
    decode_engine = engine if layout.prefill else engine | {"maxRequests": _CONCURRENCY}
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
            timings = asyncio.run(_time(model, url, requests, layout.decode))
        except aiohttp.ClientError as error:
            raise BatonError(f"A request failed while a pool was measured: {error}") from None

    def simulate(slowdown: Slowdown) -> list[RequestTiming]:
        slowed = replace(profile, decode=replace(worker, slowdown=slowdown), prefill=None)
        return Replay(PoolSpec.model_validate(pool), slowed, layout, requests).run()

    return fit_slowdown(timings, simulate)


@contextmanager
def _serving(pool: dict[str, Any], environment: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Run `baton up` on a free port, and yield its model and URL. It exits with this process."""
    theirs, ours = os.pipe()
    with scratch_folder() as folder, (folder / "log").open("w+") as log, open(theirs, "rb"):
        manifest = folder / "pool.yaml"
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
            matches = (READY_MESSAGE.match(line) for line in process.stdout or ())
            if not (found := next(filter(None, matches), None)):
                log.seek(0)
                raise BatonError(f"The pool to be measured could not start:\n{log.read()[-4000:]}")
            yield found[1], found[2]
            process.terminate()  # so that its workers have gone before anything else is timed
            process.wait()


async def _time(model: str, url: str, requests: list[TraceRequest], workers: int) -> list[RequestTiming]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, raise_for_status=True) as http:

        async def send(request: TraceRequest) -> RequestTiming:
            body = {"model": model, "prompt": random.choices(_TOKEN_IDS, k=request.tokens_in), "stream": True}
            body |= {"max_tokens": request.tokens_out, "ignore_eos": True}
            timing = RequestTiming(time.perf_counter())
            async with http.post("/v1/completions", json=body) as reply:
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        timing.tokens.append(time.perf_counter())
                        if error := json.loads(line.removeprefix(b"data:")).get("error"):
                            raise aiohttp.ClientPayloadError(error)
            timing.ended = True
            return timing

        await asyncio.gather(*(send(TraceRequest(0, 16, 4)) for _ in range(workers * _CONCURRENCY)))
        return list(await asyncio.gather(*map(send, requests)))
