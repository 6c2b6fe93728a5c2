"""What the node advertises: each resource, and the IDs that it lists."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from devplugin.config import Config, Level
from devplugin.model import Absence, AffinityLevel, Condition, Machine, Snapshot
from devplugin.model.snapshot import IMEX_CHANNEL
from devplugin.resources.advertised import (
    ACCOMPANYING,
    AdvertisedDevice,
    AdvertisedId,
    AdvertisedResource,
    Mode,
    Pool,
    Resources,
)
from devplugin.resources.gpus import gpu_resources
from devplugin.resources.nics import nic_resources
from devplugin.resources.rails import Rails

__all__ = [
    "ACCOMPANYING",
    "AdvertisedDevice",
    "AdvertisedId",
    "AdvertisedResource",
    "Mode",
    "Pool",
    "Resources",
    "build_resources",
]

_MANY_IDS = 2000


def build_resources(
    snapshot: Snapshot,
    config: Config,
    conditions: Mapping[str, Condition] = {},
    *,
    gpus_on_bus: bool = False,
    held: Collection[str] = (),
) -> Resources:
    """The resources that this config makes of this machine, with these conditions.

    `held` has the IDs of PFs and VFs that must not give way to the other side of their link.
    """
    machine, warnings = with_levels(snapshot.machine, config.affinity_levels)
    gpus = gpu_resources(machine, config, conditions)
    missing = {device for device, how in snapshot.absent.items() if how is Absence.MISSING}
    rails = Rails(machine, gpus.hidden, gpus_on_bus)
    nics = nic_resources(machine, config, conditions, rails, missing, held)
    warnings += gpus.warnings + nics.warnings
    warnings += (
        f"health.cordon: {reference!r} is not on this node"
        for reference in config.health.cordon
        if not machine.find(reference)
    )
    if config.gpus.handover.imex and gpus.resources and IMEX_CHANNEL not in snapshot.nvidia_nodes:
        warnings.append(f"gpus.handover.imex: there is no /dev/{IMEX_CHANNEL} to give to pods")
    warnings += (
        f"{name} has {len(resource.entries)} IDs; over {_MANY_IDS} make each change of health slow "
        "in kubelets from 1.36, so use fewer shares or a larger unit"
        for name, resource in (gpus.resources | nics.resources | nics.pools).items()
        if len(resource.entries) > _MANY_IDS
    )
    return Resources(
        machine=machine,
        placeable=gpus.resources | nics.resources,
        pools=nics.pools,
        pool_selections=nics.selections,
        accompanying=nics.accompanying,
        left_out=nics.left_out | gpus.left_out,
        hidden=frozenset(gpus.hidden),
        rails=rails.by_position(nics.left_out.keys()),
        conditions=conditions,
        warnings=tuple(dict.fromkeys((*snapshot.warnings, *warnings))),
    )


def with_levels(machine: Machine, wanted: Iterable[str | Level]) -> tuple[Machine, list[str]]:
    """The machine with the config's affinity levels, and warnings.

    One config serves many nodes, so a device that this one lacks is only a warning.
    """
    derived = {level.name: level for level in machine.derived_levels()}
    levels, warnings = [], []
    for level in wanted:
        if isinstance(level, str):
            levels.append(derived[level.lower()])
            continue
        groups, placed = [], set()
        for references in level.groups:
            group = set()
            for reference in references:
                device = machine.find(reference)
                if device is None or device.id in placed:
                    cause = "is not on this node" if device is None else "is in two groups"
                    warnings.append(f"affinity level {level.name!r}: {reference!r} {cause}")
                else:
                    group.add(device.id)
            placed |= group
            groups.append(frozenset(group))
        levels.append(AffinityLevel(name=level.name, groups=tuple(filter(None, groups))))
    if tuple(levels) != machine.levels:
        machine = replace(machine, levels=tuple(levels))
    return machine, warnings
