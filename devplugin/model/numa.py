"""NUMA nodes, what the kubelet ties to them, and the settings of its topology manager."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from devplugin.model.pods import PodName


class TopologyManager(Struct, frozen=True, kw_only=True):
    """The kubelet's two settings for NUMA alignment."""

    policy: Literal["none", "best-effort", "restricted", "single-numa-node"] = "none"
    scope: Literal["container", "pod"] = "container"


class NumaNode(Struct, frozen=True, kw_only=True):
    """One NUMA node, as sysfs shows it."""

    id: int
    cpus: frozenset[int]
    memory: Mapping[str, int]
    """Bytes, by resource: `memory`, `hugepages-2Mi`."""
    distances: tuple[int, ...]
    """To each node, in the order of their IDs."""


class Block(NamedTuple):
    """Some bytes of memory or huge pages, on some NUMA nodes."""

    resource: str
    size: int
    numa_nodes: tuple[int, ...]


class Unit(NamedTuple):
    """An ID on several NUMA nodes is one of these on each. One on none is left out."""

    resource: str
    id: str
    numa_node: int


class Pinned(Struct, frozen=True, kw_only=True):
    """Resources that the kubelet ties to NUMA nodes."""

    cpus: frozenset[int] = frozenset()
    memory: tuple[Block, ...] = ()
    units: frozenset[Unit] = frozenset()


class Inventory(Struct, frozen=True, kw_only=True):
    """What the kubelet can pin, and what it has pinned for each pod."""

    allocatable: Pinned
    """It has no CPUs under the CPU manager's policy `none`, and likewise no memory."""
    pods: Mapping[PodName, Pinned]
