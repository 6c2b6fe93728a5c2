"""Frozen values that every other package shares."""

from devplugin.model.devices import (
    Device,
    Distance,
    DmaFunction,
    Gpu,
    LinkLayer,
    MigInstance,
    Nic,
    Port,
)
from devplugin.model.errors import InputError
from devplugin.model.machine import AffinityLevel, Machine
from devplugin.model.numa import TopologyManager
from devplugin.model.pods import (
    Container,
    ContainerSpec,
    Grants,
    Listing,
    PodName,
    PodSpec,
    Role,
    Specs,
)
from devplugin.model.request import Candidate, Demand, NoFit, Placement, Request
from devplugin.model.snapshot import (
    Absence,
    Condition,
    NvmlState,
    RecoveryAction,
    Snapshot,
    Vitals,
    Xid,
)

__all__ = [
    "Absence",
    "AffinityLevel",
    "Candidate",
    "Condition",
    "Container",
    "ContainerSpec",
    "Demand",
    "Device",
    "Distance",
    "DmaFunction",
    "Gpu",
    "Grants",
    "InputError",
    "LinkLayer",
    "Listing",
    "Machine",
    "MigInstance",
    "Nic",
    "NoFit",
    "NvmlState",
    "Placement",
    "PodName",
    "PodSpec",
    "Port",
    "RecoveryAction",
    "Request",
    "Role",
    "Snapshot",
    "Specs",
    "TopologyManager",
    "Vitals",
    "Xid",
]
