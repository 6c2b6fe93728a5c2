"""Frozen values that every other package shares."""

from devplugin.model.devices import Device, Gpu, LinkLayer, Nic, Port
from devplugin.model.errors import InputError
from devplugin.model.machine import AffinityLevel, Machine, Snapshot
from devplugin.model.pci import Distance
from devplugin.model.pods import Container, Grants, Listing, PodName, PodSpec, Role
from devplugin.model.request import Candidate, Demand, NoFit, Placement, Request

__all__ = [
    "AffinityLevel",
    "Candidate",
    "Container",
    "Demand",
    "Device",
    "Distance",
    "Gpu",
    "Grants",
    "InputError",
    "LinkLayer",
    "Listing",
    "Machine",
    "Nic",
    "NoFit",
    "Placement",
    "PodName",
    "PodSpec",
    "Port",
    "Request",
    "Role",
    "Snapshot",
]
