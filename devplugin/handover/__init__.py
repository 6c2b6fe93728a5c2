"""What a container receives for the devices that it was granted."""

from collections.abc import Set

from devplugin.config import Config
from devplugin.handover import gpus, nics
from devplugin.handover.records import DeviceNode, Handover, Mount, Parcel
from devplugin.model import Snapshot

__all__ = ["DeviceNode", "Handover", "Mount", "Parcel", "hand_over"]


def hand_over(
    parcel: Parcel, snapshot: Snapshot, config: Config, resolvable: Set[str] = frozenset()
) -> Handover:
    """`resolvable` holds the CDI names that the host has specs for."""
    of_gpus = gpus.hand_over(parcel, snapshot, config.gpus.handover, resolvable)
    return of_gpus | nics.hand_over(parcel, snapshot, config, resolvable)
