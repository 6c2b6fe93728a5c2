"""Turns a series of snapshots into one verdict for each device."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from msgspec import structs

from devplugin.config import Health
from devplugin.health import findings, xids
from devplugin.health.findings import Finding
from devplugin.health.hold_down import HoldDown
from devplugin.health.saved import History, Saved
from devplugin.model import (
    Absence,
    Condition,
    Device,
    Gpu,
    Machine,
    Nic,
    NvmlState,
    Snapshot,
    Vitals,
)


@dataclass(slots=True)
class _Watch:
    """What is remembered of one device, for the life of this process."""

    hold_down: HoldDown = field(default_factory=HoldDown)
    best_rates: dict[int, float] = field(default_factory=dict)
    condition: Condition | None = None


class Tracker:
    def __init__(self, saved: Saved | None, boot_id: str) -> None:
        self._boot_id = boot_id
        if not saved or saved.boot_id != boot_id:
            saved = Saved(version=1, boot_id=boot_id, gpus={})
        self._histories, self._cordoned = dict(saved.gpus), saved.cordoned
        self._watches: dict[str, _Watch] = {}
        self._vitals: Mapping[str, Vitals] = {}
        self._no_driver = False
        self._serial = -1
        self._then: float | None = None

    @property
    def saved(self) -> Saved:
        gpus = {gpu: h for gpu, h in self._histories.items() if h.xids or h.contained}
        vitals = {
            gpu: replace(each, nvlinks=0, most_nvlinks=0)
            for gpu, each in self._vitals.items()
            if any(finding.fault for finding in findings.of_gpu(each, History()))
        }
        return Saved(
            version=1, boot_id=self._boot_id, gpus=gpus, vitals=vitals, cordoned=self._cordoned
        )

    def clear(self, device_id: str) -> None:
        """Forgets a device's faults, hold-down and best rates. A cause still present returns."""
        self._watches.pop(device_id, None)
        if history := self._histories.get(device_id):
            self._histories[device_id] = structs.replace(history, xids={})

    def assess(
        self, snapshot: Snapshot, settings: Health, held: frozenset[str] | None, now: float
    ) -> Mapping[str, Condition]:
        """The devices with something wrong. `held` is what pods hold, or None if unknown."""
        # Time is summed, so that a clock set back does not stretch a hold-down.
        elapsed, self._then = 0 if self._then is None else max(0, now - self._then), now
        machine = snapshot.machine
        self._watches = {each: self._watches.get(each) or _Watch() for each in machine.devices}
        self._take_vitals(snapshot)
        passing = self._take_xids(snapshot, settings, now)
        usual = findings.usual_rates(nic for nic in machine.nics if nic.id not in snapshot.absent)
        cordon = self._pin_cordon(machine, settings)

        for device in machine.devices.values():
            watch, absence = self._watches[device.id], snapshot.absent.get(device.id)
            gone = (
                findings.NO_DRIVER
                if self._no_driver and isinstance(device, Gpu)
                else findings.MISSING
            )
            found = [gone] if absence is Absence.MISSING else []
            if not isinstance(device, Nic):
                vitals = self._vitals.get(device.id, Vitals())
                found += findings.of_gpu(vitals, self._history(device.id))
            elif absence is None:
                best = _raise_best(watch.best_rates, device)
                found += findings.of_nic(
                    device, settings, described=snapshot.described, best=best, usual=usual
                )
            faults = [finding for finding in found if finding.fault]
            if not faults and device.id in passing:  # an event is over as soon as it is seen
                watch.hold_down.step([passing[device.id]], elapsed, settings)
            worst = watch.hold_down.step(faults, elapsed, settings)
            if not worst and absence is Absence.HIDDEN and held is not None:
                worst = None if device.id in held else findings.HIDDEN
            worst = worst or next(iter(found), None)
            if _is_named(device, cordon):
                also = f" (besides, {worst.seen})" if worst else ""
                worst = Finding("cordoned", f"listed in health.cordon{also}", "remove it there")
            watch.condition = _condition(worst, watch.condition, now) if worst else None
        return {each: watch.condition for each, watch in self._watches.items() if watch.condition}

    def _history(self, gpu: str) -> History:
        return self._histories.get(gpu) or History()

    def _pin_cordon(self, machine: Machine, settings: Health) -> set[str]:
        """A GPU's name is NVML's index, which passes to the next GPU when one leaves the list."""
        references = {reference.lower() for reference in settings.cordon}
        ids = {gpu.name.lower(): gpu.id for gpu in machine.gpus} | self._cordoned
        self._cordoned = {name: gpu for name, gpu in ids.items() if name in references}
        return {self._cordoned.get(reference, reference).lower() for reference in references}

    def _take_vitals(self, snapshot: Snapshot) -> None:
        if snapshot.nvml in (NvmlState.UNAVAILABLE, NvmlState.RUNNING):  # the others tell nothing
            self._no_driver = snapshot.nvml is NvmlState.UNAVAILABLE
        self._vitals = snapshot.vitals
        for gpu, vitals in self._vitals.items():
            self._histories[gpu] = self._history(gpu).after(vitals)

    def _take_xids(self, snapshot: Snapshot, settings: Health, now: float) -> dict[str, Finding]:
        """Records the new Xids that last, and returns those that only start a hold-down."""
        passing = {}
        for xid in snapshot.xids:
            if xid.serial <= self._serial:
                continue
            self._serial, history = xid.serial, self._history(xid.gpu)
            action = xids.action(xid.number, settings.xids)
            if action == "hold":
                passing[xid.gpu] = Finding("xid", xids.describe(xid.number), xid=xid.number)
            if action == "reset" and xid.number not in history.xids:
                history = structs.replace(history, xids=history.xids | {xid.number: now})
            if xid.number == xids.CONTAINED_MEMORY_ERROR:
                history = structs.replace(history, contained=True)
            self._histories[xid.gpu] = history
        self._drop_excused(settings)
        return passing

    def _drop_excused(self, settings: Health) -> None:
        """The operator may overrule an Xid later, and a poll may see an error before its Xid 94."""
        for gpu, history in self._histories.items():
            kept = {
                number: since
                for number, since in history.xids.items()
                if xids.action(number, settings.xids) == "reset"
            }
            self._histories[gpu] = structs.replace(history, xids=kept)
        for device, watch in self._watches.items():
            if cause := watch.hold_down.cause:
                ignored = (
                    cause.xid is not None and xids.action(cause.xid, settings.xids) == "ignore"
                )
                memory = cause.reason in ("ecc", "remap_pending")
                if ignored or (memory and self._history(device).contained):
                    watch.hold_down.pardon()


def _raise_best(best: dict[int, float], nic: Nic) -> dict[int, float]:
    for port in nic.ports:
        if port.active:  # a port that is down reports a made-up rate
            best[port.number] = max(best.get(port.number, 0), port.rate_gbps)
    return best


def _is_named(device: Device, references: set[str]) -> bool:
    return not references.isdisjoint((device.id.lower(), device.name.lower(), device.pci_address))


def _condition(finding: Finding, before: Condition | None, now: float) -> Condition:
    healthy, since = not finding.fault, now if finding.since is None else finding.since
    condition = Condition(
        healthy=healthy, reason=finding.reason, detail=finding.detail, since=since
    )
    if before and (before.healthy, before.reason) == (healthy, finding.reason):
        return replace(condition, since=before.since)
    return condition
