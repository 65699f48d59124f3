"""An event that wakes a polling loop early."""

import asyncio
from contextlib import suppress


class Wakeup(asyncio.Event):
    async def sleep(self, seconds: float | None = None) -> None:
        """Return after `seconds`, or as soon as the event is set, and clear it."""
        if seconds is None:
            await self.wait()
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.wait()
        self.clear()
