"""The suite `adapters`: what a batch loses when its requests are spread over several LoRA adapters."""

import asyncio
import json
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import torch
from safetensors.torch import save_file

from baton.engine.lora.peft import Targets, lora_targets
from baton.models.registry import build_model
from baton.store.weights import files
from baton.store.weights.source import open_checkpoint
from baton.utils.errors import BatonError
from benchmarks.harness import servers
from benchmarks.loadgen import workloads
from benchmarks.loadgen.client import Client, random_prompt
from benchmarks.reporting.results import Samples, progress

ADAPTERS, RANK = 4, 16
NOTE = (
    f"One server gets batch for the base model, and batch spread over {ADAPTERS} adapters of rank {RANK} on every "
    "linear layer, in an order that is mirrored each time."
)


def random_adapter(folder: Path, targets: Targets, seed: int) -> Path:
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (_, (outputs, inputs), _, _) in targets.items():
        for letter, shape in ("A", (RANK, inputs)), ("B", (outputs, RANK)):
            weight = 0.02 * torch.randn(shape, generator=generator)
            tensors[f"base_model.model.{name}.lora_{letter}.weight"] = weight.bfloat16()
    folder.mkdir()
    save_file(tensors, folder / files.ADAPTER_WEIGHTS)
    (folder / files.ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder


async def measure(model: str, repeats: int) -> Samples:
    targets, samples = lora_targets(build_model(open_checkpoint(model).config)), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [random_adapter(Path(scratch, f"adapter-{seed}"), targets, seed) for seed in range(ADAPTERS)]
        listing = Path(scratch, "adapters.json")
        listing.write_text(json.dumps([{"name": each.name, "source": str(each)} for each in folders]))
        async with servers.serve(model, adapters_file=listing, kv_cache_tokens=servers.PAIR_KV_TOKENS) as server:
            kinds = {"off": [server.client], "on": [replace(server.client, model=each.name) for each in folders]}
            for clients in kinds.values():
                await _rate(clients, 64, 4)
            for repeat in range(repeats):
                progress(f"Adapters, {repeat + 1} of {repeats}")
                order = list(kinds)[:: -1 if repeat % 2 else 1]
                rates = {kind: await _rate(kinds[kind], workloads.TOKENS_IN, workloads.TOKENS_OUT) for kind in order}
                figures = {"off_tok_s": rates["off"], "on_tok_s": rates["on"], "speedup": rates["on"] / rates["off"]}
                for figure, value in figures.items():
                    samples["batch over adapters", figure].append(value)
            if await server.client.metric("baton_adapter_loads_total") < ADAPTERS:
                raise BatonError("The server did not load each adapter into a slot")
    return dict(samples)


async def _rate(clients: list[Client], tokens_in: int, tokens_out: int) -> float:
    began, asking = time.perf_counter(), list(islice(cycle(clients), workloads.REQUESTS["batch"]))
    with workloads.running(client.complete(random_prompt(tokens_in), tokens_out) for client in asking) as tasks:
        await asyncio.gather(*tasks)
    return len(asking) * tokens_out / (time.perf_counter() - began)
