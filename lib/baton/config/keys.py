"""Reads API keys and admin keys from a setting, a file or a folder. No error message quotes a key."""

import os
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from baton.config.settings import ApiSettings
from baton.utils.errors import BatonError

KEYS_VARIABLE = "BATON_API_KEYS"
FILE_VARIABLE = "BATON_API_KEYS_FILE"
ADMIN_VARIABLE = "BATON_ADMIN_KEY"
ADMIN_FILE_VARIABLE = "BATON_ADMIN_KEY_FILE"

MAX_KEYS = 10_000
MAX_KEY_LENGTH = 1024
MAX_FILES = 1000
MAX_BYTES = 1 << 20  # of all files together; a Secret can hold no more

_KEY = re.compile(rf"(?!.*[,;\"'])[!-~]{{1,{MAX_KEY_LENGTH}}}")
_RULE = f"a key is up to {MAX_KEY_LENGTH:,} printable ASCII characters, with no space, comma, semicolon or quote"


class ApiKeys(NamedTuple):
    """Both lists are empty only if no key is configured."""

    direct: list[str]
    from_files: list[str]


def read_keys(settings: ApiSettings) -> ApiKeys:
    direct, path = settings.api_keys, settings.api_keys_file
    token = settings.pool_token.get_secret_value().strip() if settings.pool_token else None
    keys = _from_text(direct.get_secret_value(), token) if direct else []
    from_files = _from_files(FILE_VARIABLE, Path(path), token) if path else []
    if (direct is not None or path is not None) and not keys and not from_files:
        raise _bad_setting(FILE_VARIABLE if direct is None else KEYS_VARIABLE, "it is set, but empty")
    return ApiKeys(keys, from_files)


def read_admin_keys(settings: ApiSettings) -> ApiKeys:
    direct = [] if settings.admin_key is None else [settings.admin_key.get_secret_value().strip()]
    if direct and not _KEY.fullmatch(direct[0]):
        raise _bad_setting(ADMIN_VARIABLE, _RULE if direct[0] else "it is set, but empty")
    path = settings.admin_key_file
    return ApiKeys(direct, _from_files(ADMIN_FILE_VARIABLE, Path(path), None) if path else [])


def client_headers() -> dict[str, str]:
    """The auth header for a server that was started with the same environment variables as this client."""
    keys = _from_text(os.environ.get(KEYS_VARIABLE, ""), None)
    if not keys and (path := os.environ.get(FILE_VARIABLE)):
        keys = _from_files(FILE_VARIABLE, Path(path), None)
    return bearer(keys)


def bearer(keys: list[str]) -> dict[str, str]:
    return {"Authorization": f"Bearer {keys[0]}"} if keys else {}


def _from_text(text: str, token: str | None) -> list[str]:
    parts = [(f"item {number}", part.strip()) for number, part in enumerate(text.split(","), 1)]
    return _checked(KEYS_VARIABLE, [(place, part) for place, part in parts if part], token)


def _from_files(variable: str, path: Path, token: str | None) -> list[str]:
    entries, bytes_left = [], MAX_BYTES
    try:
        for file in _files_in(variable, path) if path.is_dir() else [path]:
            if file.exists() and not file.is_file():  # opening a pipe could block for ever
                raise _bad_setting(variable, f"{file} is not a regular file")
            with file.open("rb") as opened:
                content = opened.read(bytes_left + 1)
            if (bytes_left := bytes_left - len(content)) < 0:
                raise _bad_setting(variable, f"{path} holds more than {MAX_BYTES >> 20} MiB")
            lines = enumerate(map(str.strip, content.decode("utf-8-sig").splitlines()), 1)
            entries += [(f"{file}, line {number}", line) for number, line in lines if line and line[0] != "#"]
    except OSError as error:
        raise _bad_setting(variable, f"cannot read {error.filename or path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise _bad_setting(variable, f"{file} must be saved as UTF-8") from None
    if not entries:
        raise _bad_setting(variable, f"{path} holds no key")
    return _checked(variable, entries, token)


def _files_in(variable: str, folder: Path) -> list[Path]:
    """Skip hidden files, which Kubernetes uses for its own links, and editor backups, which may hold a revoked key."""
    with os.scandir(folder) as listing:
        found = list(islice(listing, MAX_FILES + 1))
    if len(found) > MAX_FILES:
        raise _bad_setting(variable, f"{folder} holds more than {MAX_FILES:,} files")
    return sorted(Path(each) for each in found if each.name[0] not in ".#" and each.name[-1] != "~" and each.is_file())


def _checked(variable: str, entries: list[tuple[str, str]], token: str | None) -> list[str]:
    if len(entries) > MAX_KEYS:
        raise _bad_setting(variable, f"there are more than {MAX_KEYS:,} keys")
    for place, key in entries:
        if not _KEY.fullmatch(key):
            raise _bad_setting(variable, f"{place}: {_RULE}")
        if key == token:
            raise _bad_setting(variable, f"{place}: this is the pool token, which clients must not have")
    return [key for _, key in entries]


def _bad_setting(variable: str, reason: str) -> BatonError:
    return BatonError(f"Bad setting: {variable.removeprefix('BATON_').lower()} ({variable}): {reason}")
