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
        ("Affinity groups, tightest first", _groups(machine, width)),
        ("Not offered", _reasons(machine, left_out, width)),
        ("Warnings", (line for warning in warnings for line in hanging("  - ", warning, width))),
    ]
    blocks = []
    for title, section in sections:
        if lines := list(section):
            blocks.append(Text("\n").join([Text(title, "bold"), *lines] if title else lines))
    console.print(Text("\n\n").join(blocks), soft_wrap=True)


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
