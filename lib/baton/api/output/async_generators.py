"""Closing and merging asynchronous generators, so that their clean-up always runs to its end."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


async def outlast(*tasks: asyncio.Future[Any]) -> None:
    """Wait for the tasks' end. A cancellation of the caller takes effect only then."""
    try:
        await asyncio.wait(tasks)
    finally:
        if not all(task.done() for task in tasks):
            await asyncio.wait(tasks)


@contextlib.asynccontextmanager
async def closing(generator: AsyncGenerator[T, None]) -> AsyncIterator[AsyncGenerator[T, None]]:
    """As `contextlib.aclosing`, but a cancellation that comes while the generator is closing does not cut it short."""
    try:
        yield generator
    finally:
        close = asyncio.ensure_future(generator.aclose())
        await outlast(close)
        close.result()


async def merged(generators: Iterator[AsyncGenerator[T, None]], at_once: int) -> AsyncGenerator[T, None]:
    """Yield the items of all as they come. None is asked for an item until its last one has been consumed.

    The first failure is raised here. That, or closing this generator, closes those that have begun.
    """
    loop = asyncio.get_running_loop()
    offers: asyncio.Queue[tuple[T, asyncio.Future[None]] | asyncio.Task[None]] = asyncio.Queue()  # one a lane at most

    async def run_lane() -> None:
        for generator in generators:
            async with closing(generator):
                async for item in generator:
                    consumed = loop.create_future()
                    offers.put_nowait((item, consumed))
                    await consumed

    lanes = [asyncio.create_task(run_lane()) for _ in range(at_once)]
    for lane in lanes:
        lane.add_done_callback(offers.put_nowait)
    try:
        while at_once:
            offer = await offers.get()
            if isinstance(offer, tuple):
                yield offer[0]
                offer[1].set_result(None)
            else:
                offer.result()
                at_once -= 1
    finally:
        for lane in lanes:
            lane.cancel()
        await outlast(asyncio.gather(*lanes, return_exceptions=True))
