"""What a pool's routers have told the operator, boiled down to what a pass acts on."""

from collections import Counter
from dataclasses import dataclass, field

from baton.config.spec import Role
from baton.protocol.admin import AdminState
from baton.protocol.job import PATHS_SLOWEST_FIRST, TransferPath
from baton.protocol.router_report import RouterReport
from baton.protocol.wire import WorkerStatus
from baton_operator.autoscaler.policy import ReplicaRange
from baton_operator.resources.objects import Object

_NOTABLE_RATIO = 2  # of two bandwidths. Less is noise, for which a settled pool must not be written to.


@dataclass(frozen=True)
class RouterReports:
    needs: dict[Role, ReplicaRange] = field(default_factory=dict)
    downloading: frozenset[str] = frozenset()  # workers' addresses
    obstacles: dict[str, str] = field(default_factory=dict)  # by address
    refused_adapter: str | None = None  # the first, with why
    writing_nothing: frozenset[str] = frozenset()  # the revisions whose model only embeds or reranks
    transfer: tuple[TransferPath, int] | None = None  # the worst worker's path, and its bytes a second
    unreachable: str | None = None  # why a ready router gives no report
    model: Object | None = None  # `status.model`, if a worker is serving
    changing: bool = False  # a worker has yet to take an admin state
    unrestored: str | None = None  # why one cannot
    admin: dict[str, AdminState] = field(default_factory=dict)  # by origin, the latest that a worker was given
    has_all_states: bool = False  # every ready router has reported, each with a worker that has loaded
    unlinked: str | None = None  # why no router can be told the stored state

    @classmethod
    def of(
        cls, reports: list[RouterReport], needs: dict[Role, ReplicaRange], unreachable: str | None
    ) -> "RouterReports":
        workers = {each.address: each.status for report in reports for each in report.workers}
        statuses = {each.status.id: each.status for report in reports for each in report.workers}.values()
        transfers = [
            (path, each.transfer_bytes_per_second or 0) for each in workers.values() if (path := each.transfer_path)
        ]
        listed = (each for status in workers.values() for each in status.adapters.items())
        refusals = (f"Workers cannot serve the adapter {name}: {each.refusal}" for name, each in listed if each.refusal)
        return cls(
            refused_adapter=min(refusals, default=None),
            writing_nothing=frozenset(each.revision for each in workers.values() if not each.generates),
            needs=needs,
            downloading=frozenset(address for address, status in workers.items() if status.downloading),
            obstacles={address: status.obstacle for address, status in workers.items() if status.obstacle},
            transfer=min(transfers, key=lambda each: (PATHS_SLOWEST_FIRST.index(each[0]), each[1]), default=None),
            unreachable=unreachable,
            model=_served_model([each for each in statuses if each.ready and each.role == "decode"]),
            changing=any(each.state.generation < each.given.generation for each in statuses),
            unrestored=min((each.fault for report in reports for each in report.workers if each.fault), default=None),
        )

    def transfer_status(self, published: Object | None) -> Object | None:
        """The last word stands until a worker has news."""
        if not self.transfer:
            return published
        path, megabytes = self.transfer[0], max(1, round(self.transfer[1] / 1e6))
        if published and published.get("path") == path:
            slower, faster = sorted([megabytes, published.get("megabytesPerSecond", 0)])
            if faster <= _NOTABLE_RATIO * slower:
                return published
        return {"path": path, "megabytesPerSecond": megabytes}


def admin_states(reports: list[RouterReport]) -> dict[str, AdminState]:
    statuses = (each.status for report in reports for each in report.workers if each.status.given.generation)
    return {each.origin: each.given for each in sorted(statuses, key=lambda each: each.given.generation)}


def shows_state(report: RouterReport) -> bool:
    """A router gives a worker its admin state only once the worker has loaded."""
    return any(each.status.fingerprint for each in report.workers)


def _served_model(decodes: list[WorkerStatus]) -> Object | None:
    """In a rollout, that of most workers."""
    counts = Counter((each.source, each.commit or "", each.fingerprint) for each in decodes if each.source)
    if not counts:
        return None
    source, commit, fingerprint = max(counts, key=lambda each: (counts[each], each))
    return {"source": source, "fingerprint": fingerprint} | ({"commit": commit} if commit else {})
