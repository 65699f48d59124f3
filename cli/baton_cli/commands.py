"""The subcommands of `baton`. Each imports what it needs when it runs, so that the base install needs no torch."""

import importlib.metadata
import importlib.util
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from baton.config.keys import ADMIN_VARIABLE, KEYS_VARIABLE
from baton.config.settings import ApiSettings, RouterSettings, ServerSettings, WorkerSettings
from baton.config.spec import Role
from baton.telemetry.logs import configure_logging
from baton.utils.errors import BatonError
from baton_cli.admin_key import default_admin_key_file
from baton_cli.env_check import refuse_misspelt_settings
from baton_cli.local import parent_watch

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_MODEL_HELP = "A Hugging Face hub id, /folder, ./folder or redis://host:port/name."
_ADDRESS_HELP = "http://host:port, or dns://name:port for a headless Service. May be repeated."
_IN_PODS = "Parts of a pool"

Model = Annotated[str | None, typer.Argument(help=_MODEL_HELP, show_default=False)]
Host = Annotated[str | None, typer.Option(help="Where to listen; * is every interface. Default: 127.0.0.1.")]
Port = Annotated[int | None, typer.Option(help="Default: 8000.")]
DType = Annotated[str | None, typer.Option(help="bfloat16, float16 or float32. Default: the checkpoint's.")]
Addresses = Annotated[list[str] | None, typer.Option(help=_ADDRESS_HELP)]
# The operator passes this, so that an image of another release exits and its pod never counts as ready.
Protocol = Annotated[int | None, typer.Option(hidden=True)]
Settings = TypeVar("Settings", bound=ServerSettings)


def _whole(meaning: str) -> Any:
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

    _require_engine()
    run_pool(model, file, _prepare(ApiSettings, host=host, port=port))


@app.command()
def serve(model: Model = None, host: Host = None, port: Port = None, dtype: DType = None) -> None:
    """Serve a model from one worker, which does both prefill and decode."""
    _run_worker("decode", _prepare(WorkerSettings, model=model, host=host, port=port, dtype=dtype))


@app.command()
def push(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub id, /folder or ./folder.")],
    url: Annotated[str, typer.Argument(help="redis://host:port/name. A password goes in REDIS_PASSWORD.")],
    revision: Annotated[str, typer.Option(help="The hub's branch, tag or commit.")] = "main",
) -> None:
    """Store a model in Redis, from where workers start with no hub access."""
    _require_engine()
    from baton_cli.push import push_model

    push_model(model, revision, url)


@app.command()
def plan(
    file: Annotated[Path, typer.Option("--file", "-f", help="An InferencePool manifest.", show_default=False)],
    trace: Annotated[Path | None, typer.Option(help="Requests, as Azure's CSV or Mooncake's JSON lines.")] = None,
    rate: Annotated[float | None, typer.Option(help="Requests a second. A trace is sped up or slowed to it.")] = None,
    prompt_tokens: Annotated[int | None, _whole("Of each request, without a trace.")] = None,
    answer_tokens: Annotated[int | None, _whole("Of each request, without a trace.")] = None,
    first_token_ms: Annotated[int | None, _whole("Default: the manifest's target.")] = None,
    inter_token_ms: Annotated[int | None, _whole("Default: the manifest's target.")] = None,
    profile: Annotated[Path | None, typer.Option(help="Of an earlier plan. Default: measure a worker here.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the manifest, the plot and the profile.")] = Path("plan"),
) -> None:
    """Find the cheapest pool, split or colocated, that meets two latency targets on a workload."""
    from baton_cli.plan import PlanOptions, run_plan

    asked = PlanOptions(file, trace, rate, prompt_tokens, answer_tokens, first_token_ms, inter_token_ms, profile, out)
    run_plan(asked, _require_engine)


@app.command()
def chat(
    prompt: Annotated[str | None, typer.Argument(help="Answer this and exit.", show_default=False)] = None,
    url: Annotated[str, typer.Option(help="Of a router or of `baton serve`.")] = "http://127.0.0.1:8000",
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
) -> None:
    """Talk to a running server. If it asks for a key, set BATON_API_KEYS."""
    from baton_cli.chat import chat

    chat(url, prompt, system)


@app.command(rich_help_panel=_IN_PODS)
def prefill(
    model: Model = None, host: Host = None, port: Port = None, dtype: DType = None, worker_protocol: Protocol = None
) -> None:
    """Run a prefill worker."""
    _run_member("prefill", worker_protocol, model=model, host=host, port=port, dtype=dtype)


@app.command(rich_help_panel=_IN_PODS)
def decode(
    model: Model = None, host: Host = None, port: Port = None, dtype: DType = None, worker_protocol: Protocol = None
) -> None:
    """Run a decode worker."""
    _run_member("decode", worker_protocol, model=model, host=host, port=port, dtype=dtype)


@app.command(rich_help_panel=_IN_PODS)
def router(prefill: Addresses = None, decode: Addresses = None, host: Host = None, port: Port = None) -> None:
    """Run a router."""
    from baton_router.server import run_router

    settings = _prepare(RouterSettings, prefill=prefill or None, decode=decode or None, host=host, port=port)
    run_router(settings, parent_watch.listener(settings))


@app.command(rich_help_panel=_IN_PODS)
def operator(
    namespace: Annotated[
        str | None, typer.Option(help="Watch only these namespaces, with commas. Default: all.")
    ] = None,
    image: Annotated[str | None, typer.Option(help="Of the routers.")] = None,
    worker_image: Annotated[str | None, typer.Option(help="Of workers whose pool names none.")] = None,
    host: Host = None,
    port: Port = None,
) -> None:
    """Run the Kubernetes operator."""
    from baton_operator.main import run
    from baton_operator.settings import OperatorSettings

    run(_prepare(OperatorSettings, namespace=namespace, image=image, worker_image=worker_image, host=host, port=port))


@app.command(hidden=True)
def redis() -> None:
    """The Redis of `baton up`."""
    from baton_cli.local.redis_server import run_redis

    run_redis()


def _prepare(kind: type[Settings], **flags: Any) -> Settings:
    """What every server does first."""
    parent_watch.exit_with_supervisor()
    refuse_misspelt_settings(os.environ)
    settings = kind.load(**flags)
    for secret in (KEYS_VARIABLE, ADMIN_VARIABLE, "BATON_POOL_TOKEN"):  # a child that needs one is handed it
        os.environ.pop(secret, None)
    configure_logging(settings.log_level, settings.log_format)
    if isinstance(settings, ApiSettings) and settings.admin_key is None and not settings.admin_key_file:
        settings = settings.model_copy(update={"admin_key_file": default_admin_key_file()})
    # Each stream takes a socket, and the usual soft limit is 256 or 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 16 if hard == resource.RLIM_INFINITY else hard, hard))
    return settings


def _run_member(role: Role, protocol: int | None, **flags: Any) -> None:
    from baton.protocol.wire import WORKER_PROTOCOL

    if protocol not in (None, WORKER_PROTOCOL):
        raise BatonError(f"--worker-protocol is {protocol}, but this release speaks {WORKER_PROTOCOL}")
    settings = _prepare(WorkerSettings, **flags)
    settings.required_pool_token()
    _run_worker(role, settings)


def _run_worker(role: Role, settings: WorkerSettings) -> None:
    from baton.store.weights.source import download
    from baton.worker.frontend.server import run_worker

    _require_engine()
    listener = parent_watch.listener(settings)
    if sys.stderr.isatty():
        download(settings.model, settings.model_revision)
    run_worker(role, f"baton_{role}", settings, listener)


def _require_engine() -> None:
    if not all(map(importlib.util.find_spec, ["torch", "safetensors", "numpy"])):
        raise BatonError("This install cannot run a model. Install Baton with its [cpu] or [cuda] extra.")
