import subprocess
import sys

PROGRAM = """
import logging, sys
from baton.core.logs import configure_logging

def parse(prompt):
    try:
        int(prompt)
    except ValueError as error:
        raise ExceptionGroup(prompt, [KeyError(prompt)]) from error

configure_logging("debug")
for name in ("uvicorn.error", "asyncio", "baton.api.errors", "baton_router.relay"):
    try:
        parse(sys.argv[1])
    except Exception:
        logging.getLogger(name).exception("It failed")
"""


def test_a_requests_exception_is_logged_by_type_and_place_without_its_message():
    log = subprocess.run([sys.executable, "-c", PROGRAM, "MARK"], capture_output=True, text=True, check=True).stderr
    assert [log.count(f"\n{kind}\n") for kind in ("ValueError", "KeyError", "ExceptionGroup")] == [4, 4, 4]
    assert "in parse" in log and "MARK" not in log
