"""A worker whose times can be worked out by hand: a step of streams takes 10 ms, and a prompt's token 1 ms."""

from msgspec import structs

from baton.config.spec import PoolSpec
from baton_sim.planner.profile import PROFILE_VERSION, Profile, WorkerProfile, settings_of

WORKER = WorkerProfile(
    hardware="made up",
    gpus=0,
    cores=1,
    kv_tokens=8192,
    context_tokens=4096,
    batch_tokens=256,
    page_size=16,
    kv_bytes_per_token=1024,
    streams={1: 0.01, 2: 0.01},
    chunks={10: 0.01, 20: 0.02},
    draws={1: 0},
    context_seconds=0,
    attention_seconds=0,
    jitter=0,
    write_seconds=0,
    write_bytes_per_second=1e12,
)


def pool(first_token_ms=1000, inter_token_ms=50, **spec):
    targets = {"firstTokenMs": first_token_ms, "interTokenMs": inter_token_ms}
    return PoolSpec.model_validate({"model": {"source": "made/up"}, "targets": targets} | spec)


def profile_of(spec=None, **changes):
    settings = settings_of(spec or pool())
    return Profile(version=PROFILE_VERSION, settings=settings, decode=structs.replace(WORKER, **changes))
