"""Asks the NVML child about the GPUs, and outwaits none of them."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from devplugin.hardware.child import Child, NoReport, Patience
from devplugin.hardware.messages import (
    FindPeers,
    GpuCount,
    GpuFailure,
    GpuReading,
    Peers,
    ScanGpus,
    Unavailable,
)

R = TypeVar("R", GpuReading, Peers)


class Session:
    def __init__(self, child: Child, patience: Patience) -> None:
        self._child, self._patience = child, patience

    async def scan(self, warnings: list[str]) -> list[GpuReading]:
        """The GPUs that answer, by index."""
        self._child.send(ScanGpus())
        try:
            report = await self._child.receive(self._patience.start_s)
        except NoReport as silence:
            report = Unavailable(f"the NVML process {silence}")
        if isinstance(report, Unavailable):
            warnings.append(f"No GPUs were found: {report.reason}.")
            return []
        assert isinstance(report, GpuCount)
        if not report.count:
            warnings.append("No GPUs were found: NVML lists none.")
        readings, failures = await self._collect(GpuReading, range(report.count))
        by_uuid: dict[str, GpuReading] = {}
        for index, reading in sorted(readings.items()):
            if (first := by_uuid.setdefault(reading.uuid, reading)) is not reading:
                failures[index] = f"it has the same UUID as GPU{first.index}"
        warnings += (f"GPU{index} is left out: {why}." for index, why in sorted(failures.items()))
        return list(by_uuid.values())

    async def peers(self, indexes: Collection[int]) -> dict[int, frozenset[int]]:
        """Which of these GPUs reach which over NVLink, for those that say.

        The call touches two GPUs, so it is kept out of the scan, where a sick peer would hang it.
        """
        for index in indexes:
            self._child.send(FindPeers(index, tuple(i for i in indexes if i != index)))
        answers, _ = await self._collect(Peers, indexes)
        return {index: answer.peers for index, answer in answers.items()}

    async def _collect(
        self, kind: type[R], indexes: Collection[int]
    ) -> tuple[dict[int, R], dict[int, str]]:
        """An answer, or the reason for having none, from each GPU."""
        answers: dict[int, R] = {}
        failures: dict[int, str] = {}
        while waiting := set(indexes) - answers.keys() - failures.keys():
            try:
                report = await self._child.receive(self._patience.report_s)
            except NoReport as silence:
                failures |= dict.fromkeys(waiting, f"the NVML process {silence}")
                break
            if isinstance(report, kind) and report.index in waiting:
                answers[report.index] = report
            elif isinstance(report, GpuFailure) and report.index in waiting:
                failures[report.index] = report.reason
        return answers, failures


@asynccontextmanager
async def session(driver_root: Path, patience: Patience) -> AsyncIterator[Session]:
    async with Child("devplugin.hardware.nvml_child", str(driver_root)) as child:
        yield Session(child, patience)
