"""Lets background work wait until no pod is being admitted."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

# A controller whose pods keep failing must not hold the work up for good, so a waiter that has
# waited this long settles for a shorter gap.
_LONG_WAIT_SECONDS, _SHORT_QUIET_SECONDS = 5, 0.03


class IdleGate:
    """Front ends mark their calls here. The node is idle once none has been open for a while."""

    def __init__(self) -> None:
        self.calls = 0
        """How many have begun. A waiter can tell by it whether one came during its work."""
        self._open, self._last_ended = 0, -math.inf

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        self.calls += 1
        self._open += 1
        try:
            yield
        finally:
            self._open, self._last_ended = self._open - 1, time.monotonic()

    async def wait(self, quiet_seconds: float) -> None:
        started = time.monotonic()
        while True:
            now = time.monotonic()
            quiet = quiet_seconds if now - started < _LONG_WAIT_SECONDS else _SHORT_QUIET_SECONDS
            quiet = min(quiet, quiet_seconds)
            left = _SHORT_QUIET_SECONDS if self._open else self._last_ended + quiet - now
            if left <= 0:
                return
            await asyncio.sleep(min(left, _SHORT_QUIET_SECONDS))
