"""Keeps one report for each boot."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from devplugin.hardware.sysfs import attribute
from devplugin.model import InputError
from devplugin.system.files import StateFile
from devplugin.tools.doctor.report import Report


class _Kept(Struct):
    version: Literal[1]
    boot_id: str
    report: Report


class BootReport:
    def __init__(self, state_dir: Path, proc: Path) -> None:
        self._file = StateFile.of_json(state_dir / "doctor.json", _Kept)
        self._boot_id = attribute(path := proc / "sys/kernel/random/boot_id")
        if not self._boot_id:
            raise InputError(f"{path}: cannot read the boot's ID; check --proc-root")

    def load(self) -> Report | None:
        kept = self._file.load()
        return kept.report if kept and kept.boot_id == self._boot_id else None

    def save(self, report: Report) -> None:
        self._file.save(_Kept(1, self._boot_id, report))
