"""A client that keeps all that a server sends it, and the comparison of that with Reference."""

import http.client
import itertools
import json
import threading
import time
import warnings
from concurrent.futures import Future
from urllib.parse import urlsplit

import pytest

from tests.support.pool import TOKEN, tokens_in
from tests.support.waiting import eventually

NEAR_TIE = 1e-4


def in_thread(function, *arguments, **keywords):
    """A Future, whose thread does not keep the tests from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def connection_to(server):
    address = urlsplit(server.url)
    return http.client.HTTPConnection(address.hostname, address.port, timeout=120)


class Call:
    """One completion, read in the background. It is streamed, greedy and full length, unless `fields` say otherwise."""

    def __init__(self, server, prompt, max_tokens, reading=True, connection=None, **fields):
        defaults = {"model": "model", "temperature": 0, "ignore_eos": True, "stream": True}
        self.body = defaults | {"prompt": prompt, "max_tokens": max_tokens} | fields
        if self.body["stream"]:
            self.body["stream_options"] = {"include_usage": True}
        self.chunks = []  # the `choices` of every event, which for a stream are one token each
        self.id = self.status = self.retry_after = self.usage = self.error = None
        self.done = False
        self.moments = [time.monotonic()]  # the start, and then each time that bytes came
        self.connection = connection or connection_to(server)
        self._owns_connection = not connection
        self.connection.request("POST", "/v1/completions", json.dumps(self.body), {"Authorization": f"Bearer {TOKEN}"})
        if reading:
            self.read()

    def read(self):
        self._reading = in_thread(self._read)
        return self

    def wait_for(self, tokens=1):
        eventually(lambda: len(self.chunks) >= tokens or self.ended, 60, 0.01)
        assert len(self.chunks) >= tokens, self.wait().error
        return self

    def wait(self, seconds=120):
        self._reading.result(seconds)
        return self

    @property
    def ended(self):
        return self._reading.done()

    @property
    def seconds(self):
        return self.moments[-1] - self.moments[0]

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in itertools.pairwise(self.moments))

    def tokens(self):
        """Of a model whose text spells them out, once the answer is whole."""
        assert self.wait().done, self.error
        return tokens_in("".join(chunk["text"] for chunk in self.chunks))

    def choices(self):
        """The chunks of each choice."""
        return [[chunk for chunk in self.chunks if chunk["index"] == index] for index in range(self.body.get("n", 1))]

    def assert_refused(self, status, code):
        assert (self.wait().status, self.error and self.error["code"]) == (status, code), self.error
        assert not self.chunks and bool(self.retry_after) == (status in (429, 503))

    def assert_broke_off(self, code):
        """With an error event, and nothing that could pass for a normal finish."""
        assert (self.wait().status, self.error and self.error["code"]) == (200, code), self.error
        assert not self.done and not self.usage and not any(chunk["finish_reason"] for chunk in self.chunks)

    def _read(self):
        try:
            response = self.connection.getresponse()
            self.status, self.retry_after = response.status, response.getheader("Retry-After")
            self.moments.append(time.monotonic())
            if response.headers.get_content_type() != "text/event-stream":
                self._take(json.loads(response.read()))
                self.done = not self.error
            for line in response:
                self.moments.append(time.monotonic())
                if line.startswith(b"data: "):
                    assert not self.done and not self.error, "an event came after the last"
                    self.done = line == b"data: [DONE]\n"
                    self._take({} if self.done else json.loads(line[6:]))
        finally:
            if self._owns_connection:
                self.connection.close()

    def _take(self, event):
        assert self.id in (None, event.get("id", self.id))
        self.id, self.error = event.get("id", self.id), event.get("error")
        self.usage = event.get("usage") or self.usage
        self.chunks += event.get("choices", [])


class Reference:
    """One undisturbed `baton serve`."""

    def __init__(self, server):
        self._server = server

    def answer(self, prompt, max_tokens, **fields):
        call = Call(self._server, prompt, max_tokens, **fields).wait()
        assert call.done, call.error
        return call

    def assert_same(self, *calls, **fields):
        """Each ends as it does here: chunk for chunk, and with the same usage."""
        for call in calls:
            assert call.wait().done, call.error
        for call, expected in [(call, Call(self._server, **call.body | fields)) for call in calls]:
            assert expected.wait().done, expected.error
            if call.chunks != expected.chunks and self._parts_at_a_tie(call, expected):
                warnings.warn("An answer left Reference where its two best tokens tie", stacklevel=2)
            else:
                assert call.choices() == _roughly(expected.choices())
            assert call.usage == expected.usage

    def _parts_at_a_tie(self, call, expected):
        """Batching changes rounding. Only for plain greedy streams do logprobs show the scores that were compared."""
        plain = {"model", "temperature", "ignore_eos", "stream", "stream_options", "prompt", "max_tokens", "priority"}
        if call.body.keys() - plain or call.body["temperature"] or not call.body["stream"]:
            return False
        same = [ours == theirs for ours, theirs in zip(call.chunks, expected.chunks, strict=True)]
        scored = self.answer(**call.body, logprobs=2).chunks[same.index(False)]
        (best, best_score), (second, second_score) = scored["logprobs"]["top_logprobs"][0].items()
        return best_score - second_score < NEAR_TIE and call.chunks[same.index(False)]["text"] in (best, second)


def _roughly(value):
    if isinstance(value, dict):
        return {key: _roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_roughly(item) for item in value]
    return pytest.approx(value, abs=NEAR_TIE) if isinstance(value, float) else value
