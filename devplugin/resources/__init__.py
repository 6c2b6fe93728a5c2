"""Which IDs each resource advertises."""

from collections.abc import Collection, Mapping

from devplugin.config import Config
from devplugin.model import Absence, Condition, Snapshot
from devplugin.model.snapshot import IMEX_CHANNEL
from devplugin.resources.gpus import gpu_resources
from devplugin.resources.levels import with_levels
from devplugin.resources.nics import nic_resources
from devplugin.resources.records import (
    ACCOMPANYING,
    AdvertisedDevice,
    AdvertisedId,
    AdvertisedResource,
    Mode,
    Pool,
    Resources,
)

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


def build_resources(
    snapshot: Snapshot,
    config: Config,
    conditions: Mapping[str, Condition] = {},
    *,
    gpus_on_bus: bool = False,
    held: Collection[str] = (),
) -> Resources:
    """`held` has the IDs of PFs and VFs that must not give way to the other side of their link."""
    machine, warnings = with_levels(snapshot.machine, config.affinity_levels)
    gpus = gpu_resources(machine.gpus, config, conditions)
    missing = {device for device, how in snapshot.absent.items() if how is Absence.MISSING}
    nics = nic_resources(machine, config, conditions, gpus_on_bus, missing, held)
    warnings += gpus.warnings + nics.warnings
    warnings += (
        f"health.cordon: {reference!r} is not on this node"
        for reference in config.health.cordon
        if not machine.find(reference)
    )
    if config.gpus.handover.imex and gpus.resources and IMEX_CHANNEL not in snapshot.nvidia_nodes:
        warnings.append(f"gpus.handover.imex: there is no /dev/{IMEX_CHANNEL} to give to pods")
    return Resources(
        machine=machine,
        placeable=gpus.resources | nics.resources,
        pools=nics.pools,
        pool_selections=nics.selections,
        accompanying=nics.accompanying,
        left_out=nics.left_out | gpus.left_out,
        conditions=conditions,
        warnings=tuple(dict.fromkeys((*snapshot.warnings, *warnings))),
    )
