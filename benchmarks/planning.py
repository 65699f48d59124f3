"""`baton plan` against real pools on this machine, and its time to answer for a pool of about 16 workers."""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from baton.config.spec import PoolSpec
from baton.utils.errors import BatonError
from baton_cli.local.up import DEFAULT_MODEL
from baton_cli.profiling.profiler import measure
from baton_sim.planner.evaluate import Latencies
from baton_sim.planner.profile import Profile, ProfiledCosts
from baton_sim.planner.replay import PoolLayout, Replay, RequestTiming
from baton_sim.planner.traces import TraceRequest
from baton_sim.planner.workload import poisson
from benchmarks.harness import servers
from benchmarks.loadgen.client import Client, random_prompt
from benchmarks.loadgen.workloads import running, warm_up
from benchmarks.reporting import report
from benchmarks.reporting.results import progress
from benchmarks.run import count, rate

LAYOUTS = {
    "one": PoolLayout(0, 1),
    "two": PoolLayout(0, 2),
    "pair": PoolLayout(1, 1, "always"),
    "auto": PoolLayout(1, 1, "auto"),
}
TARGETS = {"firstTokenMs": 3000, "interTokenMs": 200}
PROMPT_TOKENS, ANSWER_TOKENS = 192, 48
TOLERANCE = 0.2
EXAMPLES = Path(__file__).parents[1] / "examples"
LARGE = {
    "CPU": ("laptop.yaml", "laptop-profile.json", "--rate=10 --prompt-tokens=256 --answer-tokens=64", 3000, 100),
    "GPU": ("gpu-rdma.yaml", "gpu-profile.json", "--rate=120 --prompt-tokens=2000 --answer-tokens=200", 1000, 30),
}


def pool_of(model: str, layout: PoolLayout) -> dict[str, Any]:
    engine = {"kvCacheTokens": servers.PAIR_KV_TOKENS}
    return {
        "model": {"source": model},
        "prefill": {"replicas": layout.prefill, "engine": engine},
        "decode": {"replicas": layout.decode, "engine": engine},
        "routing": {"disaggregate": layout.disaggregate},
        "targets": TARGETS,
    }


def requests_for(profile: Profile, layout: PoolLayout, load: float, number: int, seed: int) -> list[TraceRequest]:
    """Requests at the rate at which prefill alone takes this share of the time of the workers that may prefill."""
    seconds = ProfiledCosts(profile.worker("prefill" if layout.prefill else "decode")).prompt(
        0, PROMPT_TOKENS, profile.decode.batch_tokens
    )
    readers = layout.prefill or layout.decode / 1.5  # which also have the answers to write
    return poisson(load * readers / seconds, number, PROMPT_TOKENS, ANSWER_TOKENS, seed)


async def replay(client: Client, requests: list[TraceRequest]) -> list[RequestTiming]:
    start = time.perf_counter() - requests[0].seconds

    async def send(request: TraceRequest) -> RequestTiming:
        # Sampled as by default, which is how a profile is made.
        body = {"prompt": random_prompt(request.tokens_in), "max_tokens": request.tokens_out, "ignore_eos": True}
        await asyncio.sleep(start + request.seconds - time.perf_counter())
        return RequestTiming(start + request.seconds, (await client.stream("completions", body)).chunks, ended=True)

    with running(map(send, requests)) as tasks:
        return list(await asyncio.gather(*tasks))


async def compare(model: str, name: str, load: float, number: int, seed: int) -> list[list[str]]:
    """The pool is up and idle while the profile is made, so that the run follows at once. The prediction is first."""
    layout = LAYOUTS[name]
    spec = PoolSpec.model_validate(pool := pool_of(model, layout))
    async with servers.up(pool, layout.prefill + layout.decode) as server:
        profile = await asyncio.to_thread(measure, spec)
        progress("Running the real pool")
        requests = requests_for(profile, layout, load, number, seed)
        predicted = Latencies.of(Replay(spec, profile, layout, requests).run())
        alone = Latencies.of(Replay(spec, profile, layout, requests[:1]).run())
        await warm_up(server.client)
        measured = Latencies.of(await replay(server.client, requests))
    heading = [name, f"{number / requests[-1].seconds:.2f}"]
    figures = ["TTFT, median", "TTFT, 90th", "ITL, median", "highest ITL, median", "highest ITL, 90th"]
    return [
        [*heading, figure, *(f"{1000 * each:.1f}" for each in (idle, ours, real)), _error(ours, real, index in (0, 2))]
        for index, (figure, idle, ours, real) in enumerate(zip(figures, alone, predicted, measured, strict=True))
    ]


def _error(predicted: float, measured: float, has_target: bool) -> str:
    error = predicted / measured - 1
    return f"{error:+.0%}{', missed' if has_target and abs(error) > TOLERANCE else ''}"


def time_plan(name: str) -> list[str]:
    """Time the whole command, with a saved profile."""
    manifest, profile, workload, first, inter = LARGE[name]
    files = [f"--file={EXAMPLES / manifest}", f"--profile={EXAMPLES / profile}"]
    flags = [*workload.split(), f"--first-token-ms={first}", f"--inter-token-ms={inter}"]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        done = subprocess.run(
            [servers.BATON, "plan", *files, *flags, f"--out={folder}"], stdout=subprocess.PIPE, text=True
        )
    if done.returncode:
        raise BatonError(f"`baton plan` failed for the {name} profile")
    return [name, " ".join(flags), done.stdout.splitlines()[-2], f"{time.perf_counter() - began:.0f}"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"some of {', '.join([*LAYOUTS, *LARGE])}; default: all")
    add("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    add("--requests", type=count, default=50, metavar="N", help="for each real pool; default: %(default)s")
    add("--load", type=rate, default=0.5, help="about how busy its workers are with prompts; default: %(default)s")
    add("--seed", type=int, default=0, help="of the arrivals; default: %(default)s")
    options = parser.parse_args(arguments)
    if unknown := set(names := options.names or [*LAYOUTS, *LARGE]) - {*LAYOUTS, *LARGE}:
        parser.error(f"unknown name {min(unknown)}")
    compared = [["layout", "requests/s", "figure, ms", "alone", "predicted", "measured", "error"]]
    timed = [["profile", "workload", "answer", "seconds"]]
    try:
        for name in names:
            progress(name)
            if name in LAYOUTS:
                compared += asyncio.run(compare(options.model, name, options.load, options.requests, options.seed))
            else:
                timed.append(time_plan(name))
    except BatonError as error:
        sys.exit(f"Error: {error}")
    print(report.processor(), *(report.markdown(rows) for rows in (compared, timed) if rows[1:]), sep="\n\n")


if __name__ == "__main__":
    main()
