"""Waiting for what another process will do."""

import time


def eventually(check, seconds=30, interval=0.05):
    """Return the first true result of `check`. A failed assertion, a missing key or no connection means "not yet"."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {seconds} s"
            return result
        except (AssertionError, LookupError, OSError):
            if time.monotonic() > deadline:
                raise
        time.sleep(interval)
