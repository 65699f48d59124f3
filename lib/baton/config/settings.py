"""The settings of each server: a flag, else a BATON_* variable, else the YAML file named by BATON_CONFIG_FILE."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, SecretStr, ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from baton.protocol.model_card import ParserChoice
from baton.telemetry.logs import LogFormat
from baton.utils.errors import BatonError
from baton.utils.parsing import explain, parse_bytes, read_yaml

Port = Annotated[int, Field(ge=0, le=65535)]
QueueTimeoutSeconds = Annotated[PositiveInt, Field(le=86400)]
DTypeChoice = Literal["auto", "bfloat16", "float16", "float32"]
KVDTypeChoice = Literal["auto", "fp8"]
TensorParallel = Annotated[int, Field(ge=1, le=64)]
AdapterSlots = Annotated[int, Field(ge=1, le=64)]
SpeculativeTokens = Annotated[int, Field(ge=0, le=16)]
TransportChoice = Literal["auto", "nixl", "rdma", "tcp"]
TransferBackend = Literal["ucx", "libfabric"]
CacheScope = Literal["key", "pool"]
Disaggregate = Literal["auto", "always"]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]
PageSize = Literal[1, 2, 4, 8, 16, 32, 64, 128, 256]

HTTP_PORT, BOOTSTRAP_PORT = 8000, 8998  # the operator sets neither, and names both in its pods
ROUTER_PROBE_PATH = "/internal/accepting"  # the readiness probe of a router's pod
SHARED_KV_BYTES = 1 << 30
QUEUE_TIMEOUT_SECONDS = 60  # where no time-out is set
MEDIA_HOST = r"((\*\.)?[-A-Za-z0-9_.]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?"
ORIGIN = r"\*|[a-z][-a-z0-9+.]*://([-a-z0-9_.]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?"
ORIGIN_RULE = "must be * or an origin such as https://app.example.com:8443, in lower case and with no path"


def _split_on_commas(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _parse_digits(value: object) -> object:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _check_origin(origin: str) -> str:
    if not re.fullmatch(ORIGIN, origin):
        raise ValueError(ORIGIN_RULE)
    return origin


def _join_with_commas(value: object) -> object:
    return ",".join(value) if isinstance(value, list) and all(isinstance(item, str) for item in value) else value


# Left blank, other settings are unset. These stay set, so that a key that went missing opens no server.
_KEY_SETTINGS = ("api_keys", "api_keys_file", "admin_key")

_Item = TypeVar("_Item")
CommaSeparated = Annotated[list[_Item], NoDecode, BeforeValidator(_split_on_commas)]


class _Environment(EnvSettingsSource):
    def __call__(self) -> dict[str, Any]:
        blank = [name for name in _KEY_SETTINGS if os.environ.get(f"BATON_{name.upper()}") == ""]
        found = (super().__call__() | {name: "" for name in blank if name in self.settings_cls.model_fields}).items()
        # Kubernetes gives every pod BATON_PORT=tcp://... when its namespace has a Service named `baton`.
        return {name: value for name, value in found if not (name.endswith("port") and str(value).startswith("tcp://"))}


class ServerSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="BATON_", env_ignore_empty=True, protected_namespaces=(), frozen=True)

    host: str = "127.0.0.1"
    port: Port = HTTP_PORT
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: LogFormat = "text"
    pool_token: SecretStr | None = None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        from_file = {name: value for name, value in _read_config_file(cls).items() if name in cls.model_fields}
        return init_settings, _Environment(settings_cls), InitSettingsSource(settings_cls, from_file)

    def required_pool_token(self) -> str:
        token = self.pool_token.get_secret_value().strip() if self.pool_token else ""
        if not token or not token.isascii() or not token.isprintable():
            raise BatonError(
                "Bad setting: pool_token (BATON_POOL_TOKEN): a pool's members need one, of printable ASCII"
            )
        return token

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """A flag of None was not given."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            raise BatonError(f"Bad setting: {explain(error, _both_spellings)}") from None
        except SettingsError as error:
            raise BatonError(f"Bad setting: {error}: {error.__cause__}") from None


class ApiSettings(ServerSettings):
    api_keys: Annotated[SecretStr | None, BeforeValidator(_join_with_commas)] = None
    api_keys_file: str | None = None  # or a folder
    admin_key: SecretStr | None = None
    admin_key_file: str | None = None  # or a folder
    allowed_origins: CommaSeparated[Annotated[str, AfterValidator(_check_origin)]] = []
    kv_scope: CacheScope = "key"
    media_hosts: CommaSeparated[Annotated[str, Field(pattern=f"^{MEDIA_HOST}$")]] = []
    redis_url: str | None = Field(default=None, repr=False)
    state_file: str | None = None  # the pool's stored state. Workers read it, and a router that is given it writes it.
    pool_name: str = "default"  # which keeps its keys apart from other pools' in one Redis

    def required_redis_url(self, needed_by: str) -> str:
        if not self.redis_url:
            raise BatonError(f"Bad setting: {_both_spellings(needed_by)} needs {_both_spellings('redis_url')}")
        return self.redis_url


class WorkerSettings(ApiSettings):
    model: str
    model_revision: str = "main"
    model_name: str | None = None
    dtype: DTypeChoice = "auto"
    max_context_tokens: Annotated[int, Field(ge=2)] | None = None
    config_overrides: dict[str, Any] = {}
    chat_template: str | None = None
    parser: ParserChoice = "auto"
    adapters_file: str | None = None

    tensor_parallel: TensorParallel = 1
    max_adapters: AdapterSlots = 4
    kv_dtype: KVDTypeChoice = "auto"
    page_size: Annotated[PageSize, BeforeValidator(_parse_digits)] = 16
    kv_cache_tokens: PositiveInt | None = None  # default: what fits in memory
    max_batch_tokens: PositiveInt | None = None  # default: by device
    max_requests: PositiveInt = 256
    queue_timeout_seconds: QueueTimeoutSeconds | None = (
        None  # of its own clients. A router keeps time for its requests.
    )
    prefix_cache: bool = True
    kv_host_size: Bytes = 0
    kv_disk_size: Bytes = 0
    kv_disk_path: str = "~/.cache/baton/kv"
    kv_shared: bool = False
    kv_shared_size: Bytes = SHARED_KV_BYTES
    speculative_tokens: SpeculativeTokens = 0

    kernels: Literal["auto", "flashinfer", "native", "torch"] = "auto"
    cpu_level: Literal["auto", "avx512", "avx2", "portable"] = "auto"
    threads: PositiveInt | None = None  # default: the container's CPU limit
    memory_bytes: PositiveInt | None = None  # for both of a worker's processes; default: the container's limit

    transport: TransportChoice = "auto"
    transfer_backend: TransferBackend = "ucx"
    bootstrap_port: Port = BOOTSTRAP_PORT  # 0 takes any free port
    drain_seconds: NonNegativeInt = 25  # in a pod, the operator fits it to the grace period
    revision: str = ""  # of the pool: only workers of one revision are paired


class RouterSettings(ApiSettings):
    prefill: CommaSeparated[str] = []  # http://host:port, or dns://name:port for each address of a headless Service
    decode: CommaSeparated[str] = []
    disaggregate: Disaggregate = "auto"
    queue_timeout_seconds: QueueTimeoutSeconds | None = None
    shared_queue: bool = False
    state_from_operator: bool = False  # the operator stores the pool's state, in place of `state_file`
    upgrading: bool = False  # another release serves the pool too, and a change through /admin/ would not reach it
    drain_seconds: NonNegativeInt = 300
    first_token_ms: PositiveInt | None = None
    inter_token_ms: PositiveInt | None = None
    wait_for_workers: bool = False  # stay ready with none, and hold requests for as long as one is loading
    timelines: Annotated[int, Field(ge=0, le=16384)] = 512  # of the latest requests, for the status page


def _both_spellings(path: str) -> str:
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
