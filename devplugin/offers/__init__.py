"""Which IDs each resource advertises."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from devplugin.config import Config, Gpus, NicPool
from devplugin.model import Candidate, Condition, Device, Machine, Snapshot
from devplugin.offers.levels import with_levels
from devplugin.offers.selection import select_nics


@dataclass(frozen=True, kw_only=True, slots=True)
class Entry:
    """One advertised ID: one unit of a candidate."""

    id: str
    candidate_id: str
    device: Device
    healthy: bool
    numa_node: int | None


@dataclass(frozen=True, kw_only=True)
class Offer:
    resource: str
    strategy: str
    entries: Mapping[str, Entry]
    """By ID, in PCI order."""

    @cached_property
    def candidates(self) -> Mapping[str, Candidate]:
        """By candidate ID, as they are when nothing is held."""
        units = Counter(entry.candidate_id for entry in self.entries.values())
        devices = {entry.candidate_id: entry.device for entry in self.entries.values()}
        return {c: Candidate(id=c, device=devices[c], free=n, total=n) for c, n in units.items()}


@dataclass(frozen=True, kw_only=True, slots=True)
class Offers:
    machine: Machine
    """With the config's affinity levels."""
    resources: Mapping[str, Offer]
    """The GPUs' first. A resource with no devices is left out."""
    left_out: Mapping[str, str]
    """Why each device that is not offered is not, by ID."""
    conditions: Mapping[str, Condition]
    """What is wrong with each device that has something wrong, by ID."""
    warnings: tuple[str, ...]

    def names(self, ids: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
        """The names behind advertised IDs, by resource and in PCI order."""
        behind = {r: self.devices({r: ids[r]}) for r in self.resources if r in ids}
        devices = self.machine.devices.values()
        return {r: [d.name for d in devices if d.id in behind[r]] for r in behind}

    def devices(self, ids: Mapping[str, Iterable[str]]) -> frozenset[str]:
        """The devices behind advertised IDs, given by resource. Unknown ones are passed over."""
        return frozenset(
            offer.entries[i].device.id
            for resource, offer in self.resources.items()
            for i in ids.get(resource, ())
            if i in offer.entries
        )


def offer(
    snapshot: Snapshot,
    config: Config,
    conditions: Mapping[str, Condition] = {},
    *,
    gpus_on_bus: bool = False,
) -> Offers:
    machine, level_warnings = with_levels(snapshot.machine, config.affinity_levels)
    left_out, nic_warnings = select_nics(machine, config.nics, gpus_on_bus)
    if not config.gpus.enabled:
        left_out |= {gpu.id: "gpus.enabled is false" for gpu in machine.gpus}
    cordon_warnings = (
        f"health.cordon: {reference!r} is not on this node"
        for reference in config.health.cordon
        if not machine.find(reference)
    )
    resources = {}
    settings: Gpus | NicPool
    for settings, devices in (config.gpus, machine.gpus), (config.nics.pools[0], machine.nics):
        if entries := _whole((d for d in devices if d.id not in left_out), conditions):
            resources[settings.resource] = Offer(
                resource=settings.resource,
                strategy=settings.strategy or config.strategy,
                entries=entries,
            )
    return Offers(
        machine=machine,
        resources=resources,
        left_out=left_out,
        conditions=conditions,
        warnings=(*snapshot.warnings, *level_warnings, *nic_warnings, *cordon_warnings),
    )


def _whole(devices: Iterable[Device], conditions: Mapping[str, Condition]) -> dict[str, Entry]:
    return {
        device.id: Entry(
            id=device.id,
            candidate_id=device.id,
            device=device,
            healthy=device.id not in conditions or conditions[device.id].healthy,
            numa_node=device.numa_node,
        )
        for device in devices
    }
