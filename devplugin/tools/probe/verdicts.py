"""Holds figures against what the path should carry, and against a baseline."""

import statistics
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from devplugin.model import InputError, Machine
from devplugin.tools.probe.results import Obstacle, Report, Result, Status, Test

# A few microseconds vary from run to run with the CPU's clock and sleep states.
_LATENCY_FACTOR, _LATENCY_SLACK_US = 2, 2
_CURES = {
    Test.LOOPBACK: "Run `devplugin doctor`: look for a PCIe link that has trained low.",
    Test.NVLINK: "Run `devplugin doctor`: look for NVLinks that are down, and the fabric's state.",
    Test.GPUDIRECT: "Run `devplugin doctor`: look for ACS, or a PCIe link that has trained low.",
    Test.RAIL: "If loopback passes on both hosts, check this rail's cables, switches and counters.",
}


def read_baseline(text: str, name: str) -> tuple[Result, ...]:
    cure = "make one with `devplugin probe --save FILE`"
    try:
        report = msgspec.json.decode(text, type=Report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{name}: not a probe report of version 1 ({error}); {cure}") from None
    sound = tuple(each for each in report.results if each.status is Status.PASS and each.gbps)
    if not sound:
        raise InputError(f"{name}: holds no figure that passed; {cure} on a sound node")
    return sound


def blocked(result: Result, obstacle: Obstacle) -> Result:
    status = Status.SKIPPED if obstacle.skipped else Status.FAIL
    return replace(result, status=status, reason=obstacle.reason, cure=obstacle.cure)


@dataclass(frozen=True, kw_only=True)
class Standards:
    of_limit: float = 0.8
    of_baseline: float = 0.9
    baseline: tuple[Result, ...] = ()

    def judge(self, result: Result) -> Result:
        if (gbps := result.gbps) is None:
            return result
        result = replace(result, baseline_gbps=self._usual(result, lambda each: each.gbps))
        if reason := next(self._shortfalls(result, gbps), None):
            return blocked(result, Obstacle(reason, _CURES[result.test]))
        return result

    def vanished(self, present: Collection[str], tests: Collection[Test]) -> Iterator[Result]:
        """A device that has fallen off the bus leaves nothing to measure, and must not pass."""
        gone = {
            name: each.test
            for each in reversed(self.baseline)
            if each.test in tests and each.test is not Test.RAIL
            for name in each.subject
            if name not in present
        }
        for name in sorted(gone):
            obstacle = Obstacle("in the baseline, but not on this node", "Run `devplugin doctor`.")
            yield blocked(Result(test=gone[name], subject=(name,)), obstacle)

    def unlinked(self, machine: Machine) -> Iterator[Result]:
        """Likewise for two GPUs that NVLink no longer joins."""
        ids = {gpu.name: gpu.id for gpu in machine.gpus}
        for each in self.baseline:
            match each.test, each.subject:
                case Test.NVLINK, (a, b) if {a, b} <= ids.keys():
                    if not machine.nvlinks(ids[a], ids[b]):
                        obstacle = Obstacle(
                            "joined in the baseline, but not now", _CURES[each.test]
                        )
                        yield blocked(Result(test=each.test, subject=each.subject), obstacle)

    def unused(self, results: Collection[Result]) -> list[Result]:
        """A baseline that no figure was held against must not look as if it had been met."""
        figures = [each for each in results if each.gbps]
        if not self.baseline or not figures or any(each.baseline_gbps for each in figures):
            return []
        cure = "Save one on a node of this kind, with the same --tests, --peers and --rails."
        obstacle = Obstacle("the baseline has none of this run's figures", cure)
        return [blocked(Result(test=figures[0].test), obstacle)]

    def _shortfalls(self, result: Result, gbps: float) -> Iterator[str]:
        if (limit := result.limit) and gbps < self.of_limit * limit.gbps:
            yield f"below {self.of_limit:.0%} of {limit.gbps:.4g} Gb/s ({limit.set_by[:200]})"
        if (usual := result.baseline_gbps) and gbps < self.of_baseline * usual:
            yield f"below {self.of_baseline:.0%} of the baseline's {usual:.4g} Gb/s"
        usual = self._usual(result, lambda each: each.latency_us)
        if usual and (result.latency_us or 0) > _LATENCY_FACTOR * usual + _LATENCY_SLACK_US:
            yield f"over twice the baseline's latency of {usual:.1f} us"

    def _usual(self, result: Result, figure: Callable[[Result], float | None]) -> float | None:
        """Whatever the hosts, so that one baseline serves every node of a kind."""
        alike = (e for e in self.baseline if (e.test, e.subject) == (result.test, result.subject))
        figures = [value for each in alike if (value := figure(each))]
        return statistics.median(figures) if figures else None
