"""The settings of each server: a flag, else a BATON_* variable, else the YAML file named by BATON_CONFIG_FILE."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, InitSettingsSource, NoDecode, SettingsError

from baton.utils.errors import BatonError
from baton.utils.parsing import TextRule, explain, parse_bytes, read_yaml

Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
QueueTimeoutSeconds = Annotated[int, Field(ge=1, le=86400)]
ImplementationChoice = Literal["auto", "native", "transformers"]
Quantization = Literal["int8", "int4", "fp8"]
ParserChoice = Literal[
    "auto",
    "none",
    "deepseek_v3",
    "deepseek_v31",
    "glm45",
    "glm47",
    "granite",
    "hermes",
    "kimi_k2",
    "llama3",
    "minimax_m2",
    "mistral",
    "nemotron_json",
    "openai",
    "phi4_mini_json",
    "qwen3",
    "qwen3_coder",
    "qwen3_xml",
    "smollm2",
    "xlam",
]
LogFormat = Literal["text", "json"]
KVDTypeChoice = Literal["auto", "fp8"]
TransportChoice = Literal["auto", "nixl", "rdma", "tcp"]
TransferBackend = Literal["ucx", "libfabric"]
CacheScope = Literal["key", "pool"]
Disaggregate = Literal["auto", "always"]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]
PageSize = Literal[1, 2, 4, 8, 16, 32, 64, 128, 256]

HTTP_PORT, BOOTSTRAP_PORT = 8000, 8998  # The operator's pod templates rely on these defaults.
MAX_DRAFT_TOKENS = 16  # of one stream in one step
ROUTER_PROBE_PATH = "/internal/accepting"  # the readiness probe of a router's pod
SHARED_KV_BYTES = 1 << 30
MAX_TENSOR_PARALLEL = 64
DRAFT_MODEL_TOKENS = 8  # the default of `speculative_tokens` with a draft model
QUEUE_TIMEOUT_SECONDS = 60  # the default when `queue_timeout_seconds` is unset
MEDIA_HOST = r"((\*\.)?[-A-Za-z0-9_.]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?"
ORIGIN = TextRule(
    r"\*|[a-z][-a-z0-9+.]*://([-a-z0-9_.]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?",
    "must be * or an origin such as https://app.example.com:8443, in lower case and with no path",
)


def _split_on_commas(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _parse_digits(value: object) -> object:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _join_with_commas(value: object) -> object:
    return ",".join(value) if isinstance(value, list) and all(isinstance(item, str) for item in value) else value


# A blank setting normally counts as unset. A blank key is an error, so that a missing key never leaves a server open.
_KEY_SETTINGS = ("api_keys", "api_keys_file", "admin_key")

_Item = TypeVar("_Item")
CommaSeparated = Annotated[list[_Item], NoDecode, BeforeValidator(_split_on_commas)]


class SharedOptions(BaseModel, use_attribute_docstrings=True, defer_build=True):
    """Fields that are both settings and manifest fields, with the same name and meaning."""


class ModelOptions(SharedOptions):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The data type of the weights and the KV cache. `auto` uses the checkpoint's."""
    implementation: ImplementationChoice = "auto"
    """Which code runs the model. `auto` uses Baton's native implementation if there is one, and else transformers."""
    quantization: Quantization | None = None
    """Quantize a 16-bit checkpoint's layers and experts as they load. Leave it unset for a quantized checkpoint."""
    max_context_tokens: Annotated[int, Field(ge=2, le=2**31 - 1)] | None = None
    """The most tokens in a prompt and its output together. Default: the model's limit."""
    config_overrides: dict[str, Any] = {}
    """A mapping that is merged into the checkpoint's config.json."""
    parser: ParserChoice = "auto"
    """The parser for tool calls and reasoning. `auto` detects it from the chat template."""


class EngineOptions(SharedOptions):
    tensor_parallel: Annotated[int, Field(ge=1, le=MAX_TENSOR_PARALLEL)] = 1
    """The number of GPUs of one node over which each worker shards the model."""
    kv_cache_tokens: Count | None = None
    """The size of each worker's KV cache, in tokens. Default: what fits in its memory."""
    max_batch_tokens: Count | None = None
    """The most tokens in one step. Longer prompts use chunked prefill. Default: chosen by device."""
    max_requests: Count = 256
    """The most requests that a worker runs at once."""
    max_adapters: Annotated[int, Field(ge=1, le=64)] = 4
    """The most LoRA adapters that a worker's running requests may use at once."""
    prefix_cache: bool = True
    """Keep the KV of finished requests for later prompts with the same prefix."""


class DecodeOptions(SharedOptions):
    speculative_tokens: Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] | None = None
    """The most draft tokens for a stream in one step. They come from the draft model or the checkpoint's MTP head,
    and from n-gram lookup. They do not change the output, beyond rounding. 0 turns them off. Default: 8 with a draft
    model, and else 0."""
    draft_model: str | None = None
    """A smaller model with the same tokenizer, which proposes draft tokens: a hub id, /folder, ./folder or
    redis://host:port/name."""

    @property
    def max_draft_tokens(self) -> int:
        default = DRAFT_MODEL_TOKENS if self.draft_model else 0
        return default if self.speculative_tokens is None else self.speculative_tokens


class RoutingOptions(SharedOptions):
    disaggregate: Disaggregate = "auto"
    """`always` sends every prompt longer than one token to a prefill worker. `auto` decides for each request."""
    queue_timeout_seconds: QueueTimeoutSeconds | None = None
    """How long a request may wait for a ready worker, and then as long again to be admitted by it.
    Default: it waits until the pool has made no progress for 60 s."""
    shared_queue: bool = False
    """Routers queue requests and keep their output in Redis, so that a response survives its router."""


class TargetOptions(SharedOptions):
    first_token_ms: Count | None = None
    """The TTFT target, in milliseconds. Prefill is autoscaled to meet it, and while a prefill worker is well within it,
    `disaggregate: auto` does not move that worker's prompts to decode."""
    inter_token_ms: Count | None = None
    """The ITL target, in milliseconds. Decode is autoscaled to meet it, and sizes its own prefill chunks to stay within
    it. Default: twice a decode-only step under `disaggregate: auto` with a prefill worker ready, and else no limit."""


class _Environment(EnvSettingsSource):
    def __call__(self) -> dict[str, Any]:
        blank = [name for name in _KEY_SETTINGS if os.environ.get(f"BATON_{name.upper()}") == ""]
        found = (super().__call__() | {name: "" for name in blank if name in self.settings_cls.model_fields}).items()
        # Kubernetes gives every pod BATON_PORT=tcp://... when its namespace has a Service named `baton`.
        return {name: value for name, value in found if not (name.endswith("port") and str(value).startswith("tcp://"))}


class ServerSettings(BaseSettings, SharedOptions, env_prefix="BATON_", env_ignore_empty=True):
    model_config = {"frozen": True, "protected_namespaces": ()}

    host: str = "127.0.0.1"
    """The address to listen on. `*` is every interface."""
    port: Port = HTTP_PORT
    """The HTTP port."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level that is logged."""
    log_format: LogFormat = "text"
    """`json` writes one JSON object on each line."""
    pool_token: SecretStr | None = None
    """The secret with which a pool's routers and workers authenticate each other. Each of them needs it."""

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        from_file = {name: value for name, value in _read_config_file(cls).items() if name in cls.model_fields}
        return sources["init_settings"], _Environment(cls), InitSettingsSource(cls, from_file)

    def required_pool_token(self) -> str:
        token = self.pool_token.get_secret_value().strip() if self.pool_token else ""
        if not token or not token.isascii() or not token.isprintable():
            raise BatonError("Bad setting: pool_token (BATON_POOL_TOKEN): it is required, in printable ASCII")
        return token

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Read the settings. A flag whose value is None counts as not given."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            raise BatonError(f"Bad setting: {explain(error, _with_variable_name)}") from None
        except SettingsError as error:
            raise BatonError(f"Bad setting: {error}: {error.__cause__}") from None


class ApiSettings(ServerSettings):
    api_keys: Annotated[SecretStr | None, BeforeValidator(_join_with_commas)] = None
    """The API keys that clients must send, separated by commas. Default: no key is required."""
    api_keys_file: str | None = None
    """A file of more API keys, one on each line, or a folder of such files. Changes need no restart."""
    admin_key: SecretStr | None = None
    """The key for the /admin/ routes."""
    admin_key_file: str | None = None
    """A file of admin keys, or a folder of such files. Changes need no restart. Default: a generated key file."""
    allowed_origins: CommaSeparated[Annotated[str, AfterValidator(ORIGIN.check)]] = []
    """The origins from which browsers may call the server (CORS), separated by commas."""
    kv_scope: CacheScope = "key"
    """Who shares cached prefixes: the requests of one API key (`key`), or all requests (`pool`)."""
    media_hosts: CommaSeparated[Annotated[str, Field(pattern=f"^{MEDIA_HOST}$")]] = []
    """The hosts from which images and videos may be fetched, separated by commas. Default: only data URLs."""
    redis_url: str | None = Field(default=None, repr=False)
    """The pool's Redis. Its password is read from BATON_REDIS_PASSWORD, or else from REDIS_PASSWORD."""
    state_file: str | None = None
    """The file of the pool's stored state. A router writes it, and a worker is not ready until it has that state."""
    pool_name: str = "default"
    """Separates this pool's Redis keys from those of other pools in the same Redis."""

    def required_redis_url(self, needed_by: str) -> str:
        if not self.redis_url:
            raise BatonError(f"Bad setting: {_with_variable_name(needed_by)} needs {_with_variable_name('redis_url')}")
        return self.redis_url


class WorkerSettings(ApiSettings, ModelOptions, EngineOptions, DecodeOptions):
    model: str
    """A Hugging Face hub id, /folder, ./folder or redis://host:port/name. See the manifest's `model.source`."""
    model_revision: str = "main"
    """The hub branch, tag or commit."""
    draft_model_revision: str = "main"
    """The draft model's hub branch, tag or commit."""
    model_name: str | None = None
    """The name under which the model is served. Default: the hub id, or the last part of the path."""
    chat_template: str | None = None
    """A Jinja template, or the path of a file with one, that replaces the checkpoint's chat template."""
    adapters_file: str | None = None
    """A YAML or JSON list of LoRA adapters, as under `model.adapters`. It may be created or edited at any time."""

    kv_dtype: KVDTypeChoice = "auto"
    """`fp8` stores the KV cache in 8 bits. `auto` uses `dtype`."""
    page_size: Annotated[PageSize, BeforeValidator(_parse_digits)] = 16
    """The number of tokens in a KV page."""
    queue_timeout_seconds: QueueTimeoutSeconds | None = None
    """How long a request sent directly to this worker may wait for KV pages before a 429. Default: no limit."""
    kv_host_size: Bytes = 0
    """The size of the KV cache tier in host memory, such as 4Gi. 0 turns the tier off."""
    kv_disk_size: Bytes = 0
    """The size of the KV cache tier on disk. 0 turns the tier off."""
    kv_disk_path: str = "~/.cache/baton/kv"
    """The folder of the disk tier."""
    kv_shared: bool = False
    """Use the KV cache tier in Redis, which the whole pool shares. It needs `redis_url`."""
    kv_shared_size: Bytes = SHARED_KV_BYTES
    """The size of the Redis tier."""

    kernels: Literal["auto", "flashinfer", "native", "torch"] = "auto"
    """The kernel back end. If one is named and does not work, the worker does not start."""
    cpu_level: Literal["auto", "avx512", "avx2", "portable"] = "auto"
    """Forces the native CPU kernels down to this instruction set."""
    all_reduce: Literal["auto", "nccl"] = "auto"
    """Between GPUs that NVLink joins, `auto` sums small bfloat16 messages through symmetric memory, and not NCCL."""
    threads: Count | None = None
    """The number of compute threads, for all ranks together. Default: the container's CPU limit."""
    memory_bytes: Annotated[int, Field(ge=1)] | None = None
    """The memory that all of the worker's processes may use together. Default: the container's limit."""

    transport: TransportChoice = "auto"
    """How KV is transferred from prefill to decode. See the manifest's `transfer.transport`."""
    transfer_backend: TransferBackend = "ucx"
    """The NIXL plugin. Use `libfabric` for EFA."""
    bootstrap_port: Port = BOOTSTRAP_PORT
    """The port on which a prefill worker accepts KV transfer connections. 0 takes any free port."""
    drain_seconds: Annotated[int, Field(ge=0)] = 25
    """The longest time for which the worker drains after SIGTERM. In a pod it follows the grace period."""
    revision: str = ""
    """The pool revision of this worker. A router pairs only workers of the same revision."""


class RouterSettings(ApiSettings, RoutingOptions, TargetOptions):
    prefill: CommaSeparated[str] = []
    """The prefill workers' addresses, in the same form as `decode`. With none, the pool is colocated."""
    decode: CommaSeparated[str] = []
    """The decode workers, separated by commas: http://host:port, or dns://name:port for every address of a name."""
    state_from_operator: bool = False
    """The operator stores the pool's state, in place of `state_file`. The operator sets this."""
    upgrading: bool = False
    """Refuse changes through /admin/, because another release serves the pool too. The operator sets this."""
    drain_seconds: Annotated[int, Field(ge=0)] = 300
    """The longest time for which the router finishes its requests after SIGTERM."""
    wait_for_workers: bool = False
    """Stay ready with no worker, and hold requests while one loads. The operator sets it for scale to zero."""
    timelines: Annotated[int, Field(ge=0, le=16384)] = 512
    """The number of recent requests whose timelines are kept for the status page."""


def _with_variable_name(path: str) -> str:
    return f"{path} (BATON_{path.partition('.')[0].upper()})"


def _read_config_file(reader: type[ServerSettings]) -> dict[str, Any]:
    if not (name := os.environ.get("BATON_CONFIG_FILE")):
        return {}
    documents = read_yaml(Path(name)) or [{}]
    values = documents[0]
    if len(documents) > 1 or not isinstance(values, dict):
        raise BatonError(f"BATON_CONFIG_FILE: {name} must hold one mapping of settings to values")
    # One file may serve every command, so a key is unknown only if none of them has it.
    if unknown := values.keys() - {*reader.model_fields, *WorkerSettings.model_fields, *RouterSettings.model_fields}:
        raise BatonError(f"BATON_CONFIG_FILE: {name} has unknown settings: {', '.join(sorted(map(str, unknown)))}")
    blank = {key: "" for key in _KEY_SETTINGS if key in values}
    return blank | {key: value for key, value in values.items() if value is not None}
