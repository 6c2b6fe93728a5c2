"""What outlives a restart: faults that need a reset, and which devices there were."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

from devplugin import formats
from devplugin.formats import topo_json
from devplugin.health import Saved
from devplugin.host.state import StateFile
from devplugin.model import Machine

T = TypeVar("T")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Memory:
    """Writes happen in order on a thread, so that a slow disk never delays the kubelet."""

    def __init__(self, state_dir: Path) -> None:
        self.boot_id = ""
        with contextlib.suppress(OSError):
            self.boot_id = _BOOT_ID.read_text().strip()
        self._faults = StateFile.of_json(state_dir / "faults.json", Saved)
        self._machine = StateFile(
            state_dir / "machine.json",
            parse=lambda text: formats.parse(text, "machine.json").machine,
            dump=lambda machine: topo_json.dump(machine, {}, []),
        )
        self._writer = ThreadPoolExecutor(1)
        self._kept: dict[Path, object] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()

    def faults(self) -> Saved | None:
        return self._faults.load()

    def machine(self) -> Machine | None:
        return self._machine.load()

    def keep_faults(self, saved: Saved) -> None:
        self._keep(self._faults, saved)

    def keep_machine(self, machine: Machine) -> None:
        self._keep(self._machine, machine)

    def _keep(self, file: StateFile[T], value: T) -> None:
        if self._kept.get(file.path) != value:
            self._kept[file.path] = value
            self._writer.submit(file.save, value)
