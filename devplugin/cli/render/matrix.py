"""Each device's link to each GPU. NICs get no columns: with dozens of them no screen would do."""

import math
from collections.abc import Iterator

from rich.text import Text

from devplugin.cli.render.lines import hanging
from devplugin.model import Device, Distance, Gpu, Machine
from devplugin.model.errors import printable

_KINDS = {  # each one's style and meaning
    "NV#": ("green", "that many NVLinks"),
    "PIX": ("bold cyan", "one PCIe switch"),
    "PXB": ("cyan", "several PCIe switches"),
    "PHB": ("", "a host bridge"),
    "NODE": ("", "within a NUMA node"),
    "SYS": ("dim", "across NUMA nodes"),
}


def matrix(machine: Machine, width: int) -> Iterator[Text]:
    """In equal blocks of columns, where one block would be wider than `width`."""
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
