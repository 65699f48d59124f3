"""The cache tiers that a worker's settings ask for, and whether they suit its model."""

from baton.config.settings import WorkerSettings
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.store.kv.chunks import ChunkFormat
from baton.utils.errors import BatonError


def tier_sizes(settings: WorkerSettings) -> dict[str, int]:
    """In bytes, by the name of the field under kvCache. A tier that is off has 0."""
    return {
        "hostSize": settings.kv_host_size,
        "diskSize": settings.kv_disk_size,
        "sharedSize": settings.kv_shared * settings.kv_shared_size,
    }


def check_tiers(settings: WorkerSettings, kv_spec: KVCacheSpec) -> None:
    least = kv_spec.kv_heads * ChunkFormat(kv_spec).value_bytes
    for name, size in tier_sizes(settings).items():
        if size and kv_spec.state:
            raise BatonError(
                f"kvCache.{name} turns on a cache tier, and a tier cannot hold this model's recurrent state. "
                "Turn the tier off: the prefix cache still works."
            )
        if 0 < size < least and settings.prefix_cache:
            raise BatonError(f"kvCache.{name} is {size:,} bytes, and one chunk of KV takes {least:,}")
