"""Builds a worker's cache tiers from its settings."""

import logging
from pathlib import Path

from baton.config.settings import WorkerSettings
from baton.engine.executor.model_runner import ModelRunner
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.kv_cache.tiers.base import ChunkCopier, Tier
from baton.engine.kv_cache.tiers.host import HostTier
from baton.engine.kv_cache.tiers.manager import OnLoaded, TierChanges, TierManager
from baton.engine.kv_cache.tiers.pool_copy import host_memory
from baton.engine.kv_cache.tiers.sizes import tier_sizes
from baton.engine.loop import CallQueue
from baton.protocol.block_hash import chunk_pages
from baton.store.kv.disk_backend import DiskBackend

log = logging.getLogger(__name__)


def open_tiers(
    settings: WorkerSettings,
    role: str,
    inbox: CallQueue,
    runner: ModelRunner,
    pool: PagePool,
    memory: ChunkCopier,
    on_loaded: OnLoaded,
) -> TierManager | None:
    kv_spec, changes = runner.kv_spec, TierChanges()
    sizes = tier_sizes(settings)
    if not any(sizes.values()):
        return None
    if not settings.prefix_cache:
        log.warning("Without the prefix cache, this worker uses no cache tier")
        return None
    # Only here, as the Redis client is slow to import.
    from baton.engine.kv_cache.tiers.stored import DiskTier, RedisTier
    from baton.store.kv.redis_backend import RedisBackend
    from baton.store.redis import RedisServer

    tiers: list[Tier] = []
    if settings.kv_host_size:
        buffer = host_memory(settings.kv_host_size, runner.pool.device)
        chunk_bytes = chunk_pages(kv_spec.page_size) * kv_spec.layers * kv_spec.layer_page_bytes
        tiers.append(HostTier(buffer, chunk_bytes, kv_spec.layers, changes.note))
    if settings.kv_disk_size:
        folder = Path(settings.kv_disk_path).expanduser()
        tiers.append(DiskTier(DiskBackend(folder, role, settings.kv_disk_size, changes.note), kv_spec))
    if sizes["sharedSize"]:
        server = RedisServer.of_pool(settings.required_redis_url("kv_shared"))
        tiers.append(RedisTier(RedisBackend(server, settings.pool_name, settings.kv_shared_size), kv_spec))
    log.info("Cache tiers: %s", ", ".join(tier.name for tier in tiers))
    return TierManager(inbox, kv_spec, pool, memory, tiers, changes, on_loaded)
