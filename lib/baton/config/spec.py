"""The InferencePool manifest. The CRD's schema is generated from these models, and `baton up` reads them too."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from baton.config import settings
from baton.config.settings import MEDIA_HOST, ORIGIN
from baton.utils.parsing import QUANTITY, TextRule, parse_bytes

GROUP = "serving.baton.dev"
VERSION = "v1alpha1"
DEFAULT_FIRST_TOKEN_MS = 2000  # what the autoscaler and elastic roles assume if no target is set
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferencePool"
PLURAL = "inferencepools"

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = ("prefill", "decode")

Replicas = Annotated[int, Field(ge=0, le=1000)]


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
MAX_ADAPTERS = 256
_REPLICA_RANGE: dict[str, Any] = {
    "rule": "!has(self.maxReplicas) || !has(self.replicas) || self.maxReplicas >= self.replicas",
    "message": "maxReplicas must be at least replicas",
}
PoolName = Annotated[str, AfterValidator(POOL_NAME.check)]
Source = Annotated[str, _SOURCE.field(max_length=1024), AfterValidator(_SOURCE.check)]
SecretName = Annotated[str, _SECRET_NAME.field(max_length=253), AfterValidator(_SECRET_NAME.check)]
Quantity = Annotated[
    int,
    PlainValidator(parse_bytes),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": f"^{QUANTITY}$", "minimum": 0}),
]


def is_in_redis(source: str) -> bool:
    return source.startswith(("redis://", "rediss://"))


class SpecModel(BaseModel, use_attribute_docstrings=True, defer_build=True):
    """A section of the manifest. The fields that it shares with the settings are defined in settings.py."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, fields: Any) -> Any:
        # The API server also drops null fields before it validates.
        return {key: each for key, each in fields.items() if each is not None} if isinstance(fields, dict) else fields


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


class ModelSpec(SpecModel, settings.ModelOptions):
    source: Source
    """A Hugging Face hub id, /folder, ./folder, or redis://host:port/name after `baton push`. It takes no credentials.
    In a pod, mount a folder through `template`."""
    revision: Annotated[str, Field(min_length=1)] = "main"
    """The hub branch, tag or commit. The first commit that a worker resolves is pinned for the pool's revision."""
    name: str | None = None
    """The name under which the model is served. Default: the hub id, or the last part of the path."""
    chat_template: Annotated[str, Field(max_length=100_000)] | None = None
    """A Jinja template, or the path of a file with one on the workers. It replaces the checkpoint's chat template."""
    secret_name: str | None = None
    """A Secret whose key HF_TOKEN gives access to a gated model. Under `baton up`, set the variable HF_TOKEN."""
    cache_claim_name: str | None = None
    """A PersistentVolumeClaim that caches weights and compiled kernels. Default: an emptyDir."""
    adapters: Adapters = []
    """The LoRA adapters to serve. Workers load and unload them as the list changes, without a rollout."""


class CacheSpec(SpecModel):
    dtype: settings.KVDTypeChoice = "auto"
    """`fp8` stores the KV cache in 8 bits. `auto` uses `model.dtype`."""
    page_size: settings.PageSize | None = None
    """The number of tokens in a KV page. Default: 16."""
    host_size: Quantity = 0
    """The size of each worker's KV cache tier in host memory, such as 4Gi. 0 turns the tier off."""
    disk_size: Quantity = 0
    """The size of each worker's KV cache tier on the volume named kv-cache. 0 turns the tier off."""
    shared: bool = False
    """Add a KV cache tier in Redis, which the whole pool shares."""
    shared_size: Quantity = settings.SHARED_KV_BYTES
    """The size of the Redis tier. Default: 1Gi."""
    scope: settings.CacheScope = "key"
    """Who shares cached prefixes, in every tier: the requests of one API key (`key`), or all requests (`pool`)."""


class EngineSpec(SpecModel, settings.EngineOptions): ...


class DecodeEngineSpec(EngineSpec, settings.DecodeOptions):
    draft_model: Source | None = None
    """A smaller model with the same tokenizer, which proposes draft tokens. It is a source as in `model.source`, and
    the first commit that a worker resolves is pinned likewise."""


class PodsSpec(SpecModel):
    replicas: Replicas = 1
    """The number of pods, or with `maxReplicas` the autoscaler's minimum."""
    resources: dict[str, Any] = {}
    """The resources of the container named main. GPUs and RDMA devices go here."""
    template: dict[str, Any] = {}
    """A PodTemplateSpec that is merged over Baton's. Lists are merged by name, and your values win."""


class WorkersSpec(PodsSpec):
    model_config = ConfigDict(json_schema_extra={"x-kubernetes-validations": [_REPLICA_RANGE]})

    max_replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    """If set, the role is autoscaled between `replicas` and this. `baton up` runs `replicas` workers, or one for 0."""
    engine: EngineSpec = EngineSpec()
    """The engine's limits in each worker."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.replica_limit < self.replicas:
            raise ValueError(_REPLICA_RANGE["message"])
        return self

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def scales_to_zero(self) -> bool:
        return self.replicas == 0 < self.replica_limit

    @property
    def local_replicas(self) -> int:
        """The number of workers under `baton up`, which has no autoscaler to start a role from zero."""
        return 1 if self.scales_to_zero else self.replicas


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
        list[Annotated[str, ORIGIN.field(max_length=260), AfterValidator(ORIGIN.check)]], Field(max_length=64)
    ] = []
    """The origins from which browsers may call the pool (CORS), such as https://app.example.com."""


class RoutingSpec(SpecModel, settings.RoutingOptions): ...


class TargetsSpec(SpecModel, settings.TargetOptions): ...


class TransferSpec(SpecModel):
    transport: settings.TransportChoice = "auto"
    """How KV is transferred from prefill to decode. `auto` uses NIXL on one machine or over RDMA, and else Baton's
    authenticated TCP. `rdma` needs an RDMA device, and on a GPU it needs GPUDirect and never falls back to TCP.
    `tcp` never uses NIXL. `nixl` always does, even over UCX's TCP, which is not authenticated."""
    backend: settings.TransferBackend = "ucx"
    """The NIXL plugin. Use `libfabric` for EFA."""


class RolloutSpec(SpecModel):
    max_surge: Replicas = 1
    """How many extra workers of each role may run during a rollout. With 0, an old worker is removed first."""


class RedisSpec(SpecModel):
    url: Annotated[str, _REDIS_URL.field(max_length=300), AfterValidator(_REDIS_URL.check)] | None = None
    """The Redis for the shared KV tier, the shared queue and sessions: redis://host:port or rediss://host:port, with an
    optional /database and no credentials. Default: Baton starts one if the pool needs it."""
    secret_name: SecretName | None = None
    """A Secret whose key REDIS_PASSWORD is the password of that Redis, and of one that a model's source names."""
    resources: dict[str, Any] = {}
    """The resources of the container named main, in a Redis that Baton starts."""
    template: dict[str, Any] = {}
    """A PodTemplateSpec that is merged over that of a Redis that Baton starts. Its volume is named data."""


class PoolSpec(SpecModel):
    image: str | None = None
    """The worker image. Default: the chart's workerImage."""
    model: ModelSpec
    """The model to serve."""
    kv_cache: CacheSpec = CacheSpec()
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
        prefill = self.prefill.model_copy(update={"replicas": 0, "max_replicas": None})
        return self.model_copy(update={"prefill": prefill})

    def with_model(self, **changes: Any) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update=changes)})

    def workers(self, role: Role) -> WorkersSpec:
        return self.prefill if role == "prefill" else self.decode
