"""The subcommands of `baton`. Each imports what it needs when it runs, so that the base install needs no torch."""

import importlib.metadata
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.config.settings import ApiSettings, RouterSettings, WorkerSettings
from baton.config.spec import ROLES, Role, is_in_redis
from baton.protocol.wire import WORKER_PROTOCOL
from baton.utils.errors import BatonError
from baton_cli.local import parent_watch
from baton_cli.server_setup import require_engine, set_up_server

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_MODEL_HELP = "A Hugging Face hub id, /folder, ./folder or redis://host:port/name."
_ADDRESS_HELP = "http://host:port, or dns://name:port for a headless Service. May be repeated."
_IN_PODS = "Parts of a pool"

Model = Annotated[str | None, typer.Argument(help=_MODEL_HELP, show_default=False)]
Host = Annotated[str | None, typer.Option(help="Where to listen; * is every interface. Default: 127.0.0.1.")]
Port = Annotated[int | None, typer.Option(help="Default: 8000.")]
DType = Annotated[str | None, typer.Option(help="bfloat16, float16 or float32. Default: the checkpoint's.")]
DraftModel = Annotated[
    str | None, typer.Option(metavar="MODEL", help="A smaller model with the same tokenizer, for speculative decoding.")
]
SpeculativeTokens = Annotated[
    int | None,
    typer.Option(metavar="N", help="The most draft tokens in a step. Default: 8 with a draft model, else 0."),
]
Quantization = Annotated[str | None, typer.Option(help="int8, int4 or fp8, made from 16-bit weights as they load.")]
Addresses = Annotated[list[str] | None, typer.Option(help=_ADDRESS_HELP)]
# The operator passes this, so that an image of another release exits and its pod never counts as ready.
Protocol = Annotated[int | None, typer.Option(hidden=True)]


def _count(meaning: str) -> Any:
    return typer.Option(min=1, max=10**8, metavar="N", help=meaning)


def _print_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("baton-serving"))
        raise typer.Exit


@app.callback()
def _baton(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Disaggregated LLM serving. A setting comes from a flag, else a BATON_* variable, else BATON_CONFIG_FILE."""


@app.command()
def up(
    model: Model = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", help="An InferencePool manifest.")] = None,
    host: Host = None,
    port: Port = None,
) -> None:
    """Run a pool as processes on this machine. With no argument, it serves a small model."""
    from baton_cli.local.up import run_pool

    require_engine()
    run_pool(model, file, set_up_server(ApiSettings, host=host, port=port))


@app.command()
def serve(
    model: Model = None,
    host: Host = None,
    port: Port = None,
    dtype: DType = None,
    quantization: Quantization = None,
    draft_model: DraftModel = None,
    speculative_tokens: SpeculativeTokens = None,
) -> None:
    """Serve a model from one worker, which does both prefill and decode."""
    options = {"dtype": dtype, "quantization": quantization}
    drafts = {"draft_model": draft_model, "speculative_tokens": speculative_tokens}
    _run_worker("decode", set_up_server(WorkerSettings, model=model, host=host, port=port, **options, **drafts))


@app.command()
def check(
    model: Model = None,
    revision: Annotated[str | None, typer.Option(help="The hub's branch, tag or commit. Default: main.")] = None,
    tensor_parallel: Annotated[int | None, typer.Option(metavar="N", help="The number of ranks. Default: 1.")] = None,
    dtype: DType = None,
    quantization: Quantization = None,
    draft_model: DraftModel = None,
    kv_dtype: Annotated[str | None, typer.Option(help="fp8 stores the KV cache in 8 bits.")] = None,
    max_context_tokens: Annotated[int | None, typer.Option(metavar="N", help="Default: the model's limit.")] = None,
    implementation: Annotated[str | None, typer.Option(help="native or transformers. Default: auto.")] = None,
    config_overrides: Annotated[str | None, typer.Option(metavar="JSON", help="Merged into config.json.")] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Free memory of each GPU, such as 80Gi.")
    ] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Memory of a CPU worker, such as 32Gi.")] = None,
) -> None:
    """Say whether a model loads and how much memory it needs, without downloading its weights."""
    from baton_cli.check import run_check

    run_check(
        gpu_memory,
        memory,
        config_overrides,
        model=model,
        model_revision=revision,
        draft_model=draft_model,
        tensor_parallel=tensor_parallel,
        dtype=dtype,
        quantization=quantization,
        kv_dtype=kv_dtype,
        max_context_tokens=max_context_tokens,
        implementation=implementation,
    )


@app.command()
def push(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub id, /folder or ./folder.")],
    url: Annotated[str, typer.Argument(help="redis://host:port/name. A password goes in REDIS_PASSWORD.")],
    revision: Annotated[str, typer.Option(help="The hub's branch, tag or commit.")] = "main",
) -> None:
    """Store a model in Redis, from where workers start with no hub access."""
    require_engine()
    from tqdm import tqdm

    from baton.store.weights.checkpoint import read_checkpoint
    from baton.store.weights.pushed import ModelPusher
    from baton.store.weights.source import fetch_model

    if is_in_redis(model):
        raise BatonError("The model comes first, as a hub id or a folder: baton push MODEL redis://host:port/name")
    upload = ModelPusher(url)
    checkpoint = read_checkpoint(fetch_model(model, revision, progress=True))
    with tqdm(desc=upload.place, unit="B", unit_scale=True, file=sys.stderr) as bar:
        upload.run(checkpoint, bar.reset, bar.update)
    print(f"Pushed {len(checkpoint.tensors)} tensors. Serve them with `source: {upload.place}`.")


@app.command()
def plan(
    file: Annotated[Path, typer.Option("--file", "-f", help="An InferencePool manifest.", show_default=False)],
    trace: Annotated[Path | None, typer.Option(help="Requests, as Azure's CSV or Mooncake's JSON lines.")] = None,
    rate: Annotated[float | None, typer.Option(help="Requests a second. A trace is sped up or slowed to it.")] = None,
    prompt_tokens: Annotated[int | None, _count("Prompt tokens of each request, without a trace.")] = None,
    answer_tokens: Annotated[int | None, _count("Output tokens of each request, without a trace.")] = None,
    first_token_ms: Annotated[int | None, _count("The TTFT target. Default: the manifest's.")] = None,
    inter_token_ms: Annotated[int | None, _count("The ITL target. Default: the manifest's.")] = None,
    profile: Annotated[Path | None, typer.Option(help="A saved profile.json. Default: measure a worker.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the manifest, the plot and the profile.")] = Path("plan"),
) -> None:
    """Find the cheapest pool, split or colocated, that meets two latency targets on a workload."""
    from baton_cli.plan import LoadOptions, run_plan

    load = LoadOptions(trace, rate, prompt_tokens, answer_tokens)
    run_plan(file, load, first_token_ms, inter_token_ms, profile, out)


@app.command()
def chat(
    prompt: Annotated[str | None, typer.Argument(help="Answer this and exit.", show_default=False)] = None,
    url: Annotated[str, typer.Option(help="The URL of a router or of `baton serve`.")] = "http://127.0.0.1:8000",
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
) -> None:
    """Talk to a running server. If it asks for a key, set BATON_API_KEYS."""
    from baton_cli.chat import chat

    chat(url, prompt, system)


def _add_worker_command(role: Role) -> None:
    @app.command(role, help=f"Run a {role} worker.", rich_help_panel=_IN_PODS)
    def worker(
        model: Model = None,
        host: Host = None,
        port: Port = None,
        dtype: DType = None,
        quantization: Quantization = None,
        worker_protocol: Protocol = None,
    ) -> None:
        if worker_protocol not in (None, WORKER_PROTOCOL):
            raise BatonError(f"--worker-protocol is {worker_protocol}, but this release speaks {WORKER_PROTOCOL}")
        settings = set_up_server(
            WorkerSettings, model=model, host=host, port=port, dtype=dtype, quantization=quantization
        )
        settings.required_pool_token()
        _run_worker(role, settings)


for _role in ROLES:
    _add_worker_command(_role)


@app.command(rich_help_panel=_IN_PODS)
def router(prefill: Addresses = None, decode: Addresses = None, host: Host = None, port: Port = None) -> None:
    """Run a router."""
    from baton_router.server import run_router

    settings = set_up_server(RouterSettings, prefill=prefill or None, decode=decode or None, host=host, port=port)
    run_router(settings, parent_watch.listener(settings))


@app.command(rich_help_panel=_IN_PODS)
def operator(
    namespace: Annotated[str | None, typer.Option(help="Namespaces to watch, with commas. Default: all.")] = None,
    image: Annotated[str | None, typer.Option(help="The router image.")] = None,
    worker_image: Annotated[str | None, typer.Option(help="The worker image of pools that set none.")] = None,
    host: Host = None,
    port: Port = None,
) -> None:
    """Run the Kubernetes operator."""
    from baton_operator.main import run
    from baton_operator.settings import OperatorSettings

    images = {"image": image, "worker_image": worker_image}
    run(set_up_server(OperatorSettings, namespace=namespace, host=host, port=port, **images))


@app.command(hidden=True)
def redis() -> None:
    """Run the Redis that `baton up` starts."""
    from baton_cli.local.redis_server import run_redis

    run_redis()


def _run_worker(role: Role, settings: WorkerSettings) -> None:
    from baton.store.weights.source import download
    from baton.worker.frontend.server import run_worker
    from baton_cli.check import require_servable

    require_engine()
    listener = parent_watch.listener(settings)
    if sys.stderr.isatty():
        flags = settings.model_dump(include={"model", "dtype", "quantization", "draft_model", "speculative_tokens"})
        download(settings.model, settings.model_revision, lambda _: require_servable(os.environ, **flags))
        if settings.draft_model and settings.max_draft_tokens:
            download(
                settings.draft_model, settings.draft_model_revision, lambda _: require_servable(os.environ, **flags)
            )
    run_worker(role, f"baton_{role}", settings, listener)
