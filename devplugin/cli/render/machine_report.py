"""The sections of `devplugin topo`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.text import Text

from devplugin.cli.render.lines import counted, hanging
from devplugin.cli.render.matrix import matrix
from devplugin.cli.render.tree import tree
from devplugin.model import Machine
from devplugin.model.errors import printable


def show(machine: Machine, left_out: Mapping[str, str], warnings: Sequence[str]) -> None:
    console = Console()
    width = console.width
    sections: list[tuple[str, Iterable[Text]]] = [
        ("", [Text(f"{counted(len(machine.gpus), 'GPU')}, {counted(len(machine.nics), 'NIC')}")]),
        ("", tree(machine, left_out, console.options.ascii_only)),
        ("", matrix(machine, width) if machine.gpus else ()),
        ("Data Direct: a NIC's distances are its DMA function's", _dma_functions(machine, width)),
        ("SR-IOV: a PF and its VFs share one link", _virtual_functions(machine, width)),
        ("Affinity groups, tightest first", _groups(machine, width)),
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


def _reasons(machine: Machine, left_out: Mapping[str, str], width: int) -> Iterator[Text]:
    names: dict[str, list[str]] = {}
    for id, reason in left_out.items():
        names.setdefault(reason, []).append(machine.devices[id].name)
    for reason, group in names.items():
        yield from hanging("  - ", f"{', '.join(group)}: {reason}", width)
