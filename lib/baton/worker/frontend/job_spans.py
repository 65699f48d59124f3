"""A job on this worker as a span of its trace, with its stages as that span's children."""

from dataclasses import dataclass, field

from baton.telemetry.stages import PROMPT_DONE, TRUNCATED, Stage, unpack
from baton.telemetry.tracing import Attributes, Span

MAX_CHILDREN = 64  # a long prompt may have hundreds of chunks


@dataclass
class JobSpan:
    span: Span
    received: float
    attributes: Attributes
    error: str | None = None
    stages: list[Stage] = field(default_factory=list)

    def add(self, packed: bytes) -> None:
        self.stages += (each for each in unpack(packed) if each.kind not in ("layer", TRUNCATED, PROMPT_DONE))

    def end(self, now: float) -> None:
        """All WRITEs become one span, since a span for each would cost more than a short request does."""
        writes = [each for each in self.stages if each.kind == "transfer"]
        stages = [each for each in self.stages if each.kind != "transfer"]
        if writes:
            stages.append(Stage("transfer", writes[0].start, writes[-1].end, bytes=sum(w.bytes or 0 for w in writes)))
        for stage in sorted(stages, key=lambda each: each.kind == "compute")[:MAX_CHILDREN]:
            attributes = {"baton.tokens": stage.tokens, "baton.bytes": stage.bytes, "baton.tier": stage.tier}
            self.span.child(stage.kind, self.received + stage.start).end(self.received + stage.end, attributes)
        self.span.end(now, self.attributes, self.error)
