"""The measurements within one host."""

import itertools
import statistics
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from devplugin.model import Distance, Gpu, Machine
from devplugin.model.devices import CONSUMER, ON_A_BOARD
from devplugin.tools.probe.meter import (
    Connect,
    Copy,
    Meter,
    Open,
    RdmaWrite,
    StartCuda,
    Stuck,
    Verify,
)
from devplugin.tools.probe.ports import NicPort, pcie_limit
from devplugin.tools.probe.results import Blocked, Limit, Obstacle, ProbeResult, Test, blocked

_SLOWEST_NVLINK_GBPS = 112  # one way, over one link of an A40, RTX A6000 or RTX 3090
_CONSUMER = Obstacle("consumer GPUs have no GPUDirect RDMA", skipped=True)
_CUT_OFF = Obstacle("NVLink joins the other GPUs, but not this one", "Run `devplugin doctor`.")
_ALONE = Obstacle("NVLink joins it to no other GPU that is measured", skipped=True)


async def loopback(meter: Meter, port: NicPort, seconds: float) -> ProbeResult:
    """Measures RDMA writes from a port to itself, in host memory."""
    result = ProbeResult(test=Test.LOOPBACK, subject=(port.name,), limit=port.limit)
    if port.obstacle:
        return blocked(result, port.obstacle)
    try:
        return await _write_to_itself(meter, port.open, seconds, result)
    except Blocked as error:
        return blocked(result, error.obstacle)


async def _write_to_itself(
    meter: Meter, end: Open, seconds: float, result: ProbeResult
) -> ProbeResult:
    async with meter.ends():
        sender, receiver = await meter.ask(end), await meter.ask(end)
        assert sender.address and receiver.address
        await meter.ask(Connect(0, receiver.address))
        await meter.ask(Connect(1, sender.address))
        figures = await meter.ask(RdmaWrite(0, seconds))
        await meter.ask(Verify(1))
    return replace(result, gbps=figures.gbps, latency_us=figures.latency_us, via=sender.via)


class GpuTests:
    """The measurements that involve GPUs.

    A GPU that cannot start, or that hangs, fails once. It then costs no further time-outs.
    """

    def __init__(self, meter: Meter, machine: Machine, gpus: Sequence[Gpu]) -> None:
        self._meter, self._machine = meter, machine
        self._gpus = list(gpus)
        self._stuck: set[str] = set()

    async def start(self, test: Test, barred: Mapping[str, Obstacle]) -> AsyncIterator[ProbeResult]:
        """Starts CUDA on each GPU, and yields a result for each that cannot take part."""
        no_cuda: Obstacle | None = None
        if any(gpu.id not in barred for gpu in self._gpus):
            no_cuda = await self._obstacle(StartCuda())
        for gpu in list(self._gpus):
            obstacle = barred.get(gpu.id) or no_cuda or await self._obstacle(StartCuda(gpu.id))
            if obstacle:
                self._gpus.remove(gpu)
                yield blocked(ProbeResult(test=test, subject=(gpu.name,)), obstacle)

    async def _obstacle(self, request: StartCuda) -> Obstacle | None:
        try:
            await self._meter.ask(request)
        except Blocked as error:
            return error.obstacle
        return None

    async def nvlink(self) -> AsyncIterator[ProbeResult]:
        """Measures a copy each way between every two GPUs that NVLink joins."""
        for gpu in self._gpus:
            if not any(self._machine.nvlinks(gpu.id, other.id) for other in self._gpus):
                yield blocked(ProbeResult(test=Test.NVLINK, subject=(gpu.name,)), self._alone(gpu))
        measured = [
            (await self._copy(source, target), links)
            for source, target in itertools.permutations(self._gpus, 2)
            if (links := self._machine.nvlinks(source.id, target.id))
        ]
        # NVML's generations do not say what a copy reaches, but the other pairs do.
        rates = [result.gbps / links for result, links in measured if result.gbps]
        per_link = max(statistics.median_high(rates or [0]), _SLOWEST_NVLINK_GBPS)
        for result, links in measured:
            limit = Limit(links * per_link, f"{links} NVLinks at {per_link:.0f} Gb/s")
            yield replace(result, limit=limit)

    def _alone(self, gpu: Gpu) -> Obstacle:
        pairs = itertools.permutations((each.id for each in self._machine.gpus), 2)
        linked = {a for a, b in pairs if self._machine.nvlinks(a, b)}
        if linked and gpu.id not in linked and ON_A_BOARD.search(gpu.product or ""):
            return _CUT_OFF
        return _ALONE

    async def _copy(self, source: Gpu, target: Gpu) -> ProbeResult:
        result = ProbeResult(test=Test.NVLINK, subject=(source.name, target.name))
        try:
            self._refuse_stuck(source, target)
            return replace(result, gbps=(await self._meter.ask(Copy(source.id, target.id))).gbps)
        except Blocked as error:
            return self._failed(result, error, source, target)

    async def gpudirect(
        self, ports: Sequence[NicPort], sysfs: Path, seconds: float
    ) -> AsyncIterator[ProbeResult]:
        """Measures RDMA writes in each GPU's memory, with each of its near NICs.

        The NIC reads from the GPU's memory and writes back to it, so both ways count.
        """
        for gpu in self._gpus:
            if CONSUMER.search(gpu.product or ""):
                yield blocked(ProbeResult(test=Test.GPUDIRECT, subject=(gpu.name,)), _CONSUMER)
                continue
            for port, near in self._partners(gpu, ports):
                limits = filter(None, [port.limit, pcie_limit(gpu, sysfs)] if near else [])
                subject = gpu.name, port.name
                result = ProbeResult(
                    test=Test.GPUDIRECT, subject=subject, limit=min(limits, default=None)
                )
                try:
                    self._refuse_stuck(gpu)
                    if port.obstacle:
                        raise Blocked(port.obstacle)
                    end = replace(port.open, gpu=gpu.id)
                    yield await _write_to_itself(self._meter, end, seconds, result)
                except Blocked as error:
                    yield self._failed(result, error, gpu)

    def _partners(self, gpu: Gpu, ports: Sequence[NicPort]) -> list[tuple[NicPort, bool]]:
        """Lists the ports to measure a GPU with, and whether each is near.

        They are those under its PCIe switches, or else the nearest one, of which no rate is
        expected.
        """

        def distance(port: NicPort) -> Distance:
            return self._machine.distance(gpu.id, port.nic.id)

        near = [(port, True) for port in ports if distance(port) <= Distance.PXB]
        nearest = sorted(ports, key=lambda port: (port.obstacle is not None, distance(port)))
        return near or [(port, False) for port in nearest[:1]]

    def _refuse_stuck(self, *gpus: Gpu) -> None:
        if any(gpu.id in self._stuck for gpu in gpus):
            reason = "an earlier measurement with this GPU hung or crashed"
            raise Blocked(Obstacle(reason, "Mend that first.", skipped=True))

    def _failed(self, result: ProbeResult, error: Blocked, *gpus: Gpu) -> ProbeResult:
        if isinstance(error, Stuck):
            self._stuck.update(gpu.id for gpu in gpus)
        return blocked(result, error.obstacle)
