"""Closes and merges async generators so that their cleanup always runs to the end."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


async def wait_uninterrupted(*tasks: asyncio.Future[Any]) -> None:
    """Wait for the tasks to end. If the caller is cancelled, that takes effect only afterwards."""
    if all(task.done() for task in tasks):
        return
    try:
        await asyncio.wait(tasks)
    finally:
        if not all(task.done() for task in tasks):
            await asyncio.wait(tasks)


class closing(Generic[T]):
    """Like `contextlib.aclosing`, but a cancellation does not interrupt the generator's cleanup."""

    def __init__(self, generator: AsyncGenerator[T, None]) -> None:
        self._generator = generator

    async def __aenter__(self) -> AsyncGenerator[T, None]:
        return self._generator

    async def __aexit__(self, *_: object) -> None:
        close = asyncio.ensure_future(self._generator.aclose())
        await wait_uninterrupted(close)
        close.result()


async def merged(generators: Iterator[AsyncGenerator[T, None]], concurrency: int) -> AsyncGenerator[T, None]:
    """Yield items from several generators as they come. A generator advances only once its last item is consumed.

    The first failure is raised here. A failure, or closing this generator, closes all that have started.
    """
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[tuple[T, asyncio.Future[None]] | asyncio.Task[None]] = asyncio.Queue()  # one per task at most

    async def consume() -> None:
        for generator in generators:
            async with closing(generator):
                async for item in generator:
                    consumed = loop.create_future()
                    queue.put_nowait((item, consumed))
                    await consumed

    tasks = [asyncio.create_task(consume()) for _ in range(concurrency)]
    for task in tasks:
        task.add_done_callback(queue.put_nowait)
    try:
        while concurrency:
            entry = await queue.get()
            if isinstance(entry, tuple):
                yield entry[0]
                entry[1].set_result(None)
            else:
                entry.result()
                concurrency -= 1
    finally:
        for task in tasks:
            task.cancel()
        await wait_uninterrupted(asyncio.gather(*tasks, return_exceptions=True))
