"""Where a device sits: under which PCI bridges, and by which CPUs."""

import re
from dataclasses import dataclass
from pathlib import Path

from devplugin.hardware.sysfs import attribute, entries, target

_HOST_BRIDGE = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")
_FUNCTION = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


@dataclass(frozen=True, kw_only=True, slots=True)
class Place:
    bridges: tuple[str, ...] = ()
    numa_node: int | None = None
    cpus: str | None = None


class PciTree:
    """A function is given as its real directory, whose path spells the way down to it."""

    def __init__(self, sysfs: Path) -> None:
        self.sysfs = sysfs
        self._cpu_nodes = _nearest_cpu_nodes(sysfs / "devices/system/node")

    def function(self, address: str | None) -> Path | None:
        return target(self.sysfs / "bus/pci/devices" / address) if address else None

    def pci_class(self, address: str | None) -> str:
        function = self.function(address)
        return attribute(function / "class") if function else ""

    def place(self, function: Path | None) -> Place:
        if function is None:
            return Place()
        way = function.parent.parts
        return Place(
            bridges=tuple(p for p in way if _HOST_BRIDGE.fullmatch(p) or _FUNCTION.fullmatch(p)),
            numa_node=self._cpu_nodes.get(attribute(function / "numa_node")),
            cpus=attribute(function / "local_cpulist") or None,
        )


def function_of(device: Path | None) -> Path | None:
    """The PCI function that `device` is, or hangs below as virtio nodes and subfunctions do."""
    upwards = (device, *device.parents) if device else ()
    return next((path for path in upwards if _FUNCTION.fullmatch(path.name)), None)


def _nearest_cpu_nodes(directory: Path) -> dict[str, int]:
    """For each value of `numa_node` that can be trusted, the node to report.

    The kubelet cannot align a pod to a node without CPUs, so the nearest with some stands in.
    """
    nodes = {
        int(path.name.removeprefix("node")): path
        for path in entries(directory)
        if re.fullmatch(r"node[0-9]+", path.name)
    }
    with_cpus = {node for node, path in nodes.items() if attribute(path / "cpulist")}
    nearest = {str(node): node for node in with_cpus}
    for node in nodes.keys() - with_cpus:
        row = zip(nodes, attribute(nodes[node] / "distance").split(), strict=False)
        distances = {to: int(far) for to, far in row if to in with_cpus and far.isdecimal()}
        closest = [to for to, far in distances.items() if far == min(distances.values())]
        if len(closest) == 1:
            nearest[str(node)] = closest[0]
    return nearest
