"""What a check can say, and the report that collects it.

`doctor -o json` prints these shapes and doctor.json stores them: fields may be added, never
changed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Literal

from msgspec import Struct

from devplugin.hardware.sysfs import attribute
from devplugin.model import InputError, LinkLayer
from devplugin.system.files import StateFile


class CheckStatus(StrEnum):
    """How a check came out, gravest first."""

    FAIL = "fail"
    WARN = "warn"
    SKIPPED = "skipped"
    PASS = "pass"


@dataclass(frozen=True, slots=True)
class CheckFinding:
    """One thing that a check has seen."""

    status: CheckStatus
    seen: str
    cure: str = ""
    """What to do about it. With a pass, it is advice."""
    subjects: tuple[str, ...] = ()
    """The devices, ports or resources that it is about."""
    applies: bool = True
    """False if the check was skipped because this kind of node has no need of it."""


Findings = Iterator[CheckFinding]


class Skip(Exception):
    """Ends a check that cannot be made, or has nothing to look at. The message says why."""


class NotApplicable(Skip):
    """Ends a check that is for another kind of node, so that nothing has gone unchecked."""


def ok(seen: str, advice: str = "") -> CheckFinding:
    """Makes a pass. It is dropped from the result if the check also finds anything else."""
    return CheckFinding(CheckStatus.PASS, seen, advice)


def warn(seen: str, cure: str, *subjects: str) -> CheckFinding:
    return CheckFinding(CheckStatus.WARN, seen, cure, subjects)


def fail(seen: str, cure: str, *subjects: str) -> CheckFinding:
    return CheckFinding(CheckStatus.FAIL, seen, cure, subjects)


def grouped(findings: Iterable[CheckFinding]) -> list[CheckFinding]:
    """Sorts findings, gravest first, and joins those that differ only in their subjects."""
    subjects: dict[CheckFinding, dict[str, None]] = {}
    for each in sorted(findings, key=lambda finding: list(CheckStatus).index(finding.status)):
        subjects.setdefault(replace(each, subjects=()), {}).update(dict.fromkeys(each.subjects))
    return [replace(finding, subjects=tuple(names)) for finding, names in subjects.items()]


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """All that one check has found."""

    id: str
    status: CheckStatus
    findings: list[CheckFinding]
    """Gravest first, and never empty."""


@dataclass(frozen=True, kw_only=True)
class PortReport:
    """The state of one RDMA port."""

    nic: str
    port: int
    state: str
    physical_state: str
    link_layer: LinkLayer | None
    rate_gbps: float
    offered: bool
    """The config has the plugin advertise this NIC."""


@dataclass(frozen=True, kw_only=True)
class DoctorReport:
    """The outcome of one examination."""

    version: Literal[1] = 1
    time: str
    exit_code: int
    gpus: list[str]
    """The GPUs' products, in PCI order."""
    ports: list[PortReport]
    checks: list[CheckResult]


class _ReportFile(Struct):
    version: Literal[1]
    boot_id: str
    report: DoctorReport


class BootReport:
    """The report in the state folder, which is valid until the node reboots."""

    def __init__(self, state_dir: Path, proc: Path) -> None:
        self._file = StateFile.of_json(state_dir / "doctor.json", _ReportFile)
        self._boot_id = attribute(path := proc / "sys/kernel/random/boot_id")
        if not self._boot_id:
            raise InputError(f"{path}: cannot read the boot's ID; check --proc-root")

    def load(self) -> DoctorReport | None:
        kept = self._file.load()
        return kept.report if kept and kept.boot_id == self._boot_id else None

    def save(self, report: DoctorReport) -> None:
        self._file.save(_ReportFile(1, self._boot_id, report))
