"""What a container receives for the devices that it was granted."""

from collections.abc import Set

from devplugin.config import Config
from devplugin.edits import gpus, locality, nics
from devplugin.edits.grant import Grant, describe_grant
from devplugin.edits.values import ContainerEdits, DeviceNode, Mount
from devplugin.model import Snapshot

__all__ = ["ContainerEdits", "DeviceNode", "Grant", "Mount", "describe_grant", "edits_for"]


def edits_for(
    grant: Grant, snapshot: Snapshot, config: Config, resolvable: Set[str] = frozenset()
) -> ContainerEdits:
    """The edits for one grant. `resolvable` has the CDI names that the host has specs for."""
    of_gpus = gpus.edits_for(grant, snapshot, config.gpus.handover, resolvable)
    of_nics = nics.edits_for(grant, snapshot, config, resolvable)
    return of_gpus | of_nics | locality.edits_for(grant, snapshot)
