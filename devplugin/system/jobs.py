"""Living with failure: background jobs that are restarted, and sources that are skipped."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Self

from msgspec import Struct

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10
_FAILURES_BEFORE_BROKEN = 3


class _Failure(Struct, frozen=True):
    error: str
    time: float
    in_a_row: int


class Supervisor:
    """Runs background jobs. One that fails is logged, shown and restarted; it ends no program.

    As an async context manager, it cancels its jobs on exit and waits for them.
    """

    def __init__(self, recovery_seconds: float = 60) -> None:
        """A job counts as well again once it has run for `recovery_seconds`."""
        self._recovery_seconds = recovery_seconds
        self._tasks: list[asyncio.Task[None]] = []
        self._failures: dict[str, _Failure] = {}
        # Not a task's `cancelling()`, which a failed TaskGroup may leave set in Python 3.11.
        self._is_stopping = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_stopping = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def start(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        """Calls `job` until it returns. `name` is for the operator: "the pod watch"."""
        self._tasks.append(asyncio.create_task(self._supervise(name, job), name=name))

    def warnings(self) -> list[str]:
        return [f"{name} failed, and is restarted: {f.error}" for name, f in self._recent().items()]

    def broken(self) -> str | None:
        """Why the program is not ready, if restarts do not help some job."""
        for name, failure in self._recent().items():
            if failure.in_a_row >= _FAILURES_BEFORE_BROKEN:
                return f"{name} keeps failing: {failure.error}"
        return None

    def _recent(self) -> dict[str, _Failure]:
        since = time.monotonic() - self._recovery_seconds
        return {name: failure for name, failure in self._failures.items() if failure.time > since}

    async def _supervise(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await job()
            except Exception as error:
                log.exception("A bug of ours: %s failed", name)
                if self._is_stopping:
                    return None  # it failed while it was being stopped
                cause: BaseException = error
                while isinstance(cause, ExceptionGroup):
                    cause = cause.exceptions[0]
                in_a_row = 1 + (last.in_a_row if (last := self._recent().get(name)) else 0)
                self._failures[name] = _Failure(repr(cause)[:200], time.monotonic(), in_a_row)
            pause = _FIRST_PAUSE_SECONDS * 2 ** min(in_a_row - 1, 10)
            await asyncio.sleep(min(pause, _LONGEST_PAUSE_SECONDS))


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
        """Skips the source until `is_well` says so. If it is skipped already, the check changes."""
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
