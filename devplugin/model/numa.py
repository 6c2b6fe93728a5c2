"""NUMA nodes, what the kubelet ties to them, and the settings of its topology manager."""

import re
from collections.abc import Mapping, Set
from typing import Literal, NamedTuple

from msgspec import Struct

from devplugin.model.pods import PodName

_MAX_CPUS = 1 << 16


def parse_cpu_list(text: str) -> frozenset[int]:
    """The CPUs in a list such as `0-47,96-143`."""
    spans = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", text)
    return frozenset(
        cpu
        for first, last in spans
        for cpu in range(int(first), min(int(last or first) + 1, _MAX_CPUS))
    )


def cpu_list(cpus: Set[int]) -> str:
    """Spells CPUs as sysfs does, and as `taskset -c` takes them."""
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(f"{a}-{b}" if a < b else f"{a}" for a, b in zip(firsts, lasts, strict=True))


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
