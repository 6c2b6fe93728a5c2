"""What goes into one Allocate answer, and what comes out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from devplugin.model import Nic
from devplugin.resources import AdvertisedDevice


@dataclass(frozen=True, kw_only=True, slots=True)
class Grant:
    """Devices are in PCI order, so that equal nodes list their rails alike."""

    resource: str
    gpus: Sequence[AdvertisedDevice] = ()
    """One entry for each GPU or MIG instance that this answer opens."""
    nics: Sequence[Nic] = ()
    all_gpus: Sequence[AdvertisedDevice] = ()
    """All the container's, if this answer is the one to list them."""
    all_nics: Sequence[Nic] = ()
    memory_mib: int = 0
    multus: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class DeviceNode:
    container_path: str
    host_path: str
    permissions: str = "rw"


@dataclass(frozen=True, kw_only=True, slots=True)
class Mount:
    container_path: str
    host_path: str


@dataclass(frozen=True, kw_only=True, slots=True)
class ContainerEdits:
    env: Mapping[str, str] = field(default_factory=dict)
    device_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    annotations: Mapping[str, str] = field(default_factory=dict)
    cdi_devices: tuple[str, ...] = ()

    def __or__(self, other: ContainerEdits) -> ContainerEdits:
        return ContainerEdits(
            env={**self.env, **other.env},
            device_nodes=tuple(dict.fromkeys(self.device_nodes + other.device_nodes)),
            mounts=tuple(dict.fromkeys(self.mounts + other.mounts)),
            annotations={**self.annotations, **other.annotations},
            cdi_devices=tuple(dict.fromkeys(self.cdi_devices + other.cdi_devices)),
        )
