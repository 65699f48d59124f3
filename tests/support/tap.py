"""A proxy between a router and its decode workers, so that a test can kill a worker after an exact token."""

import threading
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from functools import partial

from msgspec.msgpack import decode, encode
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect
from websockets.sync.server import serve

from baton.protocol.job import Tokens
from baton.protocol.wire import CARD_PATH, JobDispatch, OpenCall, RouterMessage, WorkerMessage
from tests.support.pool import TOKEN, fetch


class Tap(ExitStack):
    """Requests are identified by their prompt, as a tuple."""

    def __init__(self):
        super().__init__()
        self.limits = {}  # the tokens that pass of a request's first attempt. The rest are lost with the worker.
        self.withheld = Counter()
        self.attempts = defaultdict(list)  # the jobs that were sent

    def detour(self, url):
        server = serve(
            partial(self._proxy, url), "127.0.0.1", 0, process_request=partial(_serve_card, url), compression=None
        )
        self.callback(server.shutdown)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.socket.getsockname()[1]}"

    def _proxy(self, url, router):
        prompts, allowed = {}, {}  # by call
        headers = {"Authorization": router.request.headers["Authorization"]}

        def forward_commands(worker):
            with suppress(WebSocketException), worker:
                for message in router:
                    if isinstance(command := decode(message, type=RouterMessage), OpenCall):
                        job = decode(command.dispatch, type=JobDispatch).job
                        prompt = prompts[command.call] = tuple(job.prompt)
                        if prompt in self.limits and not self.attempts[prompt]:
                            allowed[command.call] = self.limits[prompt]
                        self.attempts[prompt].append(job)
                    worker.send(message)

        def passes(call, event):
            if not isinstance(event, Tokens) or call not in allowed:
                return True
            allowed[call] -= len(event.tokens)
            self.withheld[prompts[call]] += allowed[call] < 0
            return allowed[call] >= 0

        address = "ws" + url[4:] + router.request.path
        with suppress(OSError, WebSocketException), connect(address, additional_headers=headers, proxy=None) as worker:
            threading.Thread(target=forward_commands, args=[worker], daemon=True).start()
            for message in worker:
                parsed = decode(message, type=WorkerMessage)
                router.send(encode([each for each in parsed if passes(*each)]) if isinstance(parsed, list) else message)


def _serve_card(url, connection, request):
    return connection.respond(*fetch(url + CARD_PATH, token=TOKEN)) if request.path == CARD_PATH else None
