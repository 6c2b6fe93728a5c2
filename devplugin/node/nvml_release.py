"""`devplugin nvml release`: lets go of the GPUs for a reset, in every instance on the node.

The request is a file in the state folder, so it outlives a restart and reaches an instance that
overlaps with this one. Each instance holds a shared lock while it may have NVML open, so whoever
gets that lock exclusively knows that all have let go.
"""

import asyncio
import contextlib
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from devplugin.system.files import StateFile
from devplugin.system.locks import is_held, shared
from devplugin.system.worker import in_thread

if TYPE_CHECKING:
    from devplugin.hardware import Monitor

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05  # while a command waits for another instance


class _Request(Struct, frozen=True, rename="camel"):
    boot_id: str
    until: float
    """Unix time. An operator who is called away must not leave the GPUs unwatched for good."""
    version: Literal[1] = 1


class NvmlRelease:
    """Keeps the monitor released or running, as the latest request to any instance says."""

    def __init__(
        self, monitor: "Monitor", state_dir: Path, boot_id: str, tick_seconds: float
    ) -> None:
        self._monitor, self._boot_id, self._tick_seconds = monitor, boot_id, tick_seconds
        self._file = StateFile.of_json(state_dir / "release.json", _Request)
        self._lock_path = state_dir / "nvml.lock"
        self._lock: contextlib.ExitStack | None = None
        self._on_disk: _Request | None = None
        self._until = 0.0
        self._released = False
        self._in_step = asyncio.Lock()

    async def release(self, seconds: float) -> None:
        """Returns once no instance holds NVML: never, if one is stuck in the driver."""
        await self._request(time.time() + seconds)
        while await in_thread(is_held, self._lock_path):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def resume(self) -> None:
        await self._request(0)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._tick_seconds)
            await self.follow()

    def close(self) -> None:
        """Gives up the lock. Call it once the monitor has stopped."""
        if self._lock:
            self._lock.close()
        self._lock = None

    async def follow(self) -> None:
        """Call it before the monitor runs, or a restart would open a GPU that is being reset."""
        async with self._in_step:
            found = await in_thread(self._file.load)
            if found != self._on_disk:
                self._on_disk = found
                self._until = found.until if found and found.boot_id == self._boot_id else 0
        await self._obey()

    async def _request(self, until: float) -> None:
        async with self._in_step:  # a request holds for this instance even if it cannot be saved
            self._until, request = until, _Request(self._boot_id, until)
            if await in_thread(self._file.save, request):
                self._on_disk = request
        await self._obey()

    async def _obey(self) -> None:
        left = self._until - time.time()
        was_released, self._released = self._released, left > 0
        if self._released:
            await self._monitor.release()
            if self._released:  # unless it was resumed meanwhile
                self.close()
            if not was_released:
                log.warning("NVML is released for %.0f s; GPU health is not watched", left)
            return
        if self._lock is None:  # `release.json` warns of an unwritable folder
            with contextlib.suppress(OSError), contextlib.ExitStack() as taking:
                taking.enter_context(shared(self._lock_path))
                self._lock = taking.pop_all()
        self._monitor.resume()
