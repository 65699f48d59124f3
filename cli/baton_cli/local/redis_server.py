"""The Redis that `baton up` starts."""

import json
import os
import secrets
import shutil
import signal
from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn

from baton.config.environment import OWN_REDIS_PASSWORD, redis_environment, redis_options
from baton.config.manifest import Manifest
from baton.utils.errors import BatonError
from baton.utils.sockets import listen
from baton_cli.local.parent_watch import PIPE_VARIABLE
from baton_cli.local.supervisor import ChildProcess

_OPTIONS_VARIABLE = "_BATON_REDIS_OPTIONS"
_PROGRAM = "redis-server"


def plan_redis(manifest: Manifest, url: str | None, scratch: Path) -> tuple[list[ChildProcess], dict[str, str]]:
    """Return a Redis to start, if the pool needs one and has no URL, and the variables by which others reach it."""
    spec = manifest.spec
    if (url := spec.redis.url or url) or not spec.needs_own_redis:
        return [], redis_environment(spec, manifest.name, url) if url else {}
    if not shutil.which(_PROGRAM):
        raise BatonError(f"This pool needs Redis. Put {_PROGRAM} on PATH, or name one in spec.redis.url.")
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    password, folder = secrets.token_urlsafe(), str(scratch)
    options = {"bind": "127.0.0.1", "port": str(port), "requirepass": password, "dir": folder, "loglevel": "warning"}
    child = ChildProcess("redis", "redis", os.environ | {_OPTIONS_VARIABLE: json.dumps(redis_options(spec) | options)})
    return [child], redis_environment(spec, manifest.name, f"redis://127.0.0.1:{port}") | {OWN_REDIS_PASSWORD: password}


def run_redis() -> NoReturn:
    """Exec Redis, so that the supervisor sees it exit. A forked child kills it if the supervisor dies."""
    options, server = json.loads(os.environ.pop(_OPTIONS_VARIABLE)), os.getpid()
    if not os.fork():
        os.closerange(0, 3)
        os.read(int(os.environ[PIPE_VARIABLE]), 1)
        if os.getppid() == server:  # or else it has died already, and its id may be another's
            os.kill(server, signal.SIGKILL)
        os._exit(0)
    with TemporaryFile("w", encoding="utf-8") as config:  # so that no list of processes shows the password
        config.writelines(f"{name} {json.dumps(value, ensure_ascii=False)}\n" for name, value in options.items())
        config.seek(0)
        os.dup2(config.fileno(), 0)
    os.execvp(_PROGRAM, [_PROGRAM, "-"])
