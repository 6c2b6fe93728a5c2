"""The host's NUMA nodes, from sysfs."""

import re
from pathlib import Path

from devplugin.hardware import sysfs
from devplugin.model import InputError
from devplugin.model.numa import NumaNode, parse_cpu_list

_NODES = "devices/system/node"


def read_numa_nodes(root: Path) -> list[NumaNode]:
    """Lists the NUMA nodes in order of ID. Raises InputError unless each can be read whole."""
    paths = node_folders(root).values()
    nodes = [_node(path, len(paths)) for path in paths]
    if not any(node.cpus for node in nodes):
        raise InputError(f"{root / _NODES}: no NUMA node with a CPU; check --sysfs-root")
    return nodes


def read_node_cpus(root: Path) -> dict[int, frozenset[int]]:
    """The CPUs of each NUMA node that can be read."""
    return {node: cpus_of(path) for node, path in node_folders(root).items()}


def node_folders(root: Path) -> dict[int, Path]:
    """Each NUMA node's sysfs directory, in order of ID."""
    paths = sysfs.entries(root / _NODES)
    return {int(path.name[4:]): path for path in paths if re.fullmatch(r"node[0-9]+", path.name)}


def _node(path: Path, count: int) -> NumaNode:
    distances = sysfs.attribute(path / "distance").split()
    if len(distances) != count or not all(map(str.isdecimal, distances)):
        raise InputError(f"{path / 'distance'}: expected {count} numbers")
    if not (total := re.search(r"MemTotal:\s*(\d+) kB", sysfs.attribute(path / "meminfo"))):
        raise InputError(f"{path / 'meminfo'}: no MemTotal")
    memory = {"memory": int(total[1]) << 10}
    for pool in sysfs.entries(path / "hugepages"):
        if size := re.fullmatch(r"hugepages-([1-9]\d*)kB", pool.name):
            if not (pages := sysfs.attribute(pool / "nr_hugepages")).isdecimal():
                raise InputError(f"{pool / 'nr_hugepages'}: expected a number")
            memory[_hugepages(int(size[1]))] = int(pages) * int(size[1]) << 10
    return NumaNode(
        id=int(path.name.removeprefix("node")),
        cpus=cpus_of(path),
        memory=memory,
        distances=tuple(map(int, distances)),
    )


def cpus_of(path: Path) -> frozenset[int]:
    """Reads the CPUs of the NUMA node whose sysfs directory this is."""
    names = sysfs.names(path)
    if "cpulist" not in names:  # it is the better source, as an offline CPU keeps its link
        return frozenset(int(name[3:]) for name in names if re.fullmatch(r"cpu[0-9]+", name))
    return parse_cpu_list(sysfs.attribute(path / "cpulist"))


def _hugepages(kib: int) -> str:
    """Returns the name of a hugepages resource, which has the size in its largest whole unit."""
    for unit, size in ("Gi", 1 << 20), ("Mi", 1 << 10):
        if kib % size == 0:
            return f"hugepages-{kib // size}{unit}"
    return f"hugepages-{kib}Ki"
