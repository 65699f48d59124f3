"""`baton check`, and the same check for the commands that download a model. It runs in a process of its own, which
can have a worker's environment, and takes torch's memory with it when it ends."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from baton.config.settings import WorkerSettings
from baton.protocol.model_report import ModelReport
from baton.utils.errors import MODEL_REFUSED, BatonError
from baton.utils.parsing import parse_bytes, parse_json_object
from baton_cli.server_setup import refuse_misspelt_settings, require_engine

_TASKS = {"generate": "generation", "embed": "embeddings", "rerank": "reranking"}


def run_check(gpu_memory: str | None, memory: str | None, config_overrides: str | None, **flags: Any) -> None:
    """This machine's memory decides the exit status only if it was named: the model may be meant for another."""
    require_engine()
    refuse_misspelt_settings(os.environ)
    if gpu_memory and memory:
        raise BatonError("Give --gpu-memory or --memory, not both")
    if config_overrides is not None:
        flags["config_overrides"] = parse_json_object(config_overrides, "--config-overrides")
    flags["memory_bytes"] = _parse_size(memory, "--memory")
    settings, gpu_bytes = WorkerSettings.load(**flags), _parse_size(gpu_memory, "--gpu-memory")
    report = check_in_subprocess(os.environ, gpu_bytes=gpu_bytes, **flags)
    print(describe(settings.model, report), flush=True)
    if refusal := report.fit.refusal:
        if gpu_bytes or settings.memory_bytes:
            raise BatonError(f"{MODEL_REFUSED}: {refusal}")
        print(f"\nNot on this machine: {refusal}\nTo check it for another, give --gpu-memory or --memory.")


def require_servable(environment: Mapping[str, str], **flags: Any) -> ModelReport:
    """Raises unless a worker with this environment and these flags could serve its model here."""
    report = check_in_subprocess(environment, **flags)
    if report.fit.refusal:
        raise BatonError(f"{MODEL_REFUSED}: {report.fit.refusal}")
    return report


def check_in_subprocess(environment: Mapping[str, str], **flags: Any) -> ModelReport:
    command = [sys.executable, "-P", "-m", "baton.worker.model_check", json.dumps(flags)]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    if done.returncode:
        raise BatonError(f"The check of the model ended with status {done.returncode}")
    result: ModelReport | str = msgspec.json.decode(done.stdout.splitlines()[-1], type=ModelReport | str)
    if isinstance(result, str):
        raise BatonError(f"{MODEL_REFUSED}: {result}")
    return result


def describe(model: str, report: ModelReport) -> str:
    kv, fit, tasks = report.kv, report.fit, " and ".join(_TASKS[task] for task in report.tasks)
    facts = {
        "Commit": report.commit,
        "Model type": f"{report.model_type}, for {tasks}, from text{' and images' * report.takes_images}",
        "Implementation": ". ".join(filter(None, [report.implementation, report.fallback_reason])),
        "Weight format": ", ".join(
            [*report.quantization, "and the rest in " * bool(report.quantization) + report.dtype]
        ),
        "Draft tokens from": report.drafts_from,
        "Tool parser": report.parser,
        "Context": f"{report.context_tokens:,} tokens",
        "To download": report.download_bytes and size_text(report.download_bytes),
    }
    memory = {
        "Weights": size_text(report.weight_bytes),
        "Working memory": size_text(report.working_bytes),
        "KV for a token": kv and f"{size_text(kv.token_bytes)}, in {kv.dtype}",
        "KV for a full context": kv and size_text(kv.context_bytes),
        "State for a request": kv and kv.state_bytes and size_text(kv.state_bytes),
        "Available": f"{size_text(fit.total_bytes)}, which is {fit.origin}",
        "KV pool": fit.pool_tokens and f"{fit.pool_tokens:,} tokens",
        "State pool": kv
        and fit.state_slots
        and f"{fit.state_slots:,} slots, in {size_text(fit.state_slots * kv.state_bytes)}",
    }
    if 0 < fit.context_tokens < report.context_tokens:
        memory["KV pool"] = f"{memory['KV pool']}, which shortens the context to {fit.context_tokens:,}"
    heading = f"Memory of each of {report.tensor_parallel} ranks" if report.tensor_parallel > 1 else "Memory"
    verdict = f"Baton supports {model}, but it does not fit" if fit.refusal else f"Baton can load {model}"
    return "\n".join([verdict, *_rows(facts), heading, *_rows(memory)])


def size_text(size: int) -> str:
    for unit, shift in ("GiB", 30), ("MiB", 20):
        if size >> shift:
            return f"{size / (1 << shift):,.1f} {unit}"
    return f"{size / 1024:.1f} KiB"


def _rows(values: Mapping[str, object]) -> list[str]:
    return [f"  {name:<23}{value}" for name, value in values.items() if value]


def _parse_size(text: str | None, flag: str) -> int | None:
    if text is None:
        return None
    try:
        size = parse_bytes(text)
    except ValueError as error:
        raise BatonError(f"{flag} {error}") from None
    if not size:
        raise BatonError(f"{flag} must be more than 0")
    return size
