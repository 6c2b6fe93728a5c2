"""How long the node waits for the things that it asks, and how often it asks them.

The kubelet sets no deadline on a call, and a placement lasts for days, so the facts are worth a
wait. But it admits no other pod meanwhile, so an outage must not cost every call that wait.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

log = logging.getLogger(__name__)

CALL_SECONDS = 3.0
"""The longest that we take to answer a call of the kubelet's."""

_SEARCH_SECONDS = 0.6  # kept back for `topology`, which may search three times on a starved CPU
_FIRST_PAUSE_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class NodeTimeouts:
    """The time limits of the node's state and of its allocation store."""

    source_seconds: float = 1.0
    """In a call, for each of PodResources, the API server and a third-party strategy."""
    disk_seconds: float = 0.25
    """In a call, for the state folder."""
    allocate_follows_seconds: float = 1
    """For how long after GetPreferredAllocation an Allocate can be the same container's."""
    first_list_seconds: float = 0.3
    """At the start. A kubelet that has restarted fails pods if we register a second late."""
    slow_list_seconds: float = 20
    """For a list that no call is waiting on."""
    poll_seconds: float = 5
    """Between two such lists."""
    kubelet_start_seconds: float = 30
    """For how long after its start a kubelet may not know all its pods."""
    absence_seconds: float = 3
    """For how long lists must omit a pod before its allocations end."""
    tick_seconds: float = 0.5
    """Between two looks at the clock, for hold-downs, and at the state folder."""

    def source_seconds_left(self, call_started: float) -> float:
        """What one more source gets: its usual time, unless the call has less left."""
        left = call_started + CALL_SECONDS - _SEARCH_SECONDS - time.monotonic()
        return max(0, min(self.source_seconds, left))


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
