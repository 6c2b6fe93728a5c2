"""A machine as a tree. It is drawn from distances, since a pasted machine names no bridges."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from devplugin.model import Device, Distance, Gpu, LinkLayer, Machine, Nic, Port
from devplugin.model.errors import printable
from devplugin.model.machine import components

_TIERS = {
    Distance.PHB: "host bridge (PHB)",
    Distance.PXB: "PCIe switches (PXB)",
    Distance.PIX: "PCIe switch (PIX)",
}
_LAYERS = {LinkLayer.INFINIBAND: "InfiniBand", LinkLayer.ETHERNET: "Ethernet", None: ""}


@dataclass(frozen=True)
class _Branch:
    label: Text
    children: Sequence[_Branch] = ()


def tree(machine: Machine, left_out: Collection[str], ascii_only: bool) -> Iterator[Text]:
    name_width = max((len(device.name) for device in machine.devices.values()), default=0)

    def branches(ids: list[str], tiers: list[Distance]) -> list[_Branch]:
        if not tiers:
            return [_Branch(_leaf(machine.devices[id], name_width, id in left_out)) for id in ids]
        tier, *nearer = tiers
        found = []
        for group in components(ids, lambda a, b: machine.distance(a, b) <= tier):
            children = branches([id for id in ids if id in group], nearer)
            # A tier that parts nothing cannot be seen in the distances, and may not exist.
            found += [_Branch(Text(_TIERS[tier], "dim"), children)] if children[1:] else children
        return found

    guides = ("|- ", "|  ", "`- ") if ascii_only else ("├─ ", "│  ", "└─ ")
    for devices in _numa_groups(machine):
        yield Text(_numa_label(devices), "bold")
        yield from _draw(branches([device.id for device in devices], list(_TIERS)), "", guides)


def _numa_groups(machine: Machine) -> list[list[Device]]:
    def together(a: str, b: str) -> bool:
        ours, theirs = machine.devices[a].numa_node, machine.devices[b].numa_node
        if ours is None or theirs is None:
            return machine.distance(a, b) <= Distance.NODE
        return ours == theirs

    groups = [
        [device for id, device in machine.devices.items() if id in group]
        for group in components(list(machine.devices), together)
    ]
    return sorted(groups, key=lambda devices: (not _nodes(devices), _nodes(devices)))


def _nodes(devices: list[Device]) -> list[int]:
    return sorted({device.numa_node for device in devices if device.numa_node is not None})


def _numa_label(devices: list[Device]) -> str:
    label = f"NUMA node {', '.join(map(str, _nodes(devices))) or 'unknown'}"
    cpus = {device.cpu_affinity for device in devices if isinstance(device, Gpu)}
    if len(cpus) == 1 and (shared := cpus.pop()):
        label += f" (CPUs {printable(shared)})"
    return label


def _draw(branches: Sequence[_Branch], indent: str, guides: tuple[str, str, str]) -> Iterator[Text]:
    tee, bar, corner = guides
    for branch in branches:
        guide, below = (corner, "   ") if branch is branches[-1] else (tee, bar)
        yield Text.assemble((indent + guide, "dim"), branch.label)
        yield from _draw(branch.children, indent + below, guides)


def _leaf(device: Device, name_width: int, left_out: bool) -> Text:
    facts = [device.pci_address]
    if isinstance(device, Gpu):
        facts += [
            device.product,
            f"{device.memory_mib / 1024:.0f} GiB" if device.memory_mib else "",
        ]
    elif isinstance(device, Nic):
        facts += [", ".join(dict.fromkeys(map(_port, device.ports))), ",".join(device.netdevs)]
    colour = "green" if isinstance(device, Gpu) else "cyan"
    parts = [Text(printable(device.name).ljust(name_width), colour)]
    parts += [Text(printable(fact)) for fact in facts if fact]
    if left_out:
        parts.append(Text("not offered", "yellow"))
    line = Text("  ").join(parts)
    line.rstrip()
    return line


def _port(port: Port) -> str:
    rate = f"{port.rate_gbps:g} Gb/s" if port.rate_gbps else ""
    return f"{_LAYERS[port.link_layer]} {rate if port.active else port.state}".strip()
