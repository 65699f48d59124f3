"""A client of a pool with a shared queue. If its router goes, it asks the next for the rest."""

import http.client
import json
import secrets

from tests.support.calls import connection_to
from tests.support.waiting import eventually


class RetryingClient:
    def __init__(self, body, path="/v1/completions", key=None, request_id=None):
        self.body, self.path = body, path
        self.headers = {"Idempotency-Key": request_id or secrets.token_hex(8)} | ({"x-api-key": key} if key else {})
        self.events, self.ids = [], []  # of a stream
        self.status = self.reply = self.connection = None
        self.tries = 0

    @classmethod
    def completing(cls, prompt, count, key=None, request_id=None, **fields):
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True}
        return cls(body | fields, key=key, request_id=request_id)

    def open(self, router, again=None):
        if again or (again is None and self.tries):
            self.headers["Last-Event-ID"] = self.ids[-1] if self.ids else "0"
        self.tries += 1
        self.connection, self._response = connection_to(router), None
        self.connection.request("POST", self.path, json.dumps(self.body), self.headers)
        return self

    def read(self, events=None):
        """To the end, or until it has this many."""
        self._response = response = self._response or self.connection.getresponse()
        self.status, data = response.status, None
        if response.headers.get_content_type() != "text/event-stream":
            self.reply = json.loads(response.read())
            return self
        while len(self.events) != events and (line := response.readline()).endswith(b"\n"):
            name, _, value = line.decode().rstrip("\n").partition(": ")
            if name == "data":
                data = value if value == "[DONE]" else json.loads(value)
                self.reply = data if "error" in data else self.reply
            elif name == "id":
                self.events.append(data)
                self.ids.append(value)
        return self

    def insist(self, routers):
        def whole():
            try:
                self.open(routers[self.tries % len(routers)]).read()
            except http.client.HTTPException:
                return False
            finally:
                self.connection.close()
            return self.status == 200 and (not self.body["stream"] or self.events[-1:] == ["[DONE]"])

        eventually(whole, 120)
        return self

    @property
    def chunks(self):
        return [chunk for event in self.events or [self.reply] if event != "[DONE]" for chunk in event["choices"]]

    @property
    def refusal(self):
        return self.status, self.reply["error"]["code"]
