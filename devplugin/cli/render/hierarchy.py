"""What encloses each device. It is read from distances, since a pasted machine names no bridges."""

from __future__ import annotations

from dataclasses import dataclass

from devplugin.model import Device, Distance, Machine
from devplugin.model.machine import components


@dataclass(frozen=True, eq=False)
class Branch:
    tier: Distance
    """The farthest that its devices are apart. NODE makes it a NUMA node."""
    devices: list[Device]
    """All that are below it, at any depth."""
    children: list[Branch | Device]

    @property
    def numa_nodes(self) -> list[int]:
        return sorted({d.numa_node for d in self.devices if d.numa_node is not None})


def hierarchy(machine: Machine) -> list[Branch]:
    """The NUMA nodes in order, the unknown ones last."""

    def together(a: str, b: str) -> bool:
        ours, theirs = machine.devices[a].numa_node, machine.devices[b].numa_node
        if ours is None or theirs is None:
            return machine.distance(a, b) <= Distance.NODE
        return ours == theirs

    def branch(tier: Distance, group: frozenset[str]) -> Branch:
        devices = [device for id, device in machine.devices.items() if id in group]
        if tier is Distance.PIX:
            return Branch(tier, devices, list(devices))
        nearer = Distance(tier - 1)
        children: list[Branch | Device] = []
        for part in components([d.id for d in devices], lambda a, b: distance(a, b) <= nearer):
            child = branch(nearer, part)
            # A tier that parts nothing cannot be seen in the distances, and may not exist.
            children += [child] if child.children[1:] else child.children
        return Branch(tier, devices, children)

    distance = machine.distance
    nodes = [branch(Distance.NODE, group) for group in components(list(machine.devices), together)]
    return sorted(nodes, key=lambda node: (not node.numa_nodes, node.numa_nodes))
