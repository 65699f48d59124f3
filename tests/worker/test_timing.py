"""Timing a device that runs behind the engine's thread, as a GPU does, and a prompt that has too many stages."""

import math
import threading
import time

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import CallQueue
from baton.engine.plan import StepResult
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.protocol.job import Job
from baton.protocol.wire import JobDispatch
from baton.telemetry.stages import PROMPT_DONE, TRUNCATED, unpack
from baton.worker.core.engine_core import EngineCore
from baton.worker.core.timing import MAX_FINE_STAGES, StageTimer
from baton.worker.ipc import SubmitJob
from baton_decode.connector import DecodeConnector

LAYERS = 4


class Device:
    """Its layers end only when the step's result is asked for."""

    def __init__(self, behind):
        self.fired, self.hooked, self._behind = [], [], behind

    def launch(self, plan, hooks=None):
        events = [threading.Event() for _ in range(LAYERS if hooks else 0)]
        self.hooked.append(bool(hooks))
        for layer, event in enumerate(events):
            hooks.before_layer(layer)
            hooks.after_layer(layer, event.wait if self._behind else lambda: None)

        def result():
            for event in events if self._behind else ():
                time.sleep(0.002)
                self.fired.append(time.monotonic())
                event.set()
            return StepResult([[1] * (each.samples + each.drafts) for each in plan.segments])

        return result


def timed_engine(device, chunk, min_tokens, on_gpu, reports, connector=DecodeConnector):
    scheduler, inbox = Scheduler(PagePool(256), SchedulerConfig(16, 4096, chunk, 8), b""), CallQueue()
    timer = StageTimer(reports.append, min_tokens, on_gpu)
    return EngineCore(
        scheduler, device, lambda *_: None, inbox, None, connector(scheduler, inbox), timer=timer, overlap=on_gpu
    )


def run(device, tokens, chunk, on_gpu, timed=True):
    """The job's stages, and when it came."""
    reports, received = [], time.monotonic()
    engine = timed_engine(device, chunk, 2, on_gpu, reports)
    job = Job(id="j", fingerprint="", prompt=[5] * tokens, max_tokens=3)
    engine.handle(SubmitJob(JobDispatch(job=job, timed=timed), received))
    while engine.step():
        pass
    engine.close_request("j")
    return [stage for report in reports for stage in unpack(report.stages)], received


def test_a_layer_ends_when_its_event_fires_and_a_chunk_begins_when_the_one_before_has_ended():
    stages, received = run(device := Device(behind=True), 64, 32, on_gpu=True)
    (first, second), layers = ([each for each in stages if each.kind == kind] for kind in ("compute", "layer"))
    assert len(layers) == 2 * LAYERS and first.end <= second.start
    assert all(fired - received <= layer.end for fired, layer in zip(device.fired, layers, strict=True))
    assert device.hooked == [True, True, False, False]


def test_a_job_that_is_not_timed_gets_no_hooks():
    assert run(device := Device(behind=False), 64, 32, on_gpu=False, timed=False)[0] == [] and not any(device.hooked)


def test_a_long_prompt_loses_its_layers_before_its_chunks():
    stages, _ = run(device := Device(behind=False), 1200, 4, on_gpu=False)
    kinds = [stage.kind for stage in stages]
    assert kinds.count("compute") == 300 and kinds.count(TRUNCATED) == 1 and not device.hooked[299]
    assert MAX_FINE_STAGES / 2 < kinds.count("layer") < MAX_FINE_STAGES


def test_the_prompts_end_is_reported_even_beyond_the_bound():
    stages, _ = run(Device(behind=False), 2400, 2, on_gpu=False)
    (done,), chunks = ([each for each in stages if each.kind == kind] for kind in (PROMPT_DONE, "compute"))
    assert len(chunks) < 1200 and done.end > chunks[-1].end


def test_prefill_reports_at_once_a_prompt_that_it_has_whole():
    class PrefillOnly(DecodeConnector):
        def add_request(self, dispatch):
            return self._scheduler.add(dispatch.job, generate=False)

    engine = timed_engine(Device(behind=False), 64, math.inf, False, reports := [], PrefillOnly)
    for name in "ab":
        engine.handle(
            SubmitJob(JobDispatch(job=Job(id=name, fingerprint="", prompt=[5] * 33, max_tokens=1), timed=True), 0)
        )
        while engine.step():
            pass
    first, second = ([stage.kind for stage in unpack(each.stages)] for each in reports)
    assert first[-2:] == ["compute", PROMPT_DONE] and second == ["queue", PROMPT_DONE]
