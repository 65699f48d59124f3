"""Summarizes the reports of a pool's routers into what a reconcile acts on."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from baton.config.spec import Role
from baton.protocol.admin import AdminState
from baton.protocol.job import PATHS_SLOWEST_FIRST, TransferPath
from baton.protocol.router_report import RouterReport
from baton.protocol.wire import WorkerStatus
from baton_operator.autoscaler.policy import ReplicaRange
from baton_operator.resources.objects import Object

_SIGNIFICANT_RATIO = 2  # A smaller change in bandwidth is noise, and must not cause a status write.


@dataclass(frozen=True)
class RouterReports:
    replica_ranges: dict[Role, ReplicaRange] = field(default_factory=dict)  # the autoscaler's recommendation
    downloading: frozenset[str] = frozenset()  # the addresses of workers that are downloading the model
    obstacles: dict[str, str] = field(default_factory=dict)  # by address: why a worker cannot start loading
    slow_paths: dict[str, list[str]] = field(default_factory=dict)  # by address: what a worker does slowly, and why
    refused_adapter: str | None = None  # a message about the first adapter that workers refuse
    pooling_revisions: frozenset[str] = frozenset()  # the revisions whose model only embeds or reranks
    transfer: tuple[TransferPath, int] | None = None  # the slowest worker's path, and its bytes per second
    model: Object | None = None  # `status.model`, if a worker is serving
    applying_state: bool = False  # A worker has yet to apply an admin state.
    admin: dict[str, AdminState] = field(default_factory=dict)  # by origin, the latest that a worker was given
    has_all_states: bool = False  # Every ready router has reported, each with a worker that has loaded.
    report_error: str | None = None  # why a ready router gives no report
    restore_error: str | None = None  # why a worker cannot apply the admin state
    link_error: str | None = None  # why the stored state cannot be sent to any router

    @classmethod
    def of(cls, reports: list[RouterReport]) -> "RouterReports":
        connected = [each for report in reports for each in report.workers]
        workers = {each.address: each.status for each in connected}
        statuses = {each.status.id: each.status for each in connected}.values()
        paths = [(it.transfer_path, it.transfer_bytes_per_second or 0) for it in workers.values() if it.transfer_path]
        listed = (each for status in workers.values() for each in status.adapters.items())
        refusals = (f"Workers cannot serve the adapter {name}: {each.refusal}" for name, each in listed if each.refusal)
        return cls(
            refused_adapter=min(refusals, default=None),
            pooling_revisions=frozenset(each.revision for each in workers.values() if not each.generates),
            downloading=frozenset(address for address, status in workers.items() if status.downloading),
            obstacles={address: status.obstacle for address, status in workers.items() if status.obstacle},
            slow_paths={it.address: [*it.status.slow_paths.values()] for it in connected if it.status.slow_paths},
            transfer=min(paths, key=lambda each: (PATHS_SLOWEST_FIRST.index(each[0]), each[1]), default=None),
            model=_served_model([each for each in statuses if each.ready and each.role == "decode"]),
            applying_state=any(each.state.generation < each.given.generation for each in statuses),
            restore_error=min((each.fault for each in connected if each.fault), default=None),
        )

    def transfer_status(self, published: Object | None) -> Object | None:
        """Return `status.transfer`. The published value stays until a worker reports a significantly different one."""
        if not self.transfer:
            return published
        path, megabytes = self.transfer[0], max(1, round(self.transfer[1] / 1e6))
        if published and published.get("path") == path:
            slower, faster = sorted([megabytes, published.get("megabytesPerSecond", 0)])
            if faster <= _SIGNIFICANT_RATIO * slower:
                return published
        return {"path": path, "megabytesPerSecond": megabytes}


def admin_states(reports: Iterable[RouterReport]) -> dict[str, AdminState]:
    statuses = (each.status for report in reports for each in report.workers if each.status.given.generation)
    return {each.origin: each.given for each in sorted(statuses, key=lambda each: each.given.generation)}


def _served_model(decodes: list[WorkerStatus]) -> Object | None:
    """The model that the most decode workers serve. They differ during a rollout."""
    counts = Counter((each.source, each.commit or "", each.fingerprint) for each in decodes if each.source)
    if not counts:
        return None
    source, commit, fingerprint = max(counts, key=lambda each: (counts[each], each))
    return {"source": source, "fingerprint": fingerprint} | ({"commit": commit} if commit else {})
