"""What outlives a restart besides allocations: the faults, and which devices there were.

Two instances that overlap in an upgrade watch the same hardware, so only the newer one writes.
"""

import asyncio
import contextlib
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from devplugin.health import Saved
from devplugin.model import Machine, Snapshot, Vitals
from devplugin.system.files import StateFile
from devplugin.system.locks import newest_instance
from devplugin.system.worker import Worker
from devplugin.topology import topo_json

T = TypeVar("T")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LAST_WRITE_SECONDS = 2
_MANY_NICS = 64  # the file is written at each link flap, which must stay cheap


class StateStore:
    """An async context manager. It writes on a thread, so a slow disk never delays the kubelet."""

    def __init__(self, state_dir: Path) -> None:
        self.boot_id = ""
        with contextlib.suppress(OSError):
            self.boot_id = _BOOT_ID.read_text().strip()
        self._state_dir = state_dir
        self._faults = StateFile.of_json(state_dir / "faults.json", Saved)
        self._machine = StateFile(
            state_dir / "machine.json",
            parse=lambda text: topo_json.parse(text, "machine.json").machine,
            dump=lambda machine: topo_json.dump(machine, {}, [], _MANY_NICS),
        )
        self._writes: dict[Path, tuple[object, asyncio.Future[bool]]] = {}
        self._cleanup = contextlib.ExitStack()

    async def __aenter__(self) -> Self:
        self._is_newest = self._cleanup.enter_context(
            newest_instance(self._state_dir / "instances")
        )
        self._writer = self._cleanup.enter_context(Worker("state"))
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._cleanup:
            await asyncio.wait([self._writer.call(lambda: None)], timeout=_LAST_WRITE_SECONDS)

    @cached_property
    def faults(self) -> Saved | None:
        """As the last instance left them."""
        return self._faults.load()

    @cached_property
    def machine(self) -> Machine | None:
        """Likewise."""
        return self._machine.load()

    def vitals(self) -> dict[str, Vitals]:
        """The last readings of the GPUs that had faults, unless the node has rebooted since."""
        saved = self.faults
        return saved.vitals if saved and saved.boot_id == self.boot_id else {}

    def snapshot(self) -> Snapshot | None:
        """The hardware as it was last seen, unless the node has rebooted since."""
        saved = self.faults
        seen = saved.last_seen if saved and saved.boot_id == self.boot_id else None
        return seen.snapshot(self.machine) if seen and self.machine else None

    def keep(self, faults: Saved, machine: Machine | None) -> None:
        """Saves whichever has changed. Call it often, since that also retries a failed write."""
        self._keep(self._faults, faults)
        if machine:
            self._keep(self._machine, machine)

    def _keep(self, file: StateFile[T], value: T) -> None:
        kept, write = self._writes.get(file.path, (None, None))
        failed = write and write.done() and not write.result()
        if failed or (kept is not value and kept != value):
            write = self._writer.call(lambda: self._is_newest() and file.save(value))
            self._writes[file.path] = value, write
