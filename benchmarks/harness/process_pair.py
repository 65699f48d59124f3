"""Runs the two sides of a transfer benchmark, each in a process of its own."""

import multiprocessing
from collections.abc import Callable
from typing import Any

from baton.utils.errors import BatonError


def run_pair(name: str, target: Callable[..., None], sender: Callable[..., None], seconds: float) -> Any:
    """Each side gets a connection to the other, and the sender also one for its result. Both are killed at the end."""
    context = multiprocessing.get_context("spawn")
    (to_target, to_sender), (results, report) = context.Pipe(), context.Pipe(duplex=False)
    processes = [
        context.Process(target=target, args=(to_sender,), daemon=True),
        context.Process(target=sender, args=(to_target, report), daemon=True),
    ]
    for process in processes:
        process.start()
    for end in to_target, to_sender, report:
        end.close()
    try:
        if not results.poll(seconds):
            raise BatonError(f"The {name} benchmark gave no result in {seconds} s")
        return results.recv()
    except EOFError:
        raise BatonError(f"A process of the {name} benchmark failed, and has said why above") from None
    finally:
        for process in processes:
            process.kill()
            process.join()
