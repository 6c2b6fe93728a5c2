"""What outlives a restart: faults, which devices there were, our grants, and a release of NVML."""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal, Self, TypeVar

from msgspec import Struct

from devplugin.health import Saved
from devplugin.model import Machine, Vitals
from devplugin.node import grants
from devplugin.node.ledger import Ledger, SavedLedger
from devplugin.system.state_file import StateFile
from devplugin.topology import parse, topo_json

T = TypeVar("T")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Release(Struct, frozen=True, rename="camel"):
    boot_id: str
    until: float
    version: Literal[1] = 1


class StateStore:
    """Writes happen in order on a thread, so that a slow disk never delays the kubelet."""

    def __init__(self, state_dir: Path) -> None:
        self.boot_id = ""
        with contextlib.suppress(OSError):
            self.boot_id = _BOOT_ID.read_text().strip()
        self._faults = StateFile.of_json(state_dir / "faults.json", Saved)
        self._machine = StateFile(
            state_dir / "machine.json",
            parse=lambda text: parse(text, "machine.json").machine,
            dump=lambda machine: topo_json.dump(machine, {}, []),
        )
        self._release = StateFile.of_json(state_dir / "release.json", _Release)
        self._grants = StateFile.of_json(state_dir / grants.FILE, SavedLedger)
        self._writer = ThreadPoolExecutor(1)
        self._kept: dict[Path, tuple[object, Future[None]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()

    def faults(self) -> Saved | None:
        return self._faults.load()

    def machine(self) -> Machine | None:
        return self._machine.load()

    def ledger(self) -> Ledger:
        return Ledger(self._grants.load())

    def vitals(self) -> dict[str, Vitals]:
        saved = self.faults()
        return saved.vitals if saved and saved.boot_id == self.boot_id else {}

    def released_until(self) -> float:
        """A Unix time, which is past unless NVML is released."""
        release = self._release.load()
        return release.until if release and release.boot_id == self.boot_id else 0

    def keep_release(self, until: float) -> None:
        self._keep(self._release, _Release(self.boot_id, until))

    def keep_ledger(self, ledger: Ledger) -> None:
        self._keep(self._grants, ledger.saved)

    def keep_faults(self, saved: Saved) -> None:
        self._keep(self._faults, saved)

    def keep_machine(self, machine: Machine) -> None:
        self._keep(self._machine, machine)

    def _keep(self, file: StateFile[T], value: T) -> None:
        kept, write = self._kept.get(file.path, (None, None))
        failed = write and write.done() and file.failing
        if failed or (kept is not value and kept != value):
            self._kept[file.path] = value, self._writer.submit(file.save, value)
