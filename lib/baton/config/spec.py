"""The InferencePool manifest. The CRD's schema is generated from these models, and `baton up` reads them too."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from baton.config.settings import (
    MEDIA_HOST,
    ORIGIN,
    ORIGIN_RULE,
    SHARED_KV_BYTES,
    AdapterSlots,
    CacheScope,
    Disaggregate,
    DTypeChoice,
    ImplementationChoice,
    KVDTypeChoice,
    PageSize,
    ParserChoice,
    SpeculativeTokens,
    TensorParallel,
    TransferBackend,
    TransportChoice,
)
from baton.utils.parsing import QUANTITY, parse_bytes

GROUP = "serving.baton.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferencePool"
PLURAL = "inferencepools"

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = ("prefill", "decode")

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Replicas = Annotated[int, Field(ge=0, le=1000)]


class TextRule(NamedTuple):
    """A regex check that pydantic and the API server (through CEL) both apply, with the same error message."""

    pattern: str  # matches the whole string, in the syntax that Python and RE2 share
    message: str

    def check(self, text: str) -> str:
        if not re.fullmatch(self.pattern, text):
            raise ValueError(self.message)
        return text

    def cel(self, subject: str = "self") -> dict[str, Any]:
        return {"rule": f"{subject}.matches(r'^(?:{self.pattern})$')", "message": self.message}

    def field(self, max_length: int) -> Any:
        return Field(max_length=max_length, json_schema_extra={"x-kubernetes-validations": [self.cel()]})


# Services are named after the pool, and `<pool>-prefill-<revision>` must fit in 63 characters.
POOL_NAME = TextRule(
    r"[a-z]([-a-z0-9]{0,42}[a-z0-9])?",
    "a pool's name must be at most 44 lower-case letters, digits and hyphens, "
    "start with a letter and not end with a hyphen",
)
_SOURCE = TextRule(
    r"[/.].*|[^@?\n]+",
    "must be a hub id, a folder or redis://host:port/name, with no credentials: "
    "those go in the Secrets named by model.secretName and redis.secretName",
)
_REDIS_URL = TextRule(
    r"rediss?://([-A-Za-z0-9_.]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[0-9]{0,5})?",
    "must be redis://host:port or rediss://host:port, and perhaps /database, with no credentials: "
    "a password goes in the Secret named by redis.secretName",
)
PUSHED_NAME = r"(?![0-9]+/?$)[A-Za-z0-9_][-A-Za-z0-9_.]{0,127}"  # of a model in Redis; digits alone name a database
_SECRET_NAME = TextRule(
    r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", "must be the name of a Secret: lower-case letters, digits, hyphens and dots"
)
_ADAPTER_NAME = TextRule(
    r"[A-Za-z0-9][-A-Za-z0-9_./:]*", "must be letters, digits and -_./: and start with a letter or digit"
)
_ADAPTER_SOURCE = TextRule(r"[/.~].*|[-A-Za-z0-9_.]+(/[-A-Za-z0-9_.]+)?", "must be a hub id, /folder or ./folder")
_MEDIA_HOST = TextRule(MEDIA_HOST, "must be a host such as cdn.example.com or *.example.com, and perhaps :port")
_ORIGIN = TextRule(ORIGIN, ORIGIN_RULE)
MAX_ADAPTERS = 256
_MAX_BELOW_REPLICAS = "maxReplicas must be at least replicas"
PoolName = Annotated[str, AfterValidator(POOL_NAME.check)]
SecretName = Annotated[str, _SECRET_NAME.field(max_length=253), AfterValidator(_SECRET_NAME.check)]
Quantity = Annotated[
    int,
    PlainValidator(parse_bytes),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": f"^{QUANTITY}$", "minimum": 0}),
]


def is_in_redis(source: str) -> bool:
    return source.startswith(("redis://", "rediss://"))


class SpecModel(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        defer_build=True,  # workers and routers import this module, and never read a manifest
        extra="forbid",
        frozen=True,
        strict=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, fields: Any) -> Any:
        # The API server also drops null fields before it validates.
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class AdapterSpec(SpecModel):
    name: Annotated[str, _ADAPTER_NAME.field(max_length=128), AfterValidator(_ADAPTER_NAME.check)]
    """The name by which a request selects this adapter, in its `model` field."""
    source: Annotated[str, _ADAPTER_SOURCE.field(max_length=1024), AfterValidator(_ADAPTER_SOURCE.check)]
    """A Hugging Face hub id, /folder or ./folder that holds a LoRA adapter in PEFT's format."""
    revision: Annotated[str, Field(min_length=1, max_length=256)] = "main"
    """The hub branch, tag or commit."""


def _check_unique_names(adapters: list[AdapterSpec]) -> list[AdapterSpec]:
    if twice := [name for name, count in Counter(each.name for each in adapters).items() if count > 1]:
        raise ValueError(f"two adapters are named {twice[0]}")
    return adapters


Adapters = Annotated[
    list[AdapterSpec],
    Field(
        max_length=MAX_ADAPTERS,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    ),
    AfterValidator(_check_unique_names),
]


class ModelSpec(SpecModel):
    source: Annotated[str, _SOURCE.field(max_length=1024), AfterValidator(_SOURCE.check)]
    """A Hugging Face hub id, /folder, ./folder, or redis://host:port/name after `baton push`. It takes no credentials.
    In a pod, mount a folder through `template`."""
    revision: Annotated[str, Field(min_length=1)] = "main"
    """The hub branch, tag or commit. The first commit that a worker resolves is pinned for the pool's revision."""
    name: str | None = None
    """The name under which the model is served. Default: the hub id, or the last part of the path."""
    dtype: DTypeChoice = "auto"
    """The data type of the weights and the KV cache. `auto` uses the checkpoint's."""
    implementation: ImplementationChoice = "auto"
    """Which code runs the model. `auto` uses Baton's native implementation if there is one, and else transformers."""
    max_context_tokens: Annotated[int, Field(ge=2, le=2**31 - 1)] | None = None
    """The most tokens in a prompt and its output together. Default: the model's limit."""
    config_overrides: dict[str, Any] = {}
    """A mapping that is merged into the checkpoint's config.json."""
    chat_template: Annotated[str, Field(max_length=100_000)] | None = None
    """A Jinja template, or the path of a file with one on the workers. It replaces the checkpoint's chat template."""
    parser: ParserChoice = "auto"
    """The parser for tool calls and reasoning. `auto` detects it from the chat template."""
    secret_name: str | None = None
    """A Secret whose key HF_TOKEN gives access to a gated model. Under `baton up`, set the variable HF_TOKEN."""
    cache_claim_name: str | None = None
    """A PersistentVolumeClaim that caches weights and compiled kernels. Default: an emptyDir."""
    adapters: Adapters = []
    """The LoRA adapters to serve. Workers load and unload them as the list changes, without a rollout."""


class KVCacheSpec(SpecModel):
    dtype: KVDTypeChoice = "auto"
    """`fp8` stores the KV cache in 8 bits. `auto` uses `model.dtype`."""
    page_size: PageSize | None = None
    """The number of tokens in a KV page. Default: 16."""
    host_size: Quantity = 0
    """The size of each worker's KV cache tier in host memory, such as 4Gi. 0 turns the tier off."""
    disk_size: Quantity = 0
    """The size of each worker's KV cache tier on the volume named kv-cache. 0 turns the tier off."""
    shared: bool = False
    """Add a KV cache tier in Redis, which the whole pool shares."""
    shared_size: Quantity = SHARED_KV_BYTES
    """The size of the Redis tier. Default: 1Gi."""
    scope: CacheScope = "key"
    """Who shares cached prefixes, in every tier: the requests of one API key (`key`), or all requests (`pool`)."""


class EngineSpec(SpecModel):
    tensor_parallel: TensorParallel = 1
    """The number of GPUs of one node over which each worker shards the model."""
    kv_cache_tokens: Count | None = None
    """The size of each worker's KV cache, in tokens. Default: what fits in its memory."""
    max_batch_tokens: Count | None = None
    """The most tokens in one step. Longer prompts use chunked prefill. Default: chosen by device."""
    max_requests: Count = 256
    """The most requests that a worker runs at once."""
    max_adapters: AdapterSlots = 4
    """The most LoRA adapters that a worker's running requests may use at once."""
    prefix_cache: bool = True
    """Keep the KV of finished requests for later prompts with the same prefix."""


class DecodeEngineSpec(EngineSpec):
    speculative_tokens: SpeculativeTokens = 0
    """The most draft tokens in a step of n-gram speculative decoding, which speeds up output that repeats earlier text
    and does not change it. 0 turns it off, and 4 suits editing and quoting."""


class PodsSpec(SpecModel):
    replicas: Replicas = 1
    """The number of pods, or with `maxReplicas` the autoscaler's minimum."""
    resources: dict[str, Any] = {}
    """The resources of the container named main. GPUs and RDMA devices go here."""
    template: dict[str, Any] = {}
    """A PodTemplateSpec that is merged over Baton's. Lists are merged by name, and your values win."""


class WorkersSpec(PodsSpec):
    model_config = ConfigDict(
        json_schema_extra={
            "x-kubernetes-validations": [
                {
                    "rule": "!has(self.maxReplicas) || !has(self.replicas) || self.maxReplicas >= self.replicas",
                    "message": _MAX_BELOW_REPLICAS,
                }
            ]
        }
    )

    max_replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    """If set, the role is autoscaled between `replicas` and this. `baton up` runs `replicas` workers, or one for 0."""
    engine: EngineSpec = EngineSpec()
    """The engine's limits in each worker."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.replica_limit < self.replicas:
            raise ValueError(_MAX_BELOW_REPLICAS)
        return self

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def scales_to_zero(self) -> bool:
        return self.replicas == 0 < self.replica_limit


class DecodeSpec(WorkersSpec):
    engine: DecodeEngineSpec = DecodeEngineSpec()
    """The engine's limits in each worker."""


class RouterSpec(PodsSpec):
    replicas: Replicas = 2
    """The number of router pods. Default: 2, so that one can be evicted."""
    api_key_secret_name: SecretName | None = None
    """A Secret whose values are the API keys that clients must send, one on each line. Default: no key is required."""
    admin_key_secret_name: SecretName | None = None
    """A Secret whose key ADMIN_KEY is the key for /admin/. Default: the operator generates `<pool>-admin-key`."""
    media_hosts: Annotated[
        list[Annotated[str, _MEDIA_HOST.field(max_length=260), AfterValidator(_MEDIA_HOST.check)]], Field(max_length=64)
    ] = []
    """The hosts from which images and videos may be fetched. Default: only data URLs are accepted."""
    allowed_origins: Annotated[
        list[Annotated[str, _ORIGIN.field(max_length=260), AfterValidator(_ORIGIN.check)]], Field(max_length=64)
    ] = []
    """The origins from which browsers may call the pool (CORS), such as https://app.example.com."""


class RoutingSpec(SpecModel):
    disaggregate: Disaggregate = "auto"
    """`always` sends every prompt longer than one token to a prefill worker. `auto` decides for each request."""
    queue_timeout_seconds: Annotated[int, Field(ge=1, le=86400)] | None = None
    """How long a request may wait for a ready worker, and then as long again to be admitted by it.
    Default: it waits until the pool has made no progress for 60 s."""
    shared_queue: bool = False
    """Routers queue requests and keep their output in Redis, so that a response survives its router."""


class TargetsSpec(SpecModel):
    first_token_ms: Count | None = None
    """The TTFT target, in milliseconds. Prefill is autoscaled to meet it, and while a prefill worker can meet it,
    `disaggregate: auto` does not move that worker's prompts to decode."""
    inter_token_ms: Count | None = None
    """The ITL target, in milliseconds. Decode is autoscaled to meet it, and sizes its own prefill chunks to stay within
    it. Default: twice a decode-only step under `disaggregate: auto` with a prefill worker ready, and else no limit."""


class TransferSpec(SpecModel):
    transport: TransportChoice = "auto"
    """How KV is transferred from prefill to decode. `auto` uses NIXL on one machine or over RDMA, and else Baton's
    authenticated TCP. `rdma` is the same, but a worker stays unready without an RDMA device. `tcp` never uses NIXL.
    `nixl` always does, even over UCX's TCP, which is not authenticated."""
    backend: TransferBackend = "ucx"
    """The NIXL plugin. Use `libfabric` for EFA."""


class RolloutSpec(SpecModel):
    max_surge: Replicas = 1
    """How many extra workers of each role may run during a rollout. With 0, an old worker is removed first."""


class RedisSpec(SpecModel):
    url: Annotated[str, _REDIS_URL.field(max_length=300), AfterValidator(_REDIS_URL.check)] | None = None
    """The Redis for the shared KV tier, the shared queue and sessions: redis://host:port or rediss://host:port, with an
    optional /database and no credentials. Default: Baton starts one if the pool needs it."""
    secret_name: SecretName | None = None
    """A Secret whose key REDIS_PASSWORD is the password of that Redis, and of the one in `model.source`."""
    resources: dict[str, Any] = {}
    """The resources of the container named main, in a Redis that Baton starts."""
    template: dict[str, Any] = {}
    """A PodTemplateSpec that is merged over that of a Redis that Baton starts. Its volume is named data."""


class PoolSpec(SpecModel):
    image: str | None = None
    """The worker image. Default: the chart's workerImage."""
    model: ModelSpec
    """The model to serve."""
    kv_cache: KVCacheSpec = KVCacheSpec()
    """The KV cache and its tiers."""
    prefill: WorkersSpec = WorkersSpec()
    """The prefill workers. With 0 replicas and no maxReplicas the pool is colocated: decode workers also prefill."""
    decode: DecodeSpec = DecodeSpec()
    """The decode workers."""
    router: RouterSpec = RouterSpec()
    """The routers, which serve the API."""
    routing: RoutingSpec = RoutingSpec()
    """How routers queue and place requests."""
    targets: TargetsSpec = TargetsSpec()
    """The latency targets for routing, chunked prefill and autoscaling."""
    transfer: TransferSpec = TransferSpec()
    """The KV transfer from prefill to decode."""
    rollout: RolloutSpec = RolloutSpec()
    """How workers are replaced when the spec changes."""
    redis: RedisSpec = RedisSpec()
    """The pool's Redis."""

    @property
    def needs_own_redis(self) -> bool:
        return not self.redis.url and (self.kv_cache.shared or self.routing.shared_queue)

    @property
    def waits_for_workers(self) -> bool:
        """Whether a role may scale to zero, so that routers must hold requests while no worker runs."""
        return self.prefill.scales_to_zero or self.decode.scales_to_zero

    def without_prefill(self) -> Self:
        """The spec for a pooling model, which generates no tokens and so needs no prefill workers."""
        return self.model_copy(
            update={"prefill": self.prefill.model_copy(update={"replicas": 0, "max_replicas": None})}
        )

    def workers(self, role: Role) -> WorkersSpec:
        return self.prefill if role == "prefill" else self.decode
