"""Joins what is known of the GPUs and of the NICs into whole snapshots."""

import asyncio
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from devplugin.hardware.gpu_inventory import GpuInventory
from devplugin.hardware.gpu_watch import GpuWatch
from devplugin.hardware.nic_watch import NicWatch
from devplugin.hardware.settings import HardwareTimeouts, Roots
from devplugin.model import Absence, Machine, NvmlState, Snapshot, Vitals

_DEFAULT_TIMEOUTS = HardwareTimeouts()


class Monitor:
    """Watches the node's GPUs and NICs, and publishes a snapshot at each change.

    `known` and `vitals` are from an earlier run, and stand until NVML answers.
    """

    def __init__(
        self,
        roots: Roots,
        known: Machine | None = None,
        timeouts: HardwareTimeouts = _DEFAULT_TIMEOUTS,
        vitals: Mapping[str, Vitals] = {},
    ) -> None:
        self._timeouts = timeouts
        self._changed = asyncio.Event()
        self._machine = known or Machine.build()
        self._built_from: object = None
        self._gpus = GpuWatch(
            roots, GpuInventory(self._machine, vitals), timeouts, self._changed.set
        )
        self._nics = NicWatch(roots, self._machine, timeouts, self._changed.set)

    async def run(self, publish: Callable[[Snapshot], None]) -> None:
        """Publishes until cancelled. Hardware trouble shows in a snapshot, and never raises."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._gpus.run())
            tasks.create_task(self._nics.run())
            last = None
            while True:
                await self._changed.wait()
                self._changed.clear()
                if not (self._gpus.state and self._gpus.ready and self._nics.ready):
                    continue
                if (snapshot := self._snapshot(self._gpus.state)) != last:
                    publish(last := snapshot)
                    await asyncio.sleep(self._timeouts.settle_s)

    async def release(self) -> None:
        """Lets go of NVML, as a GPU reset requires.

        It returns once no process of ours holds NVML: never, if one is stuck in the driver.
        """
        await self._gpus.release()

    def resume(self) -> None:
        """Takes NVML up again after `release`."""
        self._gpus.resume()

    def forget(self, device_id: str) -> None:
        """Drops an absent device for good. Any other ID is ignored."""
        self._gpus.inventory.forget(device_id)
        self._nics.inventory.forget(device_id)
        self._changed.set()

    def accept_nvlinks(self, device_id: str) -> Snapshot:
        """Takes a GPU's active NVLinks for all that it has, and returns the node as it then is."""
        self._gpus.inventory.accept_nvlinks(device_id)
        self._changed.set()
        return self._snapshot(self._gpus.state or NvmlState.UNAVAILABLE)

    def _absent(self) -> dict[str, Absence]:
        return (
            dict.fromkeys(self._gpus.inventory.missing, Absence.MISSING)
            | self._nics.inventory.absent
        )

    def _snapshot(self, nvml: NvmlState) -> Snapshot:
        gpus, nics = self._gpus.inventory, self._nics.inventory
        devices, absent = (*gpus.gpus.values(), *nics.nics.values()), self._absent()
        occupied = {device.pci_address for device in devices if device.id not in absent}
        for device in devices:  # a GPU may have taken a NIC's slot, or a NIC a GPU's
            if device.id in absent and device.pci_address and device.pci_address in occupied:
                self.forget(device.id)

        parts = dict(gpus.gpus), dict(nics.nics), dict(gpus.nvlinks)
        if parts != self._built_from:  # or else snapshots share one Machine, and its caches
            self._built_from = parts
            machine = Machine.build(
                gpus.gpus.values(),
                nics.nics.values(),
                nvlinks=lambda a, b: gpus.nvlinks.get(frozenset((a.id, b.id)), 0),
            )
            if machine != self._machine:
                self._machine = machine
        return Snapshot(
            machine=self._machine,
            rdma_cm=self._nics.rdma_cm,
            nvidia_nodes=self._gpus.nodes,
            gpus_on_bus=self._gpus.gpus_on_bus,
            blind_to_gpus=self._gpus.blind,
            blind_to_nics=self._nics.alarm.blind,
            warnings=(
                *self._gpus.warnings,
                *self._gpus.alarm.warnings,
                *self._nics.warnings,
                *self._nics.alarm.warnings,
            ),
            vitals={**gpus.vitals},
            xids=tuple(self._gpus.xids),
            absent=self._absent(),
            nvml=nvml,
        )


async def discover(roots: Roots, timeouts: HardwareTimeouts = _DEFAULT_TIMEOUTS) -> Snapshot:
    """Returns one snapshot. No other will correct it, so it waits longer than a monitor's first."""
    unhurried = replace(timeouts, first_s=timeouts.start_s, straggler_s=timeouts.call_s)
    snapshots = asyncio.Queue[Snapshot]()
    async with asyncio.TaskGroup() as tasks:
        monitor = tasks.create_task(Monitor(roots, timeouts=unhurried).run(snapshots.put_nowait))
        first = await snapshots.get()
        monitor.cancel()
    return first
