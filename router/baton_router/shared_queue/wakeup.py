"""A loop's wait for its next turn."""

import asyncio
from contextlib import suppress


class Wakeup:
    """A ring that comes while nobody waits ends the next wait."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, seconds: float | None = None) -> None:
        if seconds is None:
            await self._rung.wait()
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._rung.wait()
        self._rung.clear()
