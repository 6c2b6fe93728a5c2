"""The public face of devplugin: what a filter, a sorter or a binder of your own needs.

These names, and the model types that they reach, keep working from release to release.
"""

from devplugin.model import (
    AffinityLevel,
    Candidate,
    Demand,
    Device,
    Distance,
    DmaFunction,
    Gpu,
    LinkLayer,
    Machine,
    MigInstance,
    Nic,
    NoFit,
    Placement,
    Port,
    Request,
)
from devplugin.strategy.pipeline import Binder, Filter, Sorter, SortKey

__all__ = [
    "AffinityLevel",
    "Binder",
    "Candidate",
    "Demand",
    "Device",
    "Distance",
    "DmaFunction",
    "Filter",
    "Gpu",
    "LinkLayer",
    "Machine",
    "MigInstance",
    "Nic",
    "NoFit",
    "Placement",
    "Port",
    "Request",
    "SortKey",
    "Sorter",
]
