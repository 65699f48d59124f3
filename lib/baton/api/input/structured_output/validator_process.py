"""The subprocess that validates and converts grammars.

An input line is `[operation, text, limit]`, and an output line is `[succeeded, text, seconds]`. Times are CPU time.
"""

import contextlib
import json
import resource
import signal
import sys
import threading
import time

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than any thread of a worker has, so that what passes here is safe there


def _run(operation: str, text: str) -> tuple[bool, str]:
    if operation == "validate":
        failed, messages = LLMatcher.validate_grammar_with_warnings(text)
        return not failed, messages[0] if failed else ""
    try:
        return True, any_to_lark(text)
    except Exception as error:  # the library raises nothing more specific
        return False, f"it has no `start:` rule as Lark would, and is not GBNF: {error}"


def _serve() -> None:
    for line in sys.stdin:
        operation, text, limit = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, limit)  # its signal kills the process
        start = time.thread_time()  # under a timer, the process's own clock moves only in ticks
        result = _run(operation, text)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([*result, time.thread_time() - start]), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it exits when stdin closes, after its server has drained
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such limit, and a container's may be lower already
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_serve)
    thread.start()
    thread.join()
