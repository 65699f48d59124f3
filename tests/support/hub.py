"""A stand-in for the Hugging Face hub on loopback. It has one model, and records what it sends."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "owner/tiny"
_CHUNK_BYTES = 1 << 16


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs, self.requests = {}, {}, []
        self.token = None  # if set, the model is gated
        self.withheld = None  # a file that cannot be downloaded
        self.serves_ranges = True
        self.tensor_bytes_sent = []  # of each response with a safetensors file, the bytes after its header
        self.answering = threading.Event()
        self.answering.set()

    def publish(self, files, ref="main"):
        """A file is bytes, or anything that has a length and gives bytes for a slice."""
        commit = self.refs[ref] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def downloads(self):
        return sorted(path.split("/", 5)[5] for verb, path in self.requests if verb == "GET" and "/resolve/" in path)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        if not hub.answering.is_set():
            return hub.answering.wait()
        if not (asked := re.fullmatch(f"(?:/api/models)?/{MODEL}/(?:revision|resolve|tree)/([^/]+)/?(.*)", path)):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        commit, name = hub.refs.get(asked[1], asked[1]), asked[2]
        if (files := hub.commits.get(commit)) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(it), "oid": "0" * 40} for name, it in files.items()]
            return self.reply(200, {}, json.dumps(tree).encode())
        if not name:
            siblings = [{"rfilename": name} for name in files]
            return self.reply(200, {}, json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if name == hub.withheld:
            return self.reply(403, {})
        return self.send_file(commit, name, files[name])

    do_HEAD = do_GET

    def send_file(self, commit, name, content):
        is_weights = name.endswith(".safetensors")
        digest = hashlib.sha256 if is_weights else hashlib.sha1
        etag = digest(content if isinstance(content, bytes) else name.encode()).hexdigest()
        headers, span = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, range(len(content))
        if ranged := self.server.serves_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            if not (span := span[int(ranged[1]) : int(ranged[2]) + 1]):
                return self.reply(416, {})
            headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{len(content)}"
        self.reply(206 if ranged else 200, headers | {"Content-Length": len(span)})
        tensors_start = 8 + int.from_bytes(content[:8], "little")
        with suppress(ConnectionError):  # A client that wanted only the start hangs up.
            for start in span[::_CHUNK_BYTES] if self.command == "GET" else []:
                end = min(start + _CHUNK_BYTES, span.stop)
                if is_weights:
                    self.server.tensor_bytes_sent.append(max(0, end - max(start, tensors_start)))
                self.wfile.write(content[start:end])

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
