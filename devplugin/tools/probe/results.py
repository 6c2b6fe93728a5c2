"""What a run finds. A report is also the format of a baseline, and results travel between hosts."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_WORDS_LENGTH = 600
Name = Annotated[str, Meta(max_length=300)]
Words = Annotated[str, Meta(max_length=MAX_WORDS_LENGTH)]
Figure = Annotated[float, Meta(ge=0, le=1e9)]


class Test(StrEnum):
    LOOPBACK = "loopback"
    NVLINK = "nvlink"
    GPUDIRECT = "gpudirect"
    TCP = "tcp"
    RAIL = "rail"


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIPPED = "skipped"


class Obstacle(Struct, frozen=True):
    """Why there is no figure."""

    reason: Words
    cure: Words = ""
    skipped: bool = False
    """Nothing is known to be wrong."""

    def at(self, host: str) -> "Obstacle":
        return Obstacle(f"{host}: {self.reason}"[:MAX_WORDS_LENGTH], self.cure, self.skipped)


class Blocked(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.reason)
        self.obstacle = obstacle


class Limit(Struct, frozen=True, order=True):
    """The most that a sound path carries."""

    gbps: Figure
    set_by: Words


class Result(Struct, frozen=True, kw_only=True):
    test: Test
    subject: tuple[Name, ...] = ()
    """The names of the devices, or the rail's."""
    source: Name | None = None
    target: Name | None = None
    """Hosts, for the tests between them."""
    status: Status = Status.PASS
    gbps: Figure | None = None
    latency_us: Figure | None = None
    limit: Limit | None = None
    baseline_gbps: Figure | None = None
    via: Name | None = None
    """How GPU memory was registered."""
    reason: Words = ""
    cure: Words = ""

    @property
    def title(self) -> str:
        hosts = [f"{self.source} > {self.target}"] if self.source else []
        return " ".join([*hosts, *self.subject])


class Report(Struct, frozen=True, kw_only=True):
    version: Literal[1]
    passed: bool
    """Something was measured, and nothing failed."""
    hosts: tuple[str, ...] = ()
    results: tuple[Result, ...]
    notes: tuple[str, ...] = ()
