"""What this process does more slowly than its hardware allows. A worker reports these, and its pool shows them.

Like the log, the record is one for the whole process, since any layer may have to fall back.
"""

import logging
from typing import Literal

log = logging.getLogger(__name__)

SlowPathKind = Literal["kernels", "graphs", "transfer", "all_reduce"]

_MAX_DETAIL_CHARACTERS = 400
_first_details: dict[SlowPathKind, str] = {}


def report_slow_path(kind: SlowPathKind, detail: str) -> None:
    """`detail` is a sentence that says what is slower, and why."""
    log.warning("%s", detail)
    _first_details.setdefault(kind, detail[:_MAX_DETAIL_CHARACTERS])


def slow_paths() -> dict[SlowPathKind, str]:
    """The first report of each kind."""
    return dict(_first_details)
