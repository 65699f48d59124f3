"""`baton chat`: a streaming conversation in the terminal."""

import contextlib
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from http.client import HTTPException, HTTPResponse
from typing import Any

from baton.config.keys import KEYS_VARIABLE, client_headers
from baton.utils.errors import BatonError

SILENCE_SECONDS = 120  # a Baton server writes at least every ten seconds
MAX_REPLY_BYTES = 1 << 20  # of a model list, an error or one event

# Control characters are escaped, so that a model's output cannot control the terminal.
_ESCAPES = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"}
_ESCAPES[ord("\r")] = ""

Message = dict[str, str]


class _Server:
    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        if not self.url.startswith(("http://", "https://")):
            raise BatonError(f"{url} is not an http:// or https:// URL")
        self._credentials = client_headers()
        with self._request("/v1/models") as reply:
            self.model = str(json.loads(reply.read(MAX_REPLY_BYTES))["data"][0]["id"])

    def answer(self, messages: list[Message]) -> Generator[str, None, None]:
        body = {"model": self.model, "messages": messages, "stream": True}
        with self._request("/v1/chat/completions", body) as reply:
            while line := reply.readline(MAX_REPLY_BYTES):
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    event = json.loads(line.removeprefix(b"data:"))
                    if "error" in event:
                        raise BatonError(_escaped(event["error"]["message"]))
                    yield event["choices"][0]["delta"].get("content") or ""
        raise BatonError(f"The answer from {self.url} broke off")

    @contextlib.contextmanager
    def _request(self, path: str, body: Any = None) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            request = urllib.request.Request(self.url + path, data, {"content-type": "application/json"})
            for name, value in self._credentials.items():
                request.add_unredirected_header(name, value)
            with direct.open(request, timeout=SILENCE_SECONDS) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            with error:
                hint = f" `baton chat` sends the first key in {KEYS_VARIABLE}." if error.code == 401 else ""
                raise BatonError(_escaped(f"{self.url}{path} answered {error.code}: {_reason(error)}{hint}")) from None
        except urllib.error.URLError as error:
            raise BatonError(f"Nothing answers at {self.url} ({error.reason}). Start a pool with `baton up`.") from None
        except (OSError, HTTPException) as error:
            raise BatonError(_escaped(f"The connection to {self.url} failed: {error}")) from None
        except (ValueError, LookupError, TypeError):
            raise BatonError(f"{self.url} is not the address of a Baton server") from None


def _reason(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.loads(error.read(MAX_REPLY_BYTES))["error"]["message"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError):
        return error.reason


def _escaped(text: str) -> str:
    encoding = sys.stdout.encoding
    return text.translate(_ESCAPES).encode(encoding, "replace").decode(encoding)


def _take_turn(server: _Server, history: list[Message], prompt: str) -> None:
    """Print the answer, and add to the history as much of it as was shown."""
    question, shown = {"role": "user", "content": prompt}, ""
    try:
        with contextlib.closing(server.answer([*history, question])) as pieces:
            for piece in pieces:
                shown += piece
                print(_escaped(piece), end="", flush=True)
    finally:
        if shown:
            history += [question, {"role": "assistant", "content": shown}]
            print(flush=True)


def _run_interactive(server: _Server, history: list[Message]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing)
    print(f"Talking to {_escaped(server.model)}. Ctrl-C stops an answer; Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            if prompt := input("> ").strip():
                _take_turn(server, history, prompt)
        except BatonError as error:
            print(error, file=sys.stderr)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def chat(url: str, prompt: str | None = None, system: str | None = None) -> None:
    """Answer `prompt` and return. Without one, each line of the standard input is a turn."""
    server = _Server(url)
    history = [{"role": "system", "content": system}] if system else []
    if prompt is not None:
        _take_turn(server, history, prompt)
    elif sys.stdin.isatty():
        _run_interactive(server, history)
    else:
        for line in sys.stdin.buffer:
            if text := line.decode("utf-8-sig", "replace").strip():
                _take_turn(server, history, text)
