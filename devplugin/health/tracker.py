"""Turns a series of hardware snapshots into one condition for each device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from devplugin.config import Health
from devplugin.health import findings
from devplugin.health.cordons import Annotation, Cordons
from devplugin.health.findings import NO_DRIVER, GpuHistory, Symptom, describe_xid, xid_action
from devplugin.model import (
    Absence,
    Condition,
    Gpu,
    Machine,
    Nic,
    NvmlState,
    Snapshot,
    Vitals,
)

# How a sound device looks while the node boots.
_COMING_UP = frozenset({"link_down", "port_down", "no_uverbs", "fabric_not_ready"})
_MOST_DOUBLINGS = 32


@dataclass(slots=True)
class _HoldDown:
    """Keeps one device out for a while after its fault clears, and longer each time it relapses."""

    cause: Symptom | None = None
    """The latest fault, until the device is back in service."""
    _came_up: bool = False
    _quiet_seconds: float | None = None
    """Seconds since the fault cleared, or since the device returned. None while the fault lasts."""
    _strikes: int = 0

    def step(self, faults: list[Symptom], elapsed: float, settings: Health) -> Symptom | None:
        """What keeps the device out now, `elapsed` seconds after the last step."""
        if NO_DRIVER in faults:  # no fault of the GPU's, which will come up anew with the driver
            self._came_up = False
            return NO_DRIVER
        if not self._came_up and faults and all(f.reason in _COMING_UP for f in faults):
            return faults[0]
        self._came_up = True
        self._quiet_seconds = 0 if self._quiet_seconds is None else self._quiet_seconds + elapsed
        base = settings.hold_down_seconds
        cap = max(base, settings.max_hold_down_seconds)
        if self.cause is None and cap:
            forgiven, self._quiet_seconds = divmod(self._quiet_seconds, cap)
            self._strikes = max(0, self._strikes - int(forgiven))
        if faults:
            # Only a fault in service is a strike, or one burst of Xids would reach the cap.
            if self.cause is None and self._strikes < _MOST_DOUBLINGS and self._length(base) < cap:
                self._strikes += 1
            self.cause, self._quiet_seconds = faults[0], None
            return self.cause
        if self.cause is None:
            return None
        if self._quiet_seconds < (length := min(self._length(base), cap)):
            return replace(self.cause, cure=f"that is over, and it returns after {length:g} s")
        self.cause, self._quiet_seconds = None, 0
        return None

    def pardon(self) -> None:
        """Takes back the latest fault, which has turned out to be none."""
        self.cause, self._strikes = None, max(0, self._strikes - 1)

    def _length(self, base: float) -> float:
        return base * 2.0 ** (self._strikes - 1)


class LastSeen(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """What it takes, besides the machine, to offer the devices before the hardware answers."""

    conditions: dict[str, Condition] = {}
    absent: dict[str, Absence] = {}
    rdma_cm: bool = False
    nvidia_nodes: frozenset[str] = frozenset()
    gpus_on_bus: bool = False

    def snapshot(self, machine: Machine) -> Snapshot:
        return Snapshot(
            machine=machine,
            remembered=True,
            absent=self.absent,
            rdma_cm=self.rdma_cm,
            nvidia_nodes=self.nvidia_nodes,
            gpus_on_bus=self.gpus_on_bus,
            nvml=NvmlState.STALLED,
        )


class Saved(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """The health that is stored across restarts, because polling would find it late or never."""

    version: Literal[1]
    boot_id: str
    gpus: dict[str, GpuHistory]
    """By ID."""
    vitals: dict[str, Vitals] = {}
    """The last readings of the GPUs whose readings show a fault, by ID."""
    cordoned: dict[str, str] = {}
    """The ID that each cordoned GPU's name first stood for."""
    annotated: dict[str, Annotation] = {}
    """The Node's cordons as last seen. These alone outlive a reboot."""
    last_seen: LastSeen | None = None
    """None for a described machine."""


@dataclass(slots=True)
class _Tracked:
    """What is remembered of one device, for the life of this process."""

    hold_down: _HoldDown = field(default_factory=_HoldDown)
    best_rates: dict[int, float] = field(default_factory=dict)
    condition: Condition | None = None


class Tracker:
    """Decides which devices are unhealthy or degraded. Call `assess` with each new snapshot.

    `saved` is an earlier process's. Its faults count only if the node has not rebooted since.
    """

    def __init__(self, saved: Saved | None, boot_id: str) -> None:
        self._boot_id = boot_id
        annotated = saved.annotated if saved else {}
        if not saved or saved.boot_id != boot_id:
            saved = Saved(version=1, boot_id=boot_id, gpus={})
        self.cordons = Cordons(annotated, saved.cordoned)
        self._histories, self._last_seen = dict(saved.gpus), saved.last_seen
        self._inherited = {gpu for gpu, each in saved.vitals.items() if not _shows_fault(each)}
        """The GPUs that a stricter, older release took out. They stay out until NVML answers."""
        self._tracked: dict[str, _Tracked] = {}
        self._vitals: Mapping[str, Vitals] = {}
        self._no_driver = False
        self._serial = -1
        self._then: float | None = None

    @property
    def saved(self) -> Saved:
        """What to store for the next process."""
        gpus = {gpu: h for gpu, h in self._histories.items() if h.xids or h.contained}
        vitals = {
            gpu: replace(each, nvlinks=0, most_nvlinks=0)
            for gpu, each in self._vitals.items()
            if _shows_fault(each)
        }
        return Saved(
            version=1,
            boot_id=self._boot_id,
            gpus=gpus,
            vitals=vitals,
            cordoned=self.cordons.pinned,
            annotated=self.cordons.annotated,
            last_seen=self._last_seen,
        )

    def clear(self, device_id: str) -> None:
        """Forgets a device's faults, hold-down and best rates. A cause still present returns."""
        self._tracked.pop(device_id, None)
        if history := self._histories.get(device_id):
            self._histories[device_id] = replace(history, xids={})

    def assess(
        self, snapshot: Snapshot, settings: Health, held: frozenset[str] | None, now: float
    ) -> Mapping[str, Condition]:
        """The devices with something wrong. `held` is what pods hold, or None if unknown."""
        if snapshot.remembered:  # it has no readings to judge
            cordoned = self.cordons.resolve(snapshot.machine, settings).items()
            before = (
                self._last_seen.conditions if self._last_seen and not snapshot.described else {}
            )
            return before | {each: _condition(why, before.get(each), now) for each, why in cordoned}
        conditions = self._judge(snapshot, settings, held, now)
        seen = LastSeen(
            conditions=conditions,
            absent=dict(snapshot.absent),
            rdma_cm=snapshot.rdma_cm,
            nvidia_nodes=snapshot.nvidia_nodes,
            gpus_on_bus=snapshot.gpus_on_bus,
        )
        self._last_seen = None if snapshot.described else seen
        return conditions

    def _judge(
        self, snapshot: Snapshot, settings: Health, held: frozenset[str] | None, now: float
    ) -> dict[str, Condition]:
        # Time is summed, so that a clock set back does not stretch a hold-down.
        elapsed = 0 if self._then is None else max(0, now - self._then)
        self._then = now
        machine = snapshot.machine
        self._tracked = {each: self._tracked.get(each) or _Tracked() for each in machine.devices}
        self._take_vitals(snapshot)
        passing = self._take_xids(snapshot, settings, now)
        usual = findings.usual_rates(nic for nic in machine.nics if nic.id not in snapshot.absent)
        cordons = self.cordons.resolve(machine, settings)

        for device in machine.devices.values():
            tracked, absence = self._tracked[device.id], snapshot.absent.get(device.id)
            found = []
            if absence is Absence.MISSING:
                driver_is_down = self._no_driver and isinstance(device, Gpu)
                found.append(NO_DRIVER if driver_is_down else findings.MISSING)
            if not isinstance(device, Nic):
                found += self._of_gpu(device.id, settings)
            elif absence is None:
                best = _raise_best(tracked.best_rates, device)
                found += findings.of_nic(
                    device, settings, described=snapshot.described, best=best, usual=usual
                )
            found = [finding for finding in found if finding.reason not in settings.ignore]
            faults = [finding for finding in found if finding.fault]
            if not faults and device.id in passing:  # an event is over as soon as it is seen
                tracked.hold_down.step([passing[device.id]], elapsed, settings)
            worst = tracked.hold_down.step(faults, elapsed, settings)
            if not worst and absence is Absence.HIDDEN and held is not None:
                worst = None if device.id in held else findings.HIDDEN
            worst = worst or next(iter(found), None)
            if cordon := cordons.get(device.id):
                also = f" (besides, {worst.seen})" if worst else ""
                worst = replace(cordon, seen=cordon.seen + also)
            tracked.condition = _condition(worst, tracked.condition, now) if worst else None
        return {
            each: tracked.condition for each, tracked in self._tracked.items() if tracked.condition
        }

    def _of_gpu(self, gpu: str, settings: Health) -> list[Symptom]:
        vitals = self._vitals.get(gpu, Vitals())
        if "unresponsive" in settings.ignore:  # then its last readings stand
            vitals = replace(vitals, error=None)
        found = findings.of_gpu(vitals, self._history(gpu))
        return [replace(each, fault=True) if gpu in self._inherited else each for each in found]

    def _history(self, gpu: str) -> GpuHistory:
        return self._histories.get(gpu) or GpuHistory()

    def _take_vitals(self, snapshot: Snapshot) -> None:
        if snapshot.nvml in (NvmlState.UNAVAILABLE, NvmlState.RUNNING):  # the others tell nothing
            self._no_driver = snapshot.nvml is NvmlState.UNAVAILABLE
            self._inherited.clear()
        self._vitals = snapshot.vitals
        for gpu, vitals in self._vitals.items():
            self._histories[gpu] = self._history(gpu).after(vitals)

    def _take_xids(self, snapshot: Snapshot, settings: Health, now: float) -> dict[str, Symptom]:
        """Records the new Xids that last, and returns those that only start a hold-down."""
        passing = {}
        for xid in snapshot.xids:
            if xid.serial <= self._serial:
                continue
            self._serial, history = xid.serial, self._history(xid.gpu)
            action = xid_action(xid.number, settings.xids)
            if action == "hold" and "xid" not in settings.ignore:
                passing[xid.gpu] = Symptom("xid", describe_xid(xid.number), xid=xid.number)
            if action == "reset" and xid.number not in history.xids:
                history = replace(history, xids=history.xids | {xid.number: now})
            if xid.number == findings.CONTAINED_MEMORY_ERROR:
                history = replace(history, contained=True)
            self._histories[xid.gpu] = history
        self._drop_excused(settings)
        return passing

    def _drop_excused(self, settings: Health) -> None:
        """Ends the faults that no longer count.

        The operator may overrule an Xid or a check, and a poll may see an error before its Xid 94.
        """
        for gpu, history in self._histories.items():
            kept = {
                number: since
                for number, since in history.xids.items()
                if xid_action(number, settings.xids) == "reset"
            }
            self._histories[gpu] = replace(history, xids=kept)
        for device, tracked in self._tracked.items():
            if cause := tracked.hold_down.cause:
                ignored = cause.xid is not None and xid_action(cause.xid, settings.xids) == "ignore"
                contained = cause.reason == "ecc" and self._history(device).contained
                if ignored or contained or cause.reason in settings.ignore:
                    tracked.hold_down.pardon()


def _shows_fault(vitals: Vitals) -> bool:
    return any(finding.fault for finding in findings.of_gpu(vitals, GpuHistory()))


def _raise_best(best: dict[int, float], nic: Nic) -> dict[int, float]:
    """Records the highest rate seen on each port in `best`, and returns it."""
    for port in nic.ports:
        if port.active:  # a port that is down reports a made-up rate
            best[port.number] = max(best.get(port.number, 0), port.rate_gbps)
    return best


def _condition(finding: Symptom, before: Condition | None, now: float) -> Condition:
    healthy = not finding.fault
    since = now if finding.since is None else finding.since
    condition = Condition(
        healthy=healthy, reason=finding.reason, detail=finding.detail, since=since
    )
    if before and (before.healthy, before.reason) == (healthy, finding.reason):
        return replace(condition, since=before.since)
    return condition
