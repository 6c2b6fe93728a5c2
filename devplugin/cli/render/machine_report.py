"""What `devplugin topo` prints: the machine as a tree, a matrix of links, and its groups."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from rich.console import Console
from rich.text import Text

from devplugin.cli.render import counted, hanging
from devplugin.cli.render.layout import Branch, hierarchy
from devplugin.model import Device, Distance, Gpu, LinkLayer, Machine, Nic, Port
from devplugin.model.errors import printable
from devplugin.resources import Resources

_TIERS = {
    Distance.PHB: "host bridge (PHB)",
    Distance.PXB: "PCIe switches (PXB)",
    Distance.PIX: "PCIe switch (PIX)",
}
_LAYERS = {LinkLayer.INFINIBAND: "InfiniBand", LinkLayer.ETHERNET: "Ethernet", None: ""}

_KINDS = {  # each one's style and meaning
    "NV#": ("green", "that many NVLinks"),
    "PIX": ("bold cyan", "one PCIe switch"),
    "PXB": ("cyan", "several PCIe switches"),
    "PHB": ("", "a host bridge"),
    "NODE": ("", "within a NUMA node"),
    "SYS": ("dim", "across NUMA nodes"),
}


def show(resources: Resources) -> None:
    machine, left_out, warnings = resources.machine, resources.left_out, resources.warnings
    console = Console()
    width = console.width
    sections: list[tuple[str, Iterable[Text]]] = [
        ("", [Text(f"{counted(len(machine.gpus), 'GPU')}, {counted(len(machine.nics), 'NIC')}")]),
        ("", _tree(machine, left_out, console.options.ascii_only)),
        ("", _matrix(machine, width) if machine.gpus else ()),
        ("Data Direct: a NIC's distances are its DMA function's", _dma_functions(machine, width)),
        ("SR-IOV: a PF and its VFs share one link", _virtual_functions(machine, width)),
        ("Affinity groups, tightest first", _groups(machine, width)),
        ("Rails, as devplugin/rails numbers them", _rails(resources, width)),
        ("Not offered", _reasons(machine, left_out, width)),
        ("Warnings", (line for warning in warnings for line in hanging("  - ", warning, width))),
    ]
    blocks = []
    for title, section in sections:
        if lines := list(section):
            blocks.append(Text("\n").join([Text(title, "bold"), *lines] if title else lines))
    console.print(Text("\n\n").join(blocks), soft_wrap=True)


def _dma_functions(machine: Machine, width: int) -> Iterator[Text]:
    for nic in machine.nics:
        if nic.dma_function:
            yield from hanging("  - ", f"{nic.name}: {nic.dma_function.pci_address}", width)


def _virtual_functions(machine: Machine, width: int) -> Iterator[Text]:
    vfs: dict[str, list[str]] = {}
    for nic in machine.nics:
        if nic.physical_function:
            vfs.setdefault(nic.physical_function, []).append(nic.name)
    for address, names in vfs.items():
        pf = machine.find(address)
        yield from hanging("  - ", f"{pf.name if pf else address}: {' '.join(names)}", width)


def _groups(machine: Machine, width: int) -> Iterator[Text]:
    if not machine.devices:
        return
    for level in machine.levels:
        yield Text(f"  {printable(level.name)}{'' if level.groups else ': none'}")
        for group in level.groups:
            names = (device.name for id, device in machine.devices.items() if id in group)
            yield from hanging("    - ", " ".join(names), width)


def _rails(resources: Resources, width: int) -> Iterator[Text]:
    for position, rail in enumerate(resources.rails):
        names = (device.name for id, device in resources.machine.devices.items() if id in rail)
        yield from hanging(f"  {position}: ", " ".join(names), width)


def _reasons(machine: Machine, left_out: Mapping[str, str], width: int) -> Iterator[Text]:
    names: dict[str, list[str]] = {}
    for id, reason in left_out.items():
        names.setdefault(reason, []).append(machine.devices[id].name)
    for reason, group in names.items():
        yield from hanging("  - ", f"{', '.join(group)}: {reason}", width)


def _tree(machine: Machine, left_out: Collection[str], ascii_only: bool) -> Iterator[Text]:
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


def _matrix(machine: Machine, width: int) -> Iterator[Text]:
    """Each device's link to each GPU, in blocks of columns that fit `width`.

    NICs get no columns: with dozens of them no screen would do.
    """
    devices = machine.devices.values()
    cells = {(d.id, gpu.id): _cell(machine, d, gpu) for d in devices for gpu in machine.gpus}
    margin = max(len(device.name) for device in devices)
    column = 2 + max(map(len, [*cells.values(), *(gpu.name for gpu in machine.gpus)]))
    blocks = math.ceil(len(machine.gpus) / max(1, (width - margin) // column))
    size = math.ceil(len(machine.gpus) / blocks)
    for start in range(0, len(machine.gpus), size):
        gpus = machine.gpus[start : start + size]
        yield Text(" " * margin + "".join(printable(g.name).rjust(column) for g in gpus), "bold")
        for device in devices:
            line = Text(printable(device.name).ljust(margin))
            for gpu in gpus:
                cell = cells[device.id, gpu.id]
                line.append(cell.rjust(column), _KINDS.get(_kind(cell), ("dim", ""))[0])
            yield line
        yield Text()
    shown = set(map(_kind, cells.values()))
    for kind, (_, meaning) in _KINDS.items():
        if kind in shown:
            direct = kind in (Distance.PIX.name, Distance.PXB.name) and machine.nics
            note = ": near enough for GPUDirect RDMA" if direct else ""
            yield from hanging(f"  {kind:6}", meaning + note, width)


def _cell(machine: Machine, device: Device, gpu: Gpu) -> str:
    if device.id == gpu.id:
        return "X"
    links = machine.nvlinks(gpu.id, device.id)
    return f"NV{links}" if links else machine.distance(gpu.id, device.id).name


def _kind(cell: str) -> str:
    return "NV#" if cell.startswith("NV") else cell
