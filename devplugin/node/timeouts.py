"""How long a call of the kubelet's waits for the things that it asks.

The kubelet sets no deadline, and a placement lasts for days, so the facts are worth a wait. But it
admits no other pod meanwhile, so an outage must not cost every call that wait.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from devplugin.frontends.deviceplugin import CALL_SECONDS

log = logging.getLogger(__name__)

SOURCE_SECONDS = 1.0
"""For each of PodResources, the API server and a third-party strategy."""

_SEARCH_SECONDS = 0.6  # kept back for `topology`, which may search three times on a starved CPU
_FIRST_PAUSE_SECONDS = 0.1


def seconds_to_wait(call_started: float) -> float:
    """What one more source gets: its second, unless the call has less left."""
    left = call_started + CALL_SECONDS - _SEARCH_SECONDS - time.monotonic()
    return max(0, min(SOURCE_SECONDS, left))


class Breaker:
    """A circuit breaker: a source that has timed out is skipped until a check finds it well."""

    def __init__(self, source: str, longest_pause_seconds: float) -> None:
        self._source, self._longest_pause = source, longest_pause_seconds
        self._checking: asyncio.Task[None] | None = None
        self._is_well: Callable[[], Awaitable[bool]]

    @property
    def tripped(self) -> bool:
        return self._checking is not None and not self._checking.done()

    def trip(self, is_well: Callable[[], Awaitable[bool]]) -> None:
        """Starts the checks, or has those to come use this `is_well`."""
        self._is_well = is_well
        if not self.tripped:
            log.warning("%s timed out, and is skipped until it answers in time", self._source)
            self._checking = asyncio.create_task(self._check())

    def reset(self) -> None:
        checking, self._checking = self._checking, None
        if checking:
            checking.cancel()

    async def _check(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not await self._is_well():
            await asyncio.sleep(pause)
            pause = min(2 * pause, self._longest_pause)
        log.info("%s answers in time again", self._source)
