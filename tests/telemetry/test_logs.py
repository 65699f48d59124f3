import json
import subprocess
import sys

PROGRAM = """
import logging, sys
from baton.telemetry.logs import configure_logging

def parse(prompt):
    try:
        int(prompt)
    except ValueError as error:
        raise ExceptionGroup(prompt, [KeyError(prompt)]) from error

configure_logging("debug")
for name in ("uvicorn.error", "asyncio", "baton.api.errors", "baton_router.backend"):
    try:
        parse(sys.argv[1])
    except Exception:
        logging.getLogger(name).exception("It failed")
"""


def test_a_requests_exception_is_logged_by_type_and_place_without_its_message():
    log = subprocess.run([sys.executable, "-c", PROGRAM, "MARK"], capture_output=True, text=True, check=True).stderr
    assert [log.count(f"\n{kind}\n") for kind in ("ValueError", "KeyError", "ExceptionGroup")] == [4, 4, 4]
    assert "in parse" in log and "MARK" not in log


NAMED = """
import logging, sys
from baton.telemetry.request_context import REQUEST_CONTEXT, RequestContext
from baton.protocol.job import RequestLabel
from baton.telemetry.logs import configure_logging

configure_logging("info", sys.argv[1])
REQUEST_CONTEXT.set(RequestContext(RequestLabel("the-id", f"00-{'a' * 32}-{'b' * 16}-01")))
logging.getLogger("library").warning("It said %s", sys.argv[2])
logging.getLogger("baton.engine").error("It failed", exc_info=ValueError(sys.argv[2]))
"""
FORGERY = 'x"}\n12:00:00 INFO forged\r\x1b[2J\u2028{"message": "forged"}'


def named(form):
    command = [sys.executable, "-c", NAMED, form, FORGERY]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()


def test_in_json_each_record_is_one_line_that_names_its_request():
    warning, error = map(json.loads, named("json"))
    assert (warning["level"], warning["logger"], warning["message"]) == ("warning", "library", f"It said {FORGERY}")
    assert (error["request_id"], error["trace_id"]) == ("the-id", "a" * 32) and "ValueError" in error["exception"]


def test_in_text_nothing_that_is_quoted_can_begin_a_line():
    warning, error, *exception = named("text")
    assert all(line.endswith(f"| request the-id | trace {'a' * 32}") for line in (warning, error))
    assert all(line.startswith("  ") for line in exception) and "\x1b" not in "".join([warning, *exception])
