"""The admin key of a server that was given none. One user's servers share one file, so no run leaves another."""

import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from baton.config.keys import ADMIN_VARIABLE

log = logging.getLogger(__name__)


def default_admin_key_file() -> str | None:
    """It is made on first use, and only its owner can read it. Without a place for it, /admin/ stays closed."""
    path = Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"), "baton", "admin-key")
    try:
        if not path.is_file():
            _mint(path)
    except OSError as error:
        log.warning("Cannot keep an admin key in %s: %s. To use /admin/, set %s", path, error.strerror, ADMIN_VARIABLE)
        return None
    return str(path)


def _mint(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_urlsafe(32), file=draft, flush=True)
        with suppress(FileExistsError):  # another server was quicker
            os.link(draft.name, path)
