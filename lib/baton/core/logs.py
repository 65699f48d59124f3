"""One log format for every process."""

import logging
import traceback

_OUR_PACKAGES = ("baton", "baton_cli", "baton_decode", "baton_operator", "baton_prefill", "baton_router")
_HANDLE_REQUESTS = ("asyncio", "baton.api", "baton_router", "uvicorn")


class _Formatter(logging.Formatter):
    """Where requests are handled, an exception's message may quote one. Only its type and its frames are logged."""

    def format(self, record: logging.LogRecord) -> str:
        if record.exc_info and (error := record.exc_info[1]) and record.name.startswith(_HANDLE_REQUESTS):
            record.exc_text = _outline(error, set()).rstrip()
        return super().format(record)


def _outline(error: BaseException | None, seen: set[int]) -> str:
    if error is None or id(error) in seen:
        return ""
    seen.add(id(error))
    causes = [
        error.__cause__ or error.__context__,
        *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()),
    ]
    frames = "".join(traceback.format_tb(error.__traceback__))
    own = f"Traceback (most recent call last):\n{frames}{type(error).__qualname__}\n"
    return "".join(_outline(cause, seen) for cause in causes) + own


def configure_logging(level: str) -> None:
    """Libraries speak only to warn: at lower levels they may print URLs, headers and bodies."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
