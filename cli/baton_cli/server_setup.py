"""What every server command does first: it checks the environment, loads its settings and sets up the process."""

import importlib.util
import logging
import os
import re
import resource
import secrets
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, TypeVar

from baton.config.environment import OWN_REDIS_PASSWORD
from baton.config.keys import ADMIN_VARIABLE, FILE_VARIABLE, KEYS_VARIABLE
from baton.config.settings import ApiSettings, RouterSettings, ServerSettings, WorkerSettings
from baton.telemetry.logs import configure_logging
from baton.utils.errors import BatonError
from baton_cli.local.parent_watch import exit_with_supervisor
from baton_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=ServerSettings)
_PREFIX = "BATON_"
_SETTINGS = {*WorkerSettings.model_fields, *RouterSettings.model_fields, *OperatorSettings.model_fields}
_KNOWN = sorted({*map(str.upper, _SETTINGS), "CONFIG_FILE", OWN_REDIS_PASSWORD.removeprefix(_PREFIX)})
# Kubernetes gives a pod these for each Service of its namespace whose name starts with `baton`.
_SERVICE_LINK = re.compile(r"(.*_)?(SERVICE_(HOST|PORT(_.*)?)|PORT_\d+_[A-Z]+(_[A-Z]+)?)")
_CREDENTIAL = re.compile(r"(API_?|AUTH_?|ACCESS_?|SECRET_?)?(KEY|TOKEN|AUTH|SECRET)S?(?P<file>_?(FILE|PATH|DIR))?")


def set_up_server(kind: type[Settings], **flags: Any) -> Settings:
    exit_with_supervisor()
    refuse_misspelt_settings(os.environ)
    settings = kind.load(**flags)
    for secret in (KEYS_VARIABLE, ADMIN_VARIABLE, "BATON_POOL_TOKEN"):  # A child that needs one gets it explicitly.
        os.environ.pop(secret, None)
    configure_logging(settings.log_level, settings.log_format)
    if isinstance(settings, ApiSettings) and settings.admin_key is None and not settings.admin_key_file:
        settings = settings.model_copy(update={"admin_key_file": _default_admin_key_file()})
    # Each stream takes a socket, and the usual soft limit is 256 or 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 16 if hard == resource.RLIM_INFINITY else hard, hard))
    return settings


def require_engine() -> None:
    if not all(map(importlib.util.find_spec, ["torch", "safetensors", "numpy"])):
        raise BatonError("This install cannot run a model. Install Baton with its [cpu] or [cuda] extra.")


def refuse_misspelt_settings(environment: Mapping[str, str]) -> None:
    """Refuse a near miss such as BATON_API_KEY, which would leave a server open. Others, such as BATON_URL, pass."""
    for name, value in environment.items():
        if not value.startswith(("tcp://", "udp://")) and (meant := _meant_setting(name.upper())):
            raise BatonError(f"Bad setting: there is no {name}. Did you mean {meant}? If not, unset it.")


def _meant_setting(variable: str) -> str | None:
    if not variable.startswith(_PREFIX):
        return next(iter(get_close_matches(variable.replace("-", "_"), [KEYS_VARIABLE, ADMIN_VARIABLE], 1, 0.88)), None)
    name = variable.removeprefix(_PREFIX)
    if name in _KNOWN or _SERVICE_LINK.fullmatch(name):
        return None
    if found := _CREDENTIAL.fullmatch(name):
        return FILE_VARIABLE if found["file"] else KEYS_VARIABLE
    return next((_PREFIX + each for each in get_close_matches(name, _KNOWN, 1, 0.8)), None)


def _default_admin_key_file() -> str | None:
    """The key file that one user's servers share, created on first use. If that fails, /admin/ stays closed."""
    path = Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"), "baton", "admin-key")
    try:
        if not path.is_file():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=path.parent) as temporary:  # Only its owner can read it.
                print(secrets.token_urlsafe(32), file=temporary, flush=True)
                with suppress(FileExistsError):  # Another server was quicker.
                    os.link(temporary.name, path)
    except OSError as error:
        log.warning("Cannot keep an admin key in %s: %s. To use /admin/, set %s", path, error.strerror, ADMIN_VARIABLE)
        return None
    return str(path)
