"""What a check can say."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum


class Status(StrEnum):
    """Gravest first."""

    FAIL = "fail"
    WARN = "warn"
    SKIPPED = "skipped"
    PASS = "pass"


@dataclass(frozen=True, slots=True)
class Finding:
    status: Status
    seen: str
    cure: str = ""
    """With a pass, it is advice."""
    subjects: tuple[str, ...] = ()
    applies: bool = True
    """False if the check was skipped because this kind of node has no need of it."""


Findings = Iterator[Finding]


class Skip(Exception):
    """Ends a check that cannot be made, or has nothing to look at. The message says why."""


class Moot(Skip):
    """The check is for another kind of node, so nothing has gone unchecked."""


def ok(seen: str, advice: str = "") -> Finding:
    """Dropped from the result if the check also finds something wrong."""
    return Finding(Status.PASS, seen, advice)


def warn(seen: str, cure: str, *subjects: str) -> Finding:
    return Finding(Status.WARN, seen, cure, subjects)


def fail(seen: str, cure: str, *subjects: str) -> Finding:
    return Finding(Status.FAIL, seen, cure, subjects)


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Gravest first. Those that differ only in their subjects become one."""
    subjects: dict[Finding, dict[str, None]] = {}
    for each in sorted(findings, key=lambda finding: list(Status).index(finding.status)):
        subjects.setdefault(replace(each, subjects=()), {}).update(dict.fromkeys(each.subjects))
    return [replace(finding, subjects=tuple(names)) for finding, names in subjects.items()]
