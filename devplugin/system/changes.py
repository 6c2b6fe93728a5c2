"""Waiting for a condition without polling it."""

import asyncio
import contextlib
from collections.abc import Callable


class Changes:
    """A condition variable: after each `notify`, every waiter tests its condition again."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Waits for `condition`. False if the time ran out first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._next.wait()
                return True
        return False
