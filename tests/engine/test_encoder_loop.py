"""The order in which an encoder takes its jobs."""

from baton.engine.encoders.loop import EncoderLoop
from baton.protocol.job import Job


class Encoder:
    """Each step has room for one job."""

    def __init__(self):
        self.order = []
        self.loop = EncoderLoop(self.encode, 8, lambda *_: None)

    def encode(self, jobs):
        self.order += [job.request for job in jobs]
        return [[b""] for _ in jobs]

    def submit(self, request, count=1, **fields):
        for number in range(count):
            job = Job(id=f"{request}-{number}", fingerprint="", prompt=[1] * 8, max_tokens=1, request=request, **fields)
            self.loop.waiting[job.id] = job

    def steps(self, count):
        self.order.clear()
        for _ in range(count):
            self.loop.step()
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
