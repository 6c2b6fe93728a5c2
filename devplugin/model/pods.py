"""What the kubelet and the API server say about pods."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class PodName(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


Grants = Mapping[str, frozenset[str]]
"""Advertised IDs by resource. A resource with none is left out."""

Listing = Mapping[PodName, Mapping[str, Grants]]
"""The kubelet's PodResources list: what each container of each pod holds, by container name."""


class Role(Enum):
    INIT = "init"  # runs to its end first, so later containers reuse its devices
    SIDECAR = "sidecar"  # an init container that keeps running, and keeps its devices
    APP = "app"


@dataclass(frozen=True, kw_only=True, slots=True)
class Container:
    name: str
    role: Role = Role.APP
    wants: Mapping[str, int]
    """Its limits above zero for extended resources."""
    nccl_ib_hca: str | None = None
    """Its own `NCCL_IB_HCA`, where the spec gives a literal value."""


@dataclass(frozen=True, kw_only=True, slots=True)
class PodSpec:
    name: PodName
    uid: str
    containers: tuple[Container, ...]
    """In the order of admission: `initContainers`, then `containers`."""
    awaiting_admission: bool = True
    """Pending, with no `startTime`."""
    finished: bool = False
    """Succeeded or Failed."""
    strategy: str | None = None
    """The annotation `devplugin/strategy`."""
    require: str = ""
    """The annotation `devplugin/require`."""
    wants_devices: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "wants_devices", any(c.wants for c in self.containers))
