"""What a run finds, and the standards that its figures are held against.

A report is also the format of a baseline, and results travel between hosts, so the field names must
stay.
"""

import statistics
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from devplugin.model import InputError, Machine

MAX_WORDS_LENGTH = 600
Name = Annotated[str, Meta(max_length=300)]
Words = Annotated[str, Meta(max_length=MAX_WORDS_LENGTH)]
Figure = Annotated[float, Meta(ge=0, le=1e9)]
# A few microseconds vary from run to run with the CPU's clock and sleep states.
_LATENCY_FACTOR, _LATENCY_SLACK_US = 2, 2


class Test(StrEnum):
    """A kind of measurement."""

    LOOPBACK = "loopback"
    NVLINK = "nvlink"
    GPUDIRECT = "gpudirect"
    TCP = "tcp"
    RAIL = "rail"


class ProbeStatus(StrEnum):
    """How a measurement came out."""

    PASS = "pass"
    FAIL = "fail"
    SKIPPED = "skipped"


class Obstacle(Struct, frozen=True):
    """Why a measurement has no figure."""

    reason: Words
    cure: Words = ""
    skipped: bool = False
    """Nothing is known to be wrong."""

    def at(self, host: str) -> "Obstacle":
        """Returns the obstacle with its reason put down to one host."""
        return Obstacle(f"{host}: {self.reason}"[:MAX_WORDS_LENGTH], self.cure, self.skipped)


class Blocked(Exception):
    """Ends a measurement that has met an obstacle."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.reason)
        self.obstacle = obstacle


class Limit(Struct, frozen=True, order=True):
    """The most that a sound path carries."""

    gbps: Figure
    set_by: Words


class ProbeResult(Struct, frozen=True, kw_only=True):
    """One measurement, with its verdict."""

    test: Test
    subject: tuple[Name, ...] = ()
    """The names of the devices, or the rail's."""
    source: Name | None = None
    target: Name | None = None
    """Hosts, for the tests between them."""
    status: ProbeStatus = ProbeStatus.PASS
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


class ProbeReport(Struct, frozen=True, kw_only=True):
    """The outcome of one run."""

    version: Literal[1]
    passed: bool
    """Something was measured, and nothing failed."""
    hosts: tuple[str, ...] = ()
    results: tuple[ProbeResult, ...]
    notes: tuple[str, ...] = ()


_CURES = {
    Test.LOOPBACK: "Run `devplugin doctor`: look for a PCIe link that has trained low.",
    Test.NVLINK: "Run `devplugin doctor`: look for NVLinks that are down, and the fabric's state.",
    Test.GPUDIRECT: "Run `devplugin doctor`: look for ACS, or a PCIe link that has trained low.",
    Test.RAIL: "If loopback passes on both hosts, check this rail's cables, switches and counters.",
}


def read_baseline(text: str, name: str) -> tuple[ProbeResult, ...]:
    """Returns the figures that passed in a saved report. Raises InputError."""
    cure = "make one with `devplugin probe --save FILE`"
    try:
        report = msgspec.json.decode(text, type=ProbeReport)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{name}: not a probe report of version 1 ({error}); {cure}") from None
    sound = tuple(each for each in report.results if each.status is ProbeStatus.PASS and each.gbps)
    if not sound:
        raise InputError(f"{name}: holds no figure that passed; {cure} on a sound node")
    return sound


def blocked(result: ProbeResult, obstacle: Obstacle) -> ProbeResult:
    """Returns the result as failed or skipped, for the obstacle's reason."""
    status = ProbeStatus.SKIPPED if obstacle.skipped else ProbeStatus.FAIL
    return replace(result, status=status, reason=obstacle.reason, cure=obstacle.cure)


@dataclass(frozen=True, kw_only=True)
class Standards:
    """What a figure must reach: a share of its path's limit, and a share of the baseline."""

    of_limit: float = 0.8
    of_baseline: float = 0.9
    baseline: tuple[ProbeResult, ...] = ()

    def judge(self, result: ProbeResult) -> ProbeResult:
        """Returns the result with its baseline, and as failed if it falls short."""
        if (gbps := result.gbps) is None:
            return result
        result = replace(result, baseline_gbps=self._usual(result, lambda each: each.gbps))
        if reason := next(self._shortfalls(result, gbps), None):
            return blocked(result, Obstacle(reason, _CURES[result.test]))
        return result

    def vanished(self, present: Collection[str], tests: Collection[Test]) -> Iterator[ProbeResult]:
        """Fails each device of the baseline that is gone, and so leaves nothing to measure."""
        gone = {
            name: each.test
            for each in reversed(self.baseline)
            if each.test in tests and each.test is not Test.RAIL
            for name in each.subject
            if name not in present
        }
        for name in sorted(gone):
            obstacle = Obstacle("in the baseline, but not on this node", "Run `devplugin doctor`.")
            yield blocked(ProbeResult(test=gone[name], subject=(name,)), obstacle)

    def unlinked(self, machine: Machine) -> Iterator[ProbeResult]:
        """Fails each two GPUs that NVLink joins in the baseline, but not now."""
        ids = {gpu.name: gpu.id for gpu in machine.gpus}
        obstacle = Obstacle("joined in the baseline, but not now", _CURES[Test.NVLINK])
        for each in self.baseline:
            match each.test, each.subject:
                case Test.NVLINK, (a, b) if {a, b} <= ids.keys():
                    if not machine.nvlinks(ids[a], ids[b]):
                        yield blocked(ProbeResult(test=each.test, subject=each.subject), obstacle)

    def unused(self, results: Collection[ProbeResult]) -> list[ProbeResult]:
        """Fails the run if no figure was held against the baseline, lest it look met."""
        figures = [each for each in results if each.gbps]
        if not self.baseline or not figures or any(each.baseline_gbps for each in figures):
            return []
        cure = "Save one on a node of this kind, with the same --tests, --peers and --rails."
        obstacle = Obstacle("the baseline has none of this run's figures", cure)
        return [blocked(ProbeResult(test=figures[0].test), obstacle)]

    def _shortfalls(self, result: ProbeResult, gbps: float) -> Iterator[str]:
        if (limit := result.limit) and gbps < self.of_limit * limit.gbps:
            yield f"below {self.of_limit:.0%} of {limit.gbps:.4g} Gb/s ({limit.set_by[:200]})"
        if (usual := result.baseline_gbps) and gbps < self.of_baseline * usual:
            yield f"below {self.of_baseline:.0%} of the baseline's {usual:.4g} Gb/s"
        usual = self._usual(result, lambda each: each.latency_us)
        if usual and (result.latency_us or 0) > _LATENCY_FACTOR * usual + _LATENCY_SLACK_US:
            yield f"over twice the baseline's latency of {usual:.1f} us"

    def _usual(
        self, result: ProbeResult, figure: Callable[[ProbeResult], float | None]
    ) -> float | None:
        """Returns the baseline's median for a measurement.

        The hosts are ignored, so that one baseline serves every node of a kind.
        """
        alike = (e for e in self.baseline if (e.test, e.subject) == (result.test, result.subject))
        figures = [value for each in alike if (value := figure(each))]
        return statistics.median(figures) if figures else None
