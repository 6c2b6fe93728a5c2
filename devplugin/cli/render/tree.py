"""A machine as a tree, for a terminal."""

from collections.abc import Collection, Iterator

from rich.text import Text

from devplugin.cli.render.hierarchy import Branch, hierarchy
from devplugin.model import Device, Distance, Gpu, LinkLayer, Machine, Nic, Port
from devplugin.model.errors import printable

_TIERS = {
    Distance.PHB: "host bridge (PHB)",
    Distance.PXB: "PCIe switches (PXB)",
    Distance.PIX: "PCIe switch (PIX)",
}
_LAYERS = {LinkLayer.INFINIBAND: "InfiniBand", LinkLayer.ETHERNET: "Ethernet", None: ""}


def tree(machine: Machine, left_out: Collection[str], ascii_only: bool) -> Iterator[Text]:
    name_width = max((len(device.name) for device in machine.devices.values()), default=0)
    tee, bar, corner = ("|- ", "|  ", "`- ") if ascii_only else ("├─ ", "│  ", "└─ ")

    def draw(branch: Branch, indent: str) -> Iterator[Text]:
        for child in branch.children:
            guide, below = (corner, "   ") if child is branch.children[-1] else (tee, bar)
            lead = indent + guide, "dim"
            if isinstance(child, Branch):
                yield Text.assemble(lead, (_TIERS[child.tier], "dim"))
                yield from draw(child, indent + below)
            else:
                yield Text.assemble(lead, _leaf(child, name_width, child.id in left_out))

    for node in hierarchy(machine):
        yield Text(_numa_label(node), "bold")
        yield from draw(node, "")


def _numa_label(node: Branch) -> str:
    label = f"NUMA node {', '.join(map(str, node.numa_nodes)) or 'unknown'}"
    cpus = {device.cpu_affinity for device in node.devices if isinstance(device, Gpu)}
    if len(cpus) == 1 and (shared := cpus.pop()):
        label += f" (CPUs {printable(shared)})"
    return label


def _leaf(device: Device, name_width: int, left_out: bool) -> Text:
    facts = [device.pci_address if device.pci_address != device.name else None]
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
