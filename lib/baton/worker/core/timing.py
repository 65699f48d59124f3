"""One job's stages in an engine, until they are reported. Times go by `time.monotonic`, and any thread may add."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from baton.config.spec import Role as RoleName
from baton.engine.plan import LayerHooks, Segment, StepPlan, Wait
from baton.engine.scheduler.sequence import Sequence
from baton.telemetry.stages import PROMPT_DONE, TRUNCATED, Stage, StageKind, pack
from baton.worker.core.connector import Role, WrappedRole
from baton.worker.ipc import StageReport, Submit

MAX_STAGES = 1024  # of a job on one worker
MAX_FINE_STAGES = 768  # then layers and transfers are left out, so that a long prompt's chunks still have room


class StageRecorder:
    def __init__(self, received: float) -> None:
        self.received = received
        self._unsent: deque[Stage] = deque()
        self._count = 0
        self._truncated = self._prompt_done = False

    def add(
        self,
        kind: StageKind,
        start: float,
        end: float,
        *,
        layer: int | None = None,
        layers: int | None = None,
        tokens: int | None = None,
        size: int | None = None,
        tier: str | None = None,
    ) -> None:
        if self.has_room(MAX_STAGES if layer is None else MAX_FINE_STAGES):
            self._count += 1
            zero = self.received
            self._unsent.append(Stage(kind, start - zero, end - zero, layer, layers, tokens, size, tier))

    def finish_prompt(self, now: float) -> None:
        """Only the first time counts: a job's other choices and its retractions are computed later."""
        if not self._prompt_done:
            self._prompt_done = True
            self._unsent.append(Stage(PROMPT_DONE, now - self.received, now - self.received))

    def has_room(self, stages: int = MAX_FINE_STAGES) -> bool:
        """For a stage that there is. If not, the report says that something is missing."""
        if self._count >= stages and not self._truncated:
            self._truncated = True
            self._unsent.append(Stage(TRUNCATED, 0, 0))
        return self._count < stages

    def take(self) -> bytes:
        return pack([self._unsent.popleft() for _ in range(len(self._unsent))])


# Either role, with the stages of some jobs timed. A step in which no such job reads a prompt costs one clock read.


LEAST_GPU_TOKENS = 512  # of a step whose layers decode times. A shorter one goes at the pace of the engine's thread.
_LEAST_WAIT_SECONDS = 0.001  # for a turn after admission, that is worth a stage
_REPORT_SECONDS = 0.25  # between two reports of a prompt's chunks


def least_timed_tokens(role: RoleName, on_gpu: bool, ranks: int) -> float:
    """Of prompts in a step, for its layers to be timed. Prefill has hooks anyway, but decode must not pay."""
    if role == "prefill":
        return 1
    # One token alone is replayed without Python, and hooks make ranks wait for each other.
    return math.inf if ranks > 1 else LEAST_GPU_TOKENS if on_gpu else 2


@dataclass(eq=False)
class _Job:
    id: str
    watch: StageRecorder
    leader: int
    layers: bool  # whether they are wanted
    traced: bool
    reported: float  # when it last was, or came
    answering: float | None = None  # since when
    numbers: set[int] = field(default_factory=set)  # of its sequences that have been read


@dataclass(eq=False)
class _Reading:
    """A sequence whose tokens are yet to be computed, for the first time or after a retraction."""

    job: _Job
    sequence: Sequence
    kind: StageKind  # of its wait
    since: float | None  # None once a step has taken it
    computed: int = 0  # as that wait began


@dataclass
class _Step:
    """It is also the step's hooks."""

    launched: float
    chunks: list[tuple[_Job, Segment]]
    finishing: set[int]  # the sequences whose last chunk it computes
    others: LayerHooks | None
    watcher: ThreadPoolExecutor | None
    layers: int = 0  # that have been launched
    marks: list[float] = field(default_factory=list)  # when each had really written its KV

    def before_layer(self, layer: int) -> None:
        if self.others:
            self.others.before_layer(layer)

    def after_layer(self, layer: int, written: Wait) -> None:
        self.layers += 1
        if self.watcher:
            self.watcher.submit(self._mark, written)
        else:
            self._mark(written)
        if self.others:
            self.others.after_layer(layer, written)

    def _mark(self, written: Wait) -> None:
        written()
        self.marks.append(time.monotonic())


class TimedRole(WrappedRole):
    def __init__(self, role: Role, report: Callable[[StageReport], None], least_tokens: float, on_gpu: bool) -> None:
        super().__init__(role)
        self._report, self._least_tokens = report, least_tokens
        self._watcher = ThreadPoolExecutor(1, "layer-times") if on_gpu else None  # the engine must go on launching
        self._jobs: dict[str, _Job] = {}
        self._leaders: dict[int, _Job] = {}  # this and the next by sequence number
        self._readings: dict[int, _Reading] = {}
        self._steps: dict[int, _Step] = {}  # by the id of their plan: two at most
        self._completed = 0.0

    def take(self, command: Submit) -> None:
        sequence = self.submit(dispatch := command.dispatch)
        if dispatch.timed or command.traced:
            watch = StageRecorder(command.received)
            job = _Job(dispatch.job.id, watch, sequence.number, dispatch.timed, command.traced, command.received)
            self._jobs[job.id] = self._leaders[job.leader] = job
            self._await(job, sequence, "queue", command.received)

    def close(self, job_id: str) -> None:
        if job := self._jobs.pop(job_id, None):
            now = time.monotonic()
            del self._leaders[job.leader]
            for reading in filter(None, (self._readings.pop(number, None) for number in job.numbers)):
                sequence = reading.sequence
                if reading.since is not None and not (sequence.admissions and not sequence.family.answers):
                    kind = "handover" if sequence.admissions and sequence.remote else reading.kind
                    job.watch.add(kind, reading.since, now)
            if job.traced and job.answering:  # A router sees this stage for itself.
                job.watch.add("decode", job.answering, now)
            self._report(StageReport(job_id, job.watch.take(), last=True))
        self._role.close(job_id)

    def admitted(self, sequence: Sequence) -> None:
        if (reading := self._readings.get(sequence.number)) and reading.since is not None:
            reading.job.watch.add("queue", reading.since, now := time.monotonic())
            self._note_cached(reading, now)
        self._role.admitted(sequence)

    def loaded(self, sequence: Sequence, began: float, tier: str, tokens: int) -> None:
        if job := self._leaders.get(sequence.number):
            job.watch.add("load", began, now := time.monotonic(), tokens=tokens, tier=tier)
            if (reading := self._readings.get(sequence.number)) and reading.since is not None:
                self._note_cached(reading, now)

    def retracted(self, sequence: Sequence) -> None:
        if job := self._jobs.get(sequence.job.id):
            self._await(job, sequence, "retracted", time.monotonic())

    def wrote(self, number: int, layers: range, size: int, began: float, ended: float) -> None:
        """On the room loop: a WRITE has landed."""
        if job := self._leaders.get(number):
            job.watch.add("transfer", began, ended, layer=layers.start, layers=len(layers), size=size)

    def hooks(self, plan: StepPlan) -> LayerHooks | None:
        others, readings = self._role.hooks(plan), self._readings
        if not readings or not (segments := [each for each in plan.segments if each.sequence in readings]):
            return others
        now = time.monotonic()
        chunks = [(self._launch(segment, now), segment) for segment in segments]
        finishing = {each.sequence for each in segments if each.sequence not in readings}
        step = self._steps[id(plan)] = _Step(now, chunks, finishing, others, self._watcher)
        read = [(job, count) for job, each in chunks if (count := len(each.tokens) - each.drafts) > 1 or not each.draw]
        wanted = sum(count for _, count in read) >= self._least_tokens
        return step if wanted and any(job.layers and job.watch.has_room() for job, _ in read) else others

    def completed(self, plan: StepPlan) -> None:
        before, self._completed = self._completed, time.monotonic()
        if not self._steps or not (step := self._steps.pop(id(plan), None)):
            return
        began, ended = max(step.launched, before), self._completed  # On a GPU it was launched behind the step before.
        marks = [min(max(mark, began), ended) for mark in step.marks.copy()]
        marks += [ended] * (step.layers - len(marks))  # of which the watcher has yet to hear
        for job, segment in step.chunks:
            job.watch.add("compute", began, ended, tokens=len(segment.tokens) - segment.drafts)
            for layer, mark in enumerate(marks if job.layers else ()):
                job.watch.add("layer", marks[layer - 1] if layer else began, mark, layer=layer)
            if segment.draw:
                job.answering = job.answering or ended
            if done := segment.sequence in step.finishing:
                job.watch.finish_prompt(ended)
            # Somebody may be watching, and this worker may not live to the job's end.
            if (done or ended - job.reported > _REPORT_SECONDS) and job.id in self._jobs:
                job.reported = ended
                self._report(StageReport(job.id, job.watch.take()))

    def _note_cached(self, reading: _Reading, now: float) -> None:
        job, sequence = reading.job, reading.sequence
        reading.since, reading.computed = now, sequence.computed
        if sequence.computed == len(sequence.tokens):  # Prefill has nothing to compute.
            job.watch.finish_prompt(now)
            self._report(StageReport(job.id, job.watch.take()))

    def _await(self, job: _Job, sequence: Sequence, kind: StageKind, since: float) -> None:
        job.numbers.add(sequence.number)
        self._readings[sequence.number] = _Reading(job, sequence, kind, since)

    def _launch(self, segment: Segment, now: float) -> _Job:
        reading = self._readings[segment.sequence]
        since, reading.since = reading.since, None
        if since is not None and not reading.sequence.unproven:  # which has been waiting for its load
            if reading.kind == "retracted":
                reading.job.watch.add("retracted", since, now)
            elif segment.start > reading.computed:
                reading.job.watch.add("handover", since, now)
            elif now - since >= _LEAST_WAIT_SECONDS:
                reading.job.watch.add("queue", since, now)
        if segment.start + len(segment.tokens) >= len(reading.sequence.tokens):
            del self._readings[segment.sequence]
        return reading.job
