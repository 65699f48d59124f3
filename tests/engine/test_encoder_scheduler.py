"""The order in which an encoder takes its jobs."""

from baton.engine.encoders.scheduler import EncoderScheduler
from baton.engine.loop import Engine
from baton.engine.plan import StepResult
from baton.protocol.job import Job
from baton.protocol.step_cost import StepCostModel


class Encoder:
    """Only one job fits in a step."""

    def __init__(self):
        self.order, self.scheduler = [], EncoderScheduler(8, StepCostModel())
        self.engine = Engine(self.scheduler, self, lambda *_: None)

    def launch(self, plan, hooks=None):
        self.order += [job.request for job in self.scheduler.running]
        return lambda: StepResult([], hidden={each.sequence: [b""] for each in plan.segments})

    def submit(self, request, count=1, **fields):
        for number in range(count):
            job = Job(id=f"{request}-{number}", fingerprint="", prompt=[1] * 8, max_tokens=1, request=request, **fields)
            self.scheduler.waiting[job.id] = job

    def steps(self, count):
        self.order.clear()
        for _ in range(count):
            self.engine.step()
        return "".join(self.order)


def test_requests_take_turns_within_a_priority():
    encoder = Encoder()
    encoder.submit("a", 20)
    assert encoder.steps(2) == "aa"
    encoder.submit("b", 2)
    encoder.submit("c", 2, priority=-1)
    assert encoder.steps(7) == "ccbabaa"


def test_api_keys_take_turns_however_many_requests_each_has():
    encoder = Encoder()
    for request in "abcdef":
        encoder.submit(request, tenant="one")
    encoder.submit("z", 3, tenant="two")
    assert encoder.steps(6) == "azbzcz"


def test_a_priority_puts_no_key_before_another():
    encoder = Encoder()
    encoder.submit("a", 20, tenant="one", priority=-9)
    encoder.submit("z", 2, tenant="two")
    assert encoder.steps(5) == "azaza"
