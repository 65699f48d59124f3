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
    KVDTypeChoice,
    PageSize,
    SpeculativeTokens,
    TensorParallel,
    TransferBackend,
    TransportChoice,
)
from baton.protocol.model_card import ParserChoice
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
    """A check on text that pydantic and the API server both make, in the same words."""

    pattern: str  # for the whole text, in the syntax that Python and RE2 share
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
PUSHED_NAME = r"(?![0-9]+/?$)[A-Za-z0-9_][-A-Za-z0-9_.]{0,127}"  # of a model in Redis. Digits alone are a database.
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
        # As in the API server, which drops a null before it validates.
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class AdapterSpec(SpecModel):
    name: Annotated[str, _ADAPTER_NAME.field(max_length=128), AfterValidator(_ADAPTER_NAME.check)]
    """What a request gives as its `model`."""
    source: Annotated[str, _ADAPTER_SOURCE.field(max_length=1024), AfterValidator(_ADAPTER_SOURCE.check)]
    """A Hugging Face hub id, /folder or ./folder, as PEFT saves a LoRA adapter."""
    revision: Annotated[str, Field(min_length=1, max_length=256)] = "main"
    """The hub's branch, tag or commit."""


def _named_once(adapters: list[AdapterSpec]) -> list[AdapterSpec]:
    if twice := [name for name, count in Counter(each.name for each in adapters).items() if count > 1]:
        raise ValueError(f"two adapters are named {twice[0]}")
    return adapters


Adapters = Annotated[
    list[AdapterSpec],
    Field(
        max_length=MAX_ADAPTERS,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    ),
    AfterValidator(_named_once),
]


class ModelSpec(SpecModel):
    source: Annotated[str, _SOURCE.field(max_length=1024), AfterValidator(_SOURCE.check)]
    """A Hugging Face hub id, /folder, ./folder, or redis://host:port/name after `baton push`."""
    revision: Annotated[str, Field(min_length=1)] = "main"
    """The hub's branch, tag or commit."""
    name: str | None = None
    """The name that the model is served under. Default: the hub id, or the last part of the path."""
    dtype: DTypeChoice = "auto"
    """How weights and KV are stored. `auto` takes it from the checkpoint."""
    max_context_tokens: Annotated[int, Field(ge=2, le=2**31 - 1)] | None = None
    """The most tokens in a prompt and its answer together. Default: the model's limit."""
    config_overrides: dict[str, Any] = {}
    """Merged into config.json."""
    chat_template: Annotated[str, Field(max_length=100_000)] | None = None
    """Jinja text that replaces the checkpoint's chat template."""
    parser: ParserChoice = "auto"
    """The format of the model's tool calls and reasoning. `auto` takes it from the chat template."""
    secret_name: str | None = None
    """A Secret whose key HF_TOKEN opens a gated model."""
    cache_claim_name: str | None = None
    """A PersistentVolumeClaim for weights and compiled kernels. Default: an emptyDir."""
    adapters: Adapters = []
    """LoRA adapters. An edit loads and unloads them, and replaces no worker."""


class KVCacheSpec(SpecModel):
    dtype: KVDTypeChoice = "auto"
    """`fp8` stores KV in 8 bits. `auto` stores it as the weights are."""
    page_size: PageSize | None = None
    """Tokens in a KV page."""
    host_size: Quantity = 0
    """A cache tier in each worker's host memory, such as 4Gi."""
    disk_size: Quantity = 0
    """A cache tier for each worker on the volume named kv-cache."""
    shared: bool = False
    """A cache tier in Redis, for the whole pool."""
    shared_size: Quantity = SHARED_KV_BYTES
    """The most that this tier holds. Default: 1Gi."""
    scope: CacheScope = "key"
    """Who shares cached prefixes: the requests of one API key, or all of the pool's."""


class EngineSpec(SpecModel):
    tensor_parallel: TensorParallel = 1
    """How many GPUs of one node each worker splits the model over."""
    kv_cache_tokens: Count | None = None
    """The size of each worker's KV pool. Default: what fits in its memory."""
    max_batch_tokens: Count | None = None
    """The most tokens in one step. Longer prompts are computed in chunks."""
    max_requests: Count = 256
    """The most requests that a worker runs at once."""
    max_adapters: AdapterSlots = 4
    """The most adapters that a worker's running requests use at once."""
    prefix_cache: bool = True
    """Keep finished requests' KV for later prompts that start alike."""


class DecodeEngineSpec(EngineSpec):
    speculative_tokens: SpeculativeTokens = 0
    """The most tokens that a step guesses ahead, where an answer repeats earlier text. Answers do not change."""


class PodsSpec(SpecModel):
    replicas: Replicas = 1
    """How many pods run."""
    resources: dict[str, Any] = {}
    """Of the container named main. GPUs and RDMA devices go here."""
    template: dict[str, Any] = {}
    """A PodTemplateSpec merged over Baton's: lists by name, and yours wins."""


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
    """When set, the role is autoscaled between `replicas` and this."""
    engine: EngineSpec = EngineSpec()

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


class RouterSpec(PodsSpec):
    replicas: Replicas = 2
    """How many pods run. Default: 2, so that one can be evicted."""
    api_key_secret_name: SecretName | None = None
    """A Secret whose values are the API keys that clients must send, one on each line. Default: no key is asked for."""
    admin_key_secret_name: SecretName | None = None
    """A Secret whose key ADMIN_KEY opens /admin/. Default: the operator mints one."""
    media_hosts: Annotated[
        list[Annotated[str, _MEDIA_HOST.field(max_length=260), AfterValidator(_MEDIA_HOST.check)]], Field(max_length=64)
    ] = []
    """The hosts from which images and videos may be fetched. Default: only data URLs are taken."""
    allowed_origins: Annotated[
        list[Annotated[str, _ORIGIN.field(max_length=260), AfterValidator(_ORIGIN.check)]], Field(max_length=64)
    ] = []
    """The web pages that may call the pool from a browser, such as https://app.example.com."""


class RoutingSpec(SpecModel):
    disaggregate: Disaggregate = "auto"
    """`always` sends every prompt longer than one token through a prefill worker. `auto` decides for each request."""
    queue_timeout_seconds: Annotated[int, Field(ge=1, le=86400)] | None = None
    """How long a request may wait to be admitted. Default: until the pool has made no progress for 60 s."""
    shared_queue: bool = False
    """Routers queue requests and keep answers in Redis, so that an answer outlives its router."""


class TargetsSpec(SpecModel):
    first_token_ms: Count | None = None
    """While prefill can give a first token this soon, `auto` leaves long prompts to it. Prefill scales for it."""
    inter_token_ms: Count | None = None
    """Decode reads prompts in chunks small enough to keep its streams' tokens this close, and scales for it."""


class TransferSpec(SpecModel):
    transport: TransportChoice = "auto"
    """How KV crosses. `auto` is NIXL on one machine or over RDMA, and else keyed TCP. `rdma` waits for a device."""
    backend: TransferBackend = "ucx"
    """NIXL's plugin: libfabric is for EFA."""


class RolloutSpec(SpecModel):
    max_surge: Replicas = 1
    """How many extra workers of each role may run in a rollout. With 0, an old worker goes first."""


class RedisSpec(SpecModel):
    url: Annotated[str, _REDIS_URL.field(max_length=300), AfterValidator(_REDIS_URL.check)] | None = None
    """For the shared tier, the shared queue and sessions. Default: Baton starts one if the pool needs it."""
    secret_name: SecretName | None = None
    """A Secret whose key REDIS_PASSWORD opens that Redis, and the one in model.source."""
    resources: dict[str, Any] = {}
    """Of the container named main, in a Redis that Baton starts."""
    template: dict[str, Any] = {}
    """A PodTemplateSpec merged over that of its pod."""


class PoolSpec(SpecModel):
    image: str | None = None
    """Of the workers. Default: the chart's workerImage."""
    model: ModelSpec
    kv_cache: KVCacheSpec = KVCacheSpec()
    prefill: WorkersSpec = WorkersSpec()
    """The workers that read prompts. With 0 replicas and no maxReplicas, decode workers read their own."""
    decode: DecodeSpec = DecodeSpec()
    """The workers that write answers."""
    router: RouterSpec = RouterSpec()
    routing: RoutingSpec = RoutingSpec()
    targets: TargetsSpec = TargetsSpec()
    transfer: TransferSpec = TransferSpec()
    rollout: RolloutSpec = RolloutSpec()
    redis: RedisSpec = RedisSpec()

    @property
    def needs_own_redis(self) -> bool:
        return not self.redis.url and (self.kv_cache.shared or self.routing.shared_queue)

    @property
    def waits_for_workers(self) -> bool:
        """Whether a time with no worker is part of the plan."""
        return self.prefill.scales_to_zero or self.decode.scales_to_zero

    def without_prefill(self) -> Self:
        """For a model that writes no answers."""
        return self.model_copy(
            update={"prefill": self.prefill.model_copy(update={"replicas": 0, "max_replicas": None})}
        )

    def workers(self, role: Role) -> WorkersSpec:
        return self.prefill if role == "prefill" else self.decode
