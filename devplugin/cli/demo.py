"""`devplugin demo`: the main job, with no cluster and no GPU."""

import asyncio
from collections.abc import Sequence

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from devplugin.cli.inputs import described
from devplugin.cli.options import flag
from devplugin.cli.render import counted
from devplugin.config import Config
from devplugin.model import Gpu, Machine
from devplugin.model.devices import count_links
from devplugin.model.errors import printable
from devplugin.model.quality import Quality
from devplugin.resources import build_resources
from devplugin.strategy.registry import Strategies
from devplugin.tools.simulator.demo import DemoPod, placements, workload

_BASELINE = "first-fit"
_NEAR_NICS = "NICs on a GPU's switch"


@click.command("demo")
@flag("--topology", metavar="FILE|NAME", default="hgx-h100", help="The machine.")
@flag(
    "--strategy",
    type=click.Choice(list(Strategies(Config())), case_sensitive=False),
    default="topology",
    help=f"To show beside {_BASELINE}.",
)
def command(topology: str, strategy: str) -> None:
    """Admit a few pods with the real server and a simulated kubelet."""
    snapshot = described(topology)
    machine, offered = snapshot.machine, build_resources(snapshot, Config()).placeable.values()
    usable = {entry.device for each in offered for entry in each.entries.values() if entry.healthy}
    gpus = sum(isinstance(device, Gpu) for device in usable)
    pods = workload(gpus, count_links(usable))

    async def both() -> Sequence[list[list[str]]]:
        return await asyncio.gather(*(placements(topology, s, pods) for s in (strategy, _BASELINE)))

    columns = asyncio.run(both())
    table = Table("Pod", strategy, _BASELINE, box=box.SIMPLE_HEAD, leading=1, show_footer=True)
    for pod, *placed in zip(pods, *columns, strict=True):
        asks = f"{pod.name}\n{counted(pod.gpus, 'GPU')}, {counted(pod.nics, 'NIC')}"
        table.add_row(asks, *(_cell(machine, pod, ids) for ids in placed))
    table.columns[0].footer = "\n".join(_totals(machine, pods, columns[0]))
    for column, placed in zip(table.columns[1:], columns, strict=True):
        column.footer = "\n".join(_totals(machine, pods, placed).values())
    console = Console(highlight=False)
    size = f"{counted(len(machine.gpus), 'GPU')} and {counted(len(machine.nics), 'RDMA NIC')}"
    console.print(Text(f"{printable(topology)}: {size}. The pods arrive in this order."))
    console.print(table)


def _totals(machine: Machine, pods: Sequence[DemoPod], placed: list[list[str]]) -> dict[str, str]:
    qualities = [Quality.of(machine, ids) for ids in placed]
    pairs, possible = sum(q.gpudirect_pairs for q in qualities), sum(pod.pairs for pod in pods)
    totals = {"GPUDirect pairs": f"{pairs} of {possible}"}
    if (nics := sum(pod.nics for pod in pods if pod.gpus)) > possible:
        totals[_NEAR_NICS] = f"{sum(q.near_nics for q in qualities)} of {nics}"
    return totals


def _cell(machine: Machine, pod: DemoPod, ids: list[str]) -> Text:
    quality, names = Quality.of(machine, ids), [machine.devices[device].name for device in ids]
    cell = Text(
        "\n".join(" ".join(part) for part in (names[: pod.gpus], names[pod.gpus :]) if part)
    )

    def verdict(text: str, good: bool) -> None:
        cell.append(f"\n{text}", "green" if good else "yellow")

    if pairs := pod.gpus * (pod.gpus - 1) // 2:
        verdict(f"NVLink pairs {quality.nvlink_pairs}/{pairs}", quality.nvlink_pairs == pairs)
        verdict(counted(quality.numa_nodes, "NUMA node"), quality.numa_nodes == 1)
    if pod.pairs:
        pairs = quality.gpudirect_pairs
        verdict(f"GPUDirect pairs {pairs}/{pod.pairs}", pairs == pod.pairs)
    if pod.nics > pod.gpus > 0:
        verdict(f"{_NEAR_NICS} {quality.near_nics}/{pod.nics}", quality.near_nics == pod.nics)
    return cell
