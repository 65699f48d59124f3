"""Watches the manifest's list of adapters under `baton up`, and downloads them, since its workers run offline."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from baton.config.adapters_file import FILE_VARIABLE, encode_adapters
from baton.config.manifest import read_pool
from baton.config.spec import AdapterSpec, PoolSpec
from baton.protocol.pool_state import adapter_key, pinned_adapters
from baton.store.weights.source import commit_of, fetch_adapter
from baton.utils.errors import BatonError

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class LocalAdapters:
    def __init__(self, manifest: Path | None, spec: PoolSpec, scratch: Path) -> None:
        """Without a manifest there is no list, and workers follow BATON_ADAPTERS_FILE if the user has set it."""
        self._file = scratch / "adapters.json"
        self.variables = {FILE_VARIABLE: str(self._file)} if manifest else {}
        self._manifest, self._spec = manifest, spec
        self._listed: list[AdapterSpec] = []
        self._commits: dict[str, str] = {}  # the pinned commit of each listed branch

    def publish(self, adapters: list[AdapterSpec]) -> None:
        self._commits = {key: self._commits[key] for key in map(adapter_key, adapters) if key in self._commits}
        for adapter in adapters:
            if adapter not in self._listed and adapter_key(adapter) not in self._commits:
                try:
                    if commit := commit_of(adapter.source, fetch_adapter(adapter.source, adapter.revision)):
                        self._commits[adapter_key(adapter)] = commit
                except BatonError as error:  # workers will refuse it, and serve the rest
                    log.error("Cannot fetch the adapter %s: %s", adapter.name, error)
        if adapters != self._listed:
            draft = self._file.with_suffix(".draft")
            draft.write_text(encode_adapters(pinned_adapters(adapters, self._commits)))
            draft.replace(self._file)
        self._listed = adapters

    async def follow(self) -> None:
        seen = 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if (path := self._manifest) and path.is_file():  # a pipe cannot be read twice
                with suppress(OSError):  # an editor may be replacing it
                    if seen != (seen := path.stat().st_ctime_ns):
                        await asyncio.to_thread(self._reload, path)

    def _reload(self, path: Path) -> None:
        try:
            spec = read_pool(path).spec
            self.publish(spec.model.adapters)
        except BatonError as error:
            log.error("The adapters stay as they were. %s", error)
            return
        if len({each.model_dump_json(exclude={"model": {"adapters"}}) for each in (spec, self._spec)}) > 1:
            log.warning("In an edit to %s, only model.adapters takes effect without a restart", path)
