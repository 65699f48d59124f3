"""A profile: the measured times of a worker's steps and KV transfers. Its JSON is a stored format."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from baton.config.settings import PageSize
from baton.config.spec import ROLES, PoolSpec, Role
from baton.engine.kv_cache.sizing import context_limit
from baton.engine.scheduler.step_cost_estimator import FEWEST_TIMED_TOKENS, split_cost
from baton.protocol.kv_cache_spec import KVCacheSpec, StateSpec
from baton.protocol.step_cost import StepCostModel
from baton.utils.errors import BatonError
from baton.utils.parsing import read_text

PROFILE_VERSION = 1
MAX_PROFILE_BYTES = 1 << 20
MIN_SLOWDOWN, MAX_SLOWDOWN = 0.1, 100
_SIMULATED_LAYERS = 4  # A model's layers are merged into about this many, since each costs several events.

Count = Annotated[int, Meta(ge=1, le=1 << 27)]
Seconds = Annotated[float, Meta(ge=0, le=3600)]
Factor = Annotated[float, Meta(ge=MIN_SLOWDOWN, le=MAX_SLOWDOWN)]
Points = Annotated[dict[Count, Seconds], Meta(min_length=1, max_length=256)]
Windows = Annotated[tuple[Annotated[int, Meta(ge=0, le=1 << 27)], ...], Meta(min_length=1, max_length=256)]


class Slowdown(Struct, frozen=True, forbid_unknown_fields=True):
    """The factors by which a step is slower in a serving pool than when it is timed alone."""

    streams: Factor = 1.0  # for a decode-only step
    chunks: Factor = 1.0  # for a step with prefill


class RecurrentState(Struct, frozen=True, forbid_unknown_fields=True):
    slots: Count
    bytes: Annotated[int, Meta(ge=1, le=1 << 40)]  # of one slot


class WorkerProfile(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    hardware: Annotated[str, Meta(max_length=200)]
    gpus: Annotated[int, Meta(ge=0, le=64)]
    cores: Count
    kv_tokens: Count
    context_tokens: Count
    batch_tokens: Count  # the worker's default
    page_size: PageSize
    kv_bytes_per_token: Count
    sliding_windows: Windows | UnsetType = UNSET  # of each cache group, where 0 is full attention
    recurrent_state: RecurrentState | UnsetType = UNSET
    streams: Points  # seconds of a decode-only step with no context, by batch size
    chunks: Points  # seconds of a step with prefill, with no context and no sampling, by its tokens
    draws: Points  # seconds that sampling adds to such a step, by the number of samples
    context_seconds: Seconds  # for each token of KV that a step reads
    attention_seconds: Seconds  # for each pair of a chunk's token and a token before it
    slowdown: Slowdown = Slowdown()
    jitter: Annotated[float, Meta(ge=0, le=1)]  # the standard deviation of the logarithm of a step's time
    write_seconds: Seconds  # of a WRITE, whatever its size
    write_bytes_per_second: Annotated[float, Meta(ge=1000, le=1e15)]

    def __post_init__(self) -> None:
        if min(*self.streams.values(), *self.chunks.values()) < 1e-6:
            raise ValueError("a step in `streams` or `chunks` must take a microsecond or more")
        if self.recurrent_state and self.sliding_windows:
            raise ValueError("a model cannot have both `recurrentState` and `slidingWindows`")

    @property
    def cost(self) -> int:
        return self.gpus or self.cores

    @property
    def unit(self) -> str:
        return "GPU" if self.gpus else "core"

    @property
    def windows(self) -> tuple[int, ...]:
        return self.sliding_windows or (0,)

    @property
    def kv_spec(self) -> KVCacheSpec:
        """A cache with this worker's windows and bytes for each token. Its head size is whatever gives those."""
        windows = self.windows * math.ceil(_SIMULATED_LAYERS / len(self.windows))
        size, layers = max(1, round(self.kv_bytes_per_token / (4 * len(windows)))), len(windows)
        state = StateSpec(layers, 1, -(-self.recurrent_state.bytes // (4 * layers))) if self.recurrent_state else None
        return KVCacheSpec(
            layers=layers,
            kv_heads=1,
            head_size=size,
            page_size=self.page_size,
            dtype="float16",
            windows=windows,
            state=state,
        )

    @property
    def state_slots(self) -> int:
        return self.recurrent_state.slots if self.recurrent_state else 0

    def request_limit(self, max_requests: int) -> int:
        """How many requests it runs at once."""
        return min(max_requests, self.state_slots or max_requests)

    def context_limit(self, batch_tokens: int) -> int:
        """The longest request that fits in its KV pool."""
        return context_limit(self.kv_spec, self.kv_spec.pool_pages(self.kv_tokens), self.context_tokens, batch_tokens)


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    version: int
    settings: dict[str, Any]  # by their paths in the manifest
    decode: WorkerProfile
    prefill: WorkerProfile | None = None  # if it differs

    def __post_init__(self) -> None:
        alike = ("unit", "page_size", "kv_bytes_per_token", "kv_spec")
        if any(getattr(self.worker("prefill"), name) != getattr(self.decode, name) for name in alike):
            raise ValueError("`prefill` and `decode` must agree in their KV cache's shape, and in having GPUs")

    def worker(self, role: Role) -> WorkerProfile:
        return (role == "prefill" and self.prefill) or self.decode


def attended_tokens(windows: tuple[int, ...], *contexts: float) -> float:
    """The tokens of KV that streams of these lengths read in a step, averaged over the cache groups."""
    return sum(sum(map(min, contexts, repeat(each)) if each else contexts) for each in windows) / len(windows)


def attended_pairs(windows: tuple[int, ...], start: int, length: int) -> float:
    """The pairs of a chunk's token and a token that it attends to, averaged over the cache groups."""

    def pairs_before(end: int) -> float:
        return sum(end * end - (max(0, end - each) ** 2 if each else 0) for each in windows) / (2 * len(windows))

    return pairs_before(start + length) - pairs_before(start)


class ProfiledCosts:
    """Estimates the time of any step from those that were measured."""

    def __init__(self, worker: WorkerProfile) -> None:
        self._streams, self._chunks, self._draws = map(PiecewiseLinear, (worker.streams, worker.chunks, worker.draws))
        self._context, self._attention = worker.context_seconds, worker.attention_seconds
        self._slowdown, self._windows = worker.slowdown, worker.windows

    def step(self, streams: int, context: float, chunks: Iterable[tuple[int, int]] = (), draws: int = 0) -> float:
        """`context` is the streams' `attended_tokens`. A chunk is (start, length). `draws` counts those that sample."""
        seconds, tokens = self._context * context, 0
        for start, length in chunks:
            tokens += length
            reading = self._context * attended_tokens(self._windows, start)
            seconds += max(reading, self._attention * attended_pairs(self._windows, start, length))
        if not tokens:
            return self._slowdown.streams * (seconds + self._streams[streams])
        seconds += self._chunks[tokens + streams] + (self._draws[streams + draws] if streams + draws else 0)
        return self._slowdown.chunks * seconds

    def prompt(self, start: int, end: int, chunk: int) -> float:
        """The seconds to prefill these positions on an idle worker."""
        whole, rest = divmod(end - start, chunk)
        attention = self._attention * attended_pairs(self._windows, start, end - start)
        return self._slowdown.chunks * (whole * self._chunks[chunk] + (self._chunks[rest] if rest else 0) + attention)

    def step_cost(self, chunk: int) -> StepCostModel:
        """The cost model that a worker with this chunk size would have learned after serving for a while."""
        slowdown, step = self._slowdown.chunks, self.step(1, 0)
        seconds = slowdown * self._chunks[chunk]
        token, fixed = split_cost(step, slowdown * self._chunks[min(FEWEST_TIMED_TOKENS, chunk)], seconds, chunk)
        return StepCostModel(step, token, fixed, slowdown * self._attention)


class PiecewiseLinear(dict[int, float]):
    """Linear interpolation. It is constant before the first point, and extrapolates beyond the last."""

    def __init__(self, points: dict[int, float]) -> None:
        super().__init__(points)
        self._counts = sorted(points)

    def __missing__(self, count: int) -> float:
        """Compute a value, and cache it. There is at most one for each step size."""
        counts = self._counts
        if count < counts[0]:
            return self[counts[0]]
        if len(counts) == 1:
            return self[counts[0]] * count / counts[0]
        index = min(bisect_left(counts, count), len(counts) - 1)
        low, high = counts[index - 1], counts[index]
        slope = (self[high] - self[low]) / (high - low)
        self[count] = self[high] + (count - high) * (slope if count < high else max(0, slope))
        return self[count]


def settings_of(spec: PoolSpec) -> dict[str, Any]:
    """The manifest fields that affect a profile. `baton plan` writes none of them."""
    model = spec.model
    settings = {
        "model.source": model.source,
        "model.revision": model.revision,
        "model.dtype": model.dtype,
        "model.implementation": None if model.implementation == "auto" else model.implementation,  # as in old profiles
        "model.quantization": model.quantization,
        "model.maxContextTokens": model.max_context_tokens,
        "model.configOverrides": model.config_overrides,
        "kvCache.dtype": spec.kv_cache.dtype,
        "kvCache.pageSize": spec.kv_cache.page_size,
        "transfer.transport": spec.transfer.transport,
        "transfer.backend": spec.transfer.backend,
    }
    return settings | {f"{role}.{name}": value for role in ROLES for name, value in size_of(spec, role).items()}


def size_of(spec: PoolSpec, role: Role) -> dict[str, Any]:
    workers, engine = spec.workers(role), spec.workers(role).engine
    stated = [each for kind in ("limits", "requests") if isinstance(each := workers.resources.get(kind), dict)]
    size = {"engine.tensorParallel": engine.tensor_parallel, "engine.kvCacheTokens": engine.kv_cache_tokens}
    resources = {name: next((str(it[name]) for it in stated if it.get(name)), None) for name in ("cpu", "memory")}
    return size | {f"resources.{name}": value for name, value in resources.items()}


def read_profile(path: Path, spec: PoolSpec) -> Profile:
    try:
        content = read_text(path, MAX_PROFILE_BYTES)
        if (version := msgspec.json.decode(content, type=_Versioned).version) != PROFILE_VERSION:
            raise BatonError(f"{path} is a profile of version {version}, and this release reads {PROFILE_VERSION}")
        profile = msgspec.json.decode(content, type=Profile)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BatonError(f"{path} is not a profile: {error}") from None
    faults = [
        f"spec.{name} is {_shown(profile.settings.get(name))} there, and {_shown(value)} in the manifest"
        for name, value in settings_of(spec).items()
        if profile.settings.get(name) != value
    ]
    if faults:
        raise BatonError(f"{path} was measured for another pool: {'; '.join(faults)}")
    return profile


def as_json(profile: Profile) -> bytes:
    return msgspec.json.format(msgspec.json.encode(profile)) + b"\n"


class _Versioned(Struct):
    version: int


def _shown(value: object) -> str:
    return "unset" if value is None else f"{json.dumps(value):.200}"
