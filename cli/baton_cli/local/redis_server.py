"""The Redis that `baton up` starts."""

import json
import os
import secrets
import shutil
import signal
from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn

from baton.config.environment import OWN_REDIS_PASSWORD, redis_options
from baton.config.spec import PoolSpec
from baton.utils.errors import BatonError
from baton.utils.sockets import listen
from baton_cli.local.parent_watch import PIPE_VARIABLE
from baton_cli.local.supervisor import Child

_OPTIONS_VARIABLE = "_BATON_REDIS_OPTIONS"
_PROGRAM = "redis-server"


def plan_redis(spec: PoolSpec, scratch: Path) -> tuple[Child, str, dict[str, str]]:
    """With its URL, and the variable that holds its password."""
    if not shutil.which(_PROGRAM):
        raise BatonError(f"This pool needs Redis. Put {_PROGRAM} on PATH, or name one in spec.redis.url.")
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    password, folder = secrets.token_urlsafe(), str(scratch)
    options = {"bind": "127.0.0.1", "port": str(port), "requirepass": password, "dir": folder, "loglevel": "warning"}
    child = Child("redis", "redis", os.environ | {_OPTIONS_VARIABLE: json.dumps(redis_options(spec) | options)})
    return child, f"redis://127.0.0.1:{port}", {OWN_REDIS_PASSWORD: password}


def run_redis() -> NoReturn:
    """This process becomes Redis, so that the supervisor sees its death. A child waits for the supervisor's."""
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
