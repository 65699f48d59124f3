"""Times the stages of jobs whose timeline or trace is wanted, by `time.monotonic`.

A step in which no such job has prompt tokens costs one clock read.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from baton.config.spec import Role
from baton.engine.plan import LayerHooks, SequenceSegment, StepPlan, Wait
from baton.engine.scheduler.sequence import Sequence
from baton.telemetry.stages import PROMPT_DONE, TRUNCATED, Stage, StageKind, pack
from baton.utils.clock import paused_seconds
from baton.worker.ipc import StageReport, SubmitJob

MAX_STAGES = 1024  # of a job on one worker
MAX_FINE_STAGES = 768  # then layers and transfers are left out, so that a long prompt's chunks still fit
MIN_GPU_TOKENS = 512  # A shorter step is bound by kernel launches, which layer hooks would slow down.
_MIN_WAIT_SECONDS = 0.001  # A shorter wait between admission and the first step gets no stage.
_REPORT_SECONDS = 0.25  # between two reports of a prompt's chunks


class StageRecorder:
    """One job's stages, until they are reported. Any thread may add to it."""

    def __init__(self, received: float) -> None:
        self.received = received
        self._unsent: deque[Stage] = deque()
        self._count = 0
        self._truncated = self._prompt_done = False

    def add(self, stage: Stage) -> None:
        """Takes a stage with absolute times, and makes them relative to when the job was received."""
        if self.has_capacity(MAX_STAGES if stage.layer is None else MAX_FINE_STAGES):
            self._count += 1
            stage.start, stage.end = stage.start - self.received, stage.end - self.received
            self._unsent.append(stage)

    def finish_prompt(self, now: float) -> None:
        """Only the first time counts: a job's other choices and its retractions are computed later."""
        if not self._prompt_done:
            self._prompt_done = True
            self._unsent.append(Stage(PROMPT_DONE, now - self.received, now - self.received))

    def has_capacity(self, stages: int = MAX_FINE_STAGES) -> bool:
        """Whether one more stage fits. If not, the report is marked as truncated."""
        if self._count >= stages and not self._truncated:
            self._truncated = True
            self._unsent.append(Stage(TRUNCATED, 0, 0))
        return self._count < stages

    def take(self) -> bytes:
        return pack([self._unsent.popleft() for _ in range(len(self._unsent))])


def min_timed_tokens(role: Role, on_gpu: bool, ranks: int) -> float:
    """How many prompt tokens a step needs for its layers to be timed. Prefill has layer hooks anyway."""
    if role == "prefill":
        return 1
    # One token alone is replayed without Python, and hooks make ranks wait for each other.
    return math.inf if ranks > 1 else MIN_GPU_TOKENS if on_gpu else 2


@dataclass(eq=False)
class _Job:
    id: str
    stages: StageRecorder
    leader: int  # the number of its first sequence
    layers: bool  # whether each layer is timed
    traced: bool
    reported: float  # when it was last reported, or received
    decoding: float | None = None  # when it sampled its first token
    numbers: set[int] = field(default_factory=set)  # of its sequences that have had a _Prefill


@dataclass(eq=False)
class _Prefill:
    """A sequence whose tokens are yet to be computed, for the first time or after a retraction."""

    job: _Job
    sequence: Sequence
    kind: StageKind  # of its wait
    since: float | None  # None once a step has taken it
    computed: int = 0  # as that wait began


@dataclass
class _Step(LayerHooks):
    """A launched step with timed prompt tokens."""

    launched: float
    chunks: list[tuple[_Job, SequenceSegment]]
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

    def after_state(self, layer: int, written: Wait) -> None:
        if self.others:
            self.others.after_state(layer, written)

    def _mark(self, written: Wait) -> None:
        written()
        self.marks.append(time.monotonic())


class StageTimer:
    def __init__(self, report: Callable[[StageReport], None], min_tokens: float, on_gpu: bool) -> None:
        self._report, self._min_tokens = report, min_tokens
        self._watcher = ThreadPoolExecutor(1, "layer-times") if on_gpu else None  # the engine must go on launching
        self._jobs: dict[str, _Job] = {}
        self._leaders: dict[int, _Job] = {}  # this and the next by sequence number
        self._prefills: dict[int, _Prefill] = {}
        self._steps: dict[int, _Step] = {}  # by the id of their plan: two at most
        self._completed = 0.0

    def add(self, sequence: Sequence, command: SubmitJob) -> None:
        dispatch = command.dispatch
        if dispatch.timed or command.traced:
            stages = StageRecorder(command.received)
            job = _Job(dispatch.job.id, stages, sequence.number, dispatch.timed, command.traced, command.received)
            self._jobs[job.id] = self._leaders[job.leader] = job
            self._start_wait(job, sequence, "queue", command.received)

    def close(self, job_id: str) -> None:
        if job := self._jobs.pop(job_id, None):
            now = time.monotonic()
            del self._leaders[job.leader]
            for prefill in filter(None, (self._prefills.pop(number, None) for number in job.numbers)):
                sequence = prefill.sequence
                if prefill.since is not None and not (sequence.admissions and not sequence.seq_group.answers):
                    kind = "handover" if sequence.admissions and sequence.remote else prefill.kind
                    job.stages.add(Stage(kind, prefill.since, now))
            if job.traced and job.decoding:  # A router sees this stage for itself.
                job.stages.add(Stage("decode", job.decoding, now))
            self._report(StageReport(job_id, job.stages.take(), last=True))

    def on_admitted(self, sequence: Sequence) -> None:
        if (prefill := self._prefills.get(sequence.number)) and prefill.since is not None:
            prefill.job.stages.add(Stage("queue", prefill.since, now := time.monotonic()))
            self._note_cached(prefill, now)

    def on_loaded(self, sequence: Sequence, began: float, tier: str, tokens: int) -> None:
        if job := self._leaders.get(sequence.number):
            job.stages.add(Stage("load", began, now := time.monotonic(), tokens=tokens, tier=tier))
            if (prefill := self._prefills.get(sequence.number)) and prefill.since is not None:
                self._note_cached(prefill, now)

    def on_retracted(self, sequence: Sequence) -> None:
        if job := self._jobs.get(sequence.job.id):
            self._start_wait(job, sequence, "retracted", time.monotonic())

    def on_write(self, number: int, layers: range, size: int, began: float, ended: float) -> None:
        """A WRITE has completed. The room loop calls this, with times by `active_time`."""
        if job := self._leaders.get(number):
            paused = paused_seconds()
            job.stages.add(Stage("transfer", began + paused, ended + paused, layers.start, len(layers), bytes=size))

    def layer_hooks(self, plan: StepPlan, others: LayerHooks | None) -> LayerHooks | None:
        prefills = self._prefills
        if not prefills or not (segments := [each for each in plan.segments if each.sequence in prefills]):
            return others
        now = time.monotonic()
        chunks = [(self._launch(segment, now), segment) for segment in segments]
        finishing = {each.sequence for each in segments if each.sequence not in prefills}
        step = self._steps[id(plan)] = _Step(now, chunks, finishing, others, self._watcher)
        prompts = [
            (job, count) for job, each in chunks if (count := len(each.tokens) - each.drafts) > 1 or not each.samples
        ]
        wanted = sum(count for _, count in prompts) >= self._min_tokens
        return step if wanted and any(job.layers and job.stages.has_capacity() for job, _ in prompts) else others

    def on_completed(self, plan: StepPlan) -> None:
        before, self._completed = self._completed, time.monotonic()
        if not self._steps or not (step := self._steps.pop(id(plan), None)):
            return
        began, ended = max(step.launched, before), self._completed  # On a GPU it was launched behind the step before.
        marks = [min(max(mark, began), ended) for mark in step.marks.copy()]
        marks += [ended] * (step.layers - len(marks))  # for layers that the watcher has not reached
        for job, segment in step.chunks:
            job.stages.add(Stage("compute", began, ended, tokens=len(segment.tokens) - segment.drafts))
            for layer, mark in enumerate(marks if job.layers else ()):
                job.stages.add(Stage("layer", marks[layer - 1] if layer else began, mark, layer=layer))
            if segment.samples:
                job.decoding = job.decoding or ended
            if done := segment.sequence in step.finishing:
                job.stages.finish_prompt(ended)
            # Report early, since a status page may be open and this worker may die before the job ends.
            if (done or ended - job.reported > _REPORT_SECONDS) and job.id in self._jobs:
                job.reported = ended
                self._report(StageReport(job.id, job.stages.take()))

    def _note_cached(self, prefill: _Prefill, now: float) -> None:
        job, sequence = prefill.job, prefill.sequence
        prefill.since, prefill.computed = now, sequence.computed
        if sequence.computed == len(sequence.tokens):  # Prefill has nothing to compute.
            job.stages.finish_prompt(now)
            self._report(StageReport(job.id, job.stages.take()))

    def _start_wait(self, job: _Job, sequence: Sequence, kind: StageKind, since: float) -> None:
        job.numbers.add(sequence.number)
        self._prefills[sequence.number] = _Prefill(job, sequence, kind, since)

    def _launch(self, segment: SequenceSegment, now: float) -> _Job:
        prefill = self._prefills[segment.sequence]
        since, prefill.since = prefill.since, None
        if since is not None and not prefill.sequence.loading:  # That wait is a "load" stage.
            if prefill.kind == "retracted":
                prefill.job.stages.add(Stage("retracted", since, now))
            elif segment.start > prefill.computed:
                prefill.job.stages.add(Stage("handover", since, now))
            elif now - since >= _MIN_WAIT_SECONDS:
                prefill.job.stages.add(Stage("queue", since, now))
        if segment.start + len(segment.tokens) >= len(prefill.sequence.tokens):
            del self._prefills[segment.sequence]
        return prefill.job
