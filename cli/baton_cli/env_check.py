"""Refuses a variable that is nearly the name of a setting. BATON_API_KEY would otherwise leave a server open."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from baton.config.environment import OWN_REDIS_PASSWORD
from baton.config.keys import ADMIN_VARIABLE, FILE_VARIABLE, KEYS_VARIABLE
from baton.config.settings import RouterSettings, WorkerSettings
from baton.utils.errors import BatonError
from baton_operator.settings import OperatorSettings

_PREFIX = "BATON_"
_SETTINGS = {*WorkerSettings.model_fields, *RouterSettings.model_fields, *OperatorSettings.model_fields}
_KNOWN = sorted({*map(str.upper, _SETTINGS), "CONFIG_FILE", OWN_REDIS_PASSWORD.removeprefix(_PREFIX)})
# Kubernetes gives a pod these for each Service of its namespace whose name starts with `baton`.
_SERVICE_LINK = re.compile(r"(.*_)?(SERVICE_(HOST|PORT(_.*)?)|PORT_\d+_[A-Z]+(_[A-Z]+)?)")
_CREDENTIAL = re.compile(r"(API_?|AUTH_?|ACCESS_?|SECRET_?)?(KEY|TOKEN|AUTH|SECRET)S?(?P<file>_?(FILE|PATH|DIR))?")


def refuse_misspelt_settings(environment: Mapping[str, str]) -> None:
    """A name that is like no setting's passes, since a user's own scripts may have one such as BATON_URL."""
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
