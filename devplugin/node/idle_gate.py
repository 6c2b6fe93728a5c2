"""Notes the kubelet's calls, so that other work can keep out of the way of an admission."""

import asyncio
import math
import time
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from devplugin.edits import ContainerEdits
from devplugin.frontends.deviceplugin import Backend

T = TypeVar("T")

_QUIET_SECONDS = 0.25  # one pod's calls come milliseconds apart
# A controller whose pods keep failing must not hold publishing up for good.
_PATIENCE_SECONDS, _SHORT_QUIET_SECONDS = 5, 0.03


class IdleGate:
    def __init__(self, backend: Backend) -> None:
        self.calls = 0
        self._backend, self._open, self._ended = backend, 0, -math.inf

    async def prefer(
        self, resource: str, available: Sequence[str], must_include: Sequence[str], size: int
    ) -> Sequence[str]:
        return await self._noted(self._backend.prefer(resource, available, must_include, size))

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerEdits:
        return await self._noted(self._backend.allocate(resource, ids))

    async def wait(self) -> None:
        """Returns when no pod is being admitted."""
        started = time.monotonic()
        while True:
            now = time.monotonic()
            quiet = _QUIET_SECONDS if now - started < _PATIENCE_SECONDS else _SHORT_QUIET_SECONDS
            if not self._open and now - self._ended >= quiet:
                return
            await asyncio.sleep(_SHORT_QUIET_SECONDS)

    async def _noted(self, call: Awaitable[T]) -> T:
        self.calls += 1
        self._open += 1
        try:
            return await call
        finally:
            self._open, self._ended = self._open - 1, time.monotonic()
