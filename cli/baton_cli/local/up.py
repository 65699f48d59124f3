"""`baton up`: runs an InferencePool manifest as processes on this machine."""

import asyncio
import json
import logging
import os
import secrets
import shlex
import signal
import socket
import subprocess
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from pydantic import ValidationError

from baton.config import keys
from baton.config.environment import router_environment
from baton.config.hf_config import is_encoder
from baton.config.keys import FILE_VARIABLE, KEYS_VARIABLE
from baton.config.manifest import Manifest, read_pool
from baton.config.settings import ApiSettings
from baton.config.spec import ROLES, PoolSpec
from baton.store.weights.source import download
from baton.telemetry.logs import flush_logs
from baton.telemetry.tracing import tracing_enabled
from baton.transfer.transports import rdma
from baton.utils.cgroups import cpu_limit, memory_limit
from baton.utils.errors import MODEL_REFUSED, BatonError
from baton.utils.memfds import can_share_memfds
from baton.utils.parsing import explain
from baton.utils.sockets import listen, url_of
from baton_cli.check import require_servable, size_text
from baton_cli.local.adapters import LocalAdapters
from baton_cli.local.parent_watch import scratch_folder
from baton_cli.local.redis_server import plan_redis
from baton_cli.local.sharing import share_machine
from baton_cli.local.supervisor import ChildProcess, keep_running
from baton_cli.local.workers import Machine, cluster_only_fields, plan_workers

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROUTER_AND_SUPERVISOR_BYTES = 300 << 20
_PLACEMENT = "BATON_THREADS", "CUDA_VISIBLE_DEVICES"  # Workers that differ only in these count as alike.
_QUESTION = "Why is the sky blue?"
_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": _QUESTION}], "stream": True}),
    "embed": ("/v1/embeddings", {"input": _QUESTION}),
    "rerank": ("/v1/rerank", {"query": _QUESTION, "documents": ["Grass is green.", "Air scatters blue light most."]}),
}


def run_pool(model: str | None, file: Path | None, settings: ApiSettings) -> None:
    spec = (manifest := _read_manifest(model, file)).spec
    if not _api_keys(settings) and spec.router.api_key_secret_name:
        raise BatonError(f"spec.router.apiKeySecretName asks for API keys. Set {KEYS_VARIABLE} or {FILE_VARIABLE}.")
    keys.read_admin_keys(settings)  # A bad one is refused before a long download.
    if spec.transfer.transport == "rdma" and (obstacle := rdma.obstacle()):
        raise BatonError(f"spec.transfer.transport is rdma. {obstacle}")
    tracing_enabled(os.environ)  # Bad variables are refused before a long download.
    if ignored := cluster_only_fields(spec):
        log.info("These fields apply only on Kubernetes: %s", ", ".join(ignored))
    listener = listen(settings.host, settings.port)
    with scratch_folder() as scratch:
        children, variables = plan_redis(manifest, settings.redis_url, scratch)
        adapters = LocalAdapters(file, spec, scratch)
        plan_workers(spec.without_prefill(), _machine(), {})  # A bad plan is refused before a long download.
        config, commit = download(spec.model.source, spec.model.revision, partial(_check_workers, spec))
        spec = _for_model(spec, config)
        if commit:  # A restarted worker then ignores a branch that has moved in the hub's cache.
            spec = spec.with_model(revision=commit)
        variables |= _download_draft_model(spec)
        variables["BATON_STATE_FILE"] = settings.state_file or str(scratch / "state.json")
        children += _children(spec, listener, settings, variables | adapters.variables)
        adapters.publish(spec.model.adapters)
        with share_machine([each for each in children if each.command in ROLES], _machine(), os.environ, scratch):
            asyncio.run(_supervise(children, url_of(listener), settings, adapters))


def _download_draft_model(spec: PoolSpec) -> dict[str, str]:
    """Returns the variable that pins its commit. The manifest's draft model goes before one in the environment."""
    engine = spec.decode.engine
    source = engine.draft_model or os.environ.get("BATON_DRAFT_MODEL")
    if not source or engine.speculative_tokens == 0:
        return {}
    revision = os.environ.get("BATON_DRAFT_MODEL_REVISION") or "main"
    _, commit = download(source, revision, lambda _: _check_workers(spec, {}))
    return {"BATON_DRAFT_MODEL_REVISION": commit} if commit else {}


def _for_model(spec: PoolSpec, config: dict[str, Any]) -> PoolSpec:
    return spec.without_prefill() if is_encoder(config | spec.model.config_overrides) else spec


def _check_workers(spec: PoolSpec, config: dict[str, Any]) -> None:
    """Refuse, before the download, what a worker would refuse after it. Workers that are alike are checked once."""
    machine, reports, weights = _machine(), {}, 0
    workers = plan_workers(_for_model(spec, config), machine, os.environ)
    for worker in workers:
        kind = frozenset(item for item in worker.environment.items() if item[0] not in _PLACEMENT)
        if kind not in reports:
            reports[kind] = require_servable(worker.environment)
        weights += reports[kind].weight_bytes * reports[kind].tensor_parallel
    # With no memory limit, each worker has counted on the whole machine.
    if not machine.gpus and weights > (total := psutil.virtual_memory().total):
        raise BatonError(
            f"{MODEL_REFUSED}: Its {len(workers)} workers take {size_text(weights)} for weights, but this machine's "
            f"memory is {size_text(total)}. `baton serve` runs one worker."
        )


def _api_keys(settings: ApiSettings) -> list[str]:
    direct, from_files = keys.read_keys(settings)
    return direct + from_files


def _read_manifest(model: str | None, file: Path | None) -> Manifest:
    if file and model is not None:
        raise BatonError("Give a MODEL or --file, not both")
    if file:
        return read_pool(file)
    source = DEFAULT_MODEL if model is None else model
    try:
        spec = PoolSpec.model_validate({"model": {"source": source}, "routing": {"disaggregate": "always"}})
    except ValidationError as error:
        raise BatonError(explain(error, lambda _: "MODEL")) from None
    return Manifest("default", spec)


def _children(
    spec: PoolSpec, listener: socket.socket, settings: ApiSettings, variables: dict[str, str]
) -> list[ChildProcess]:
    # Only the router listens where the user said. The model is in the hub's cache before any child starts.
    common = {"BATON_POOL_TOKEN": secrets.token_urlsafe(), "BATON_HOST": "127.0.0.1", "BATON_BOOTSTRAP_PORT": "0"}
    common |= {"HF_HUB_OFFLINE": "1"} | variables
    if settings.admin_key:
        common[keys.ADMIN_VARIABLE] = settings.admin_key.get_secret_value()
    if settings.admin_key_file:
        common[keys.ADMIN_FILE_VARIABLE] = settings.admin_key_file
    inherited = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
    workers = [
        replace(worker, environment=worker.environment | common, listener=listen("127.0.0.1", 0))
        for worker in plan_workers(spec, _machine(), inherited)
    ]
    prefill, decode = (
        [url_of(worker.listener) for worker in workers if worker.command == role and worker.listener] for role in ROLES
    )
    environment = inherited | router_environment(spec, prefill, decode) | common | {"BATON_HOST": settings.host}
    if settings.api_keys is not None:
        environment[KEYS_VARIABLE] = settings.api_keys.get_secret_value()
    children = [*workers, ChildProcess("router", "router", environment, listener)]
    if service := os.environ.get("OTEL_SERVICE_NAME"):  # One name for all would hide which role a span is of.
        for child in children:
            child.environment["OTEL_SERVICE_NAME"] = f"{service}-{child.command}"
    return children


@cache
def _machine() -> Machine:
    limit, gpus = memory_limit(), _gpus()
    memory = limit and limit - _ROUTER_AND_SUPERVISOR_BYTES
    return Machine(max(1, int(cpu_limit())), memory, gpus, shares_weights=not gpus and can_share_memfds())


def _gpus() -> list[str]:
    """Ask the driver, because importing torch would cost the supervisor seconds."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


async def _supervise(children: list[ChildProcess], url: str, settings: ApiSettings, adapters: LocalAdapters) -> None:
    ready, stop = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def announce_ready() -> None:
        model, task, workers = await _wait_until_ready(url, settings)
        ready.set()
        await asyncio.to_thread(flush_logs)  # so that the message comes last
        keyed = bool(settings.api_keys or settings.api_keys_file)
        print(_ready_message(url, model, task, keyed) + _degraded_message(workers), flush=True)
        await stop.wait()

    processes = [keep_running(child, settings.log_format, ready) for child in children]
    tasks = [asyncio.create_task(each) for each in (*processes, announce_ready(), adapters.follow(), stop.wait())]
    ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        task.result()


async def _wait_until_ready(url: str, settings: ApiSettings) -> tuple[str, str, list[dict[str, Any]]]:
    """Wait until every worker is ready. Return the model's name, its main task, and the router's list of workers."""
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(), raise_for_status=True) as http:
        while True:
            try:
                headers = keys.bearer(_api_keys(settings))  # read each time: keys may rotate while a model loads
                async with http.get("/workers", headers=headers) as response:
                    workers = await response.json()
                if workers and all(worker["ready"] for worker in workers):
                    async with http.get("/v1/models", headers=headers) as response:
                        model = (await response.json())["data"][0]
                        return model["id"], model["tasks"][0], workers
            except (aiohttp.ClientError, BatonError):
                pass  # If the router has died, the supervisor says so. If its keys have gone, it says so itself.
            await asyncio.sleep(0.1)


def _ready_message(url: str, model: str, task: str, keyed: bool) -> str:
    path, fields = _EXAMPLES[task]
    # The shell fills the key in, so that no log holds it.
    key = f' -H "Authorization: Bearer ${{{KEYS_VARIABLE}%%,*}}"' if keyed else ""
    advice = f"With a key in {KEYS_VARIABLE}, try" if keyed else "Try"
    chat = f" `baton chat --url {url}`, or" if task == "generate" else ""
    return (
        f"\nServing {model} at {url}. That is also its status page. Ctrl-C stops it. {advice}{chat}:\n\n"
        f"  curl -N {shlex.quote(url + path)} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps({'model': model} | fields))}\n"
    )


def _degraded_message(workers: list[dict[str, Any]]) -> str:
    causes = sorted({(worker["role"], detail) for worker in workers for detail in worker["slow_paths"].values()})
    return "".join(f"\nA {role} worker is degraded. {detail}\n" for role, detail in causes)
