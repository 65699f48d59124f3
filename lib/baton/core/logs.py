"""One log format for every process."""

import logging

_OUR_PACKAGES = ("baton", "baton_cli", "baton_decode", "baton_operator", "baton_prefill", "baton_router")


def configure_logging(level: str) -> None:
    """Libraries speak only to warn: at lower levels they may print URLs, headers and bodies."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S", level=logging.WARNING)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
