"""What a pool's routers have told the operator, boiled down to what a pass acts on."""

from dataclasses import dataclass, field

from baton.core.job import PATHS_SLOWEST_FIRST, TransferPath
from baton.core.report import RouterReport
from baton.core.spec import Role
from baton_operator.autoscaler import Need
from baton_operator.objects import Object

_NOTABLE_RATIO = 2  # of two bandwidths. Less is noise, for which a settled pool must not be written to.


@dataclass(frozen=True)
class Findings:
    needs: dict[Role, Need] = field(default_factory=dict)
    downloading: frozenset[str] = frozenset()  # workers' addresses
    obstacles: dict[str, str] = field(default_factory=dict)  # by address
    refused_adapter: str | None = None  # the first, with why
    writing_nothing: frozenset[str] = frozenset()  # the revisions whose model only embeds or reranks
    transfer: tuple[TransferPath, int] | None = None  # the worst worker's path, and its bytes a second
    unreachable: str | None = None  # why a ready router gives no report
    model: Object | None = None  # `status.model`, if a worker is serving

    @classmethod
    def of(cls, reports: list[RouterReport], needs: dict[Role, Need], unreachable: str | None) -> "Findings":
        workers = {each.address: each.status for report in reports for each in report.workers}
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
