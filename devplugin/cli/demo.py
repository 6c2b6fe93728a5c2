"""`devplugin demo`: the main job, with no cluster and no GPU."""

import asyncio
import random
import time
from collections.abc import Sequence
from pathlib import Path

import click
from click.core import ParameterSource
from msgspec.structs import replace
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from devplugin.cli.inputs import described, load_config
from devplugin.cli.options import PATH, flag
from devplugin.cli.render import counted, hanging
from devplugin.cli.render.verdict import NEAR_NICS, report
from devplugin.config import Config, Nics
from devplugin.health import Tracker
from devplugin.model import Machine
from devplugin.model.errors import printable
from devplugin.model.quality import Quality
from devplugin.resources import build_resources
from devplugin.strategy.registry import Strategies
from devplugin.tools.simulator.churn import Offer, play, stream
from devplugin.tools.simulator.demo import DemoPod, placements, workload

CHART_CONFIG = Config(nics=Nics(include=("rails",)))
_BASELINE = "first-fit"


@click.command("demo")
@flag("--topology", metavar="FILE|NAME", default="hgx-h100", help="The machine.")
@flag(
    "--strategy",
    type=click.Choice(list(Strategies(Config())), case_sensitive=False),
    default="topology",
    help=f"To show beside {_BASELINE}, in place of the config's.",
)
@flag("--config", type=PATH, help="A YAML config. Without it, the chart's: only the GPUs' rails.")
@click.pass_context
def command(context: click.Context, topology: str, strategy: str, config: Path | None) -> None:
    """Place pods on a simulated node, and say whether it gains from devplugin."""
    snapshot, settings = described(topology), load_config(config) if config else CHART_CONFIG
    if context.get_parameter_source("strategy") is not ParameterSource.DEFAULT:
        settings = _with_strategy(settings, strategy)
    conditions = Tracker(None, "").assess(snapshot, settings.health, None, time.time())
    offer = Offer.of(build_resources(snapshot, settings, conditions))

    console, machine = Console(highlight=False, markup=False, emoji=False), offer.machine
    has = f"{counted(len(machine.gpus), 'GPU')} and {counted(len(machine.nics), 'RDMA NIC')}"
    shared_out = " and ".join(f"{n} {name}" for name, n in offer.wants(*offer.size).items())
    console.print(f"{printable(topology)}: {has}. The pods here share out {shared_out or 'none'}.")
    for warning in offer.resources.warnings:
        console.print(*hanging("Warning: ", warning, console.width), sep="\n", style="yellow")
    if pods := workload(*offer.size):
        console.print("\nThe real plugin and a simulated kubelet admit these pods in turn.")
        console.print(_admissions(topology, settings, offer, pods))
    rng = random.Random(1)
    totals = play(offer, Strategies(settings), list(stream(offer.size, rng)), rng)
    for part in report(offer, totals):
        console.print(part)


def _with_strategy(config: Config, strategy: str) -> Config:
    """The config with one strategy for every resource."""
    gpu_pools = tuple(replace(pool, strategy=None) for pool in config.gpus.pools)
    nic_pools = tuple(replace(pool, strategy=None) for pool in config.nics.pools)
    gpus = replace(config.gpus, strategy=None, pools=gpu_pools)
    return replace(config, strategy=strategy, gpus=gpus, nics=replace(config.nics, pools=nic_pools))


def _admissions(topology: str, config: Config, offer: Offer, pods: Sequence[DemoPod]) -> Table:
    """What each pod gets under the config, and under first-fit."""
    machine, strategy = offer.machine, offer.resources.placeable[offer.gpus or offer.nics].strategy
    limits = {pod.name: offer.wants(pod.gpus, pod.nics) for pod in pods}

    async def both() -> Sequence[list[list[str]]]:
        configs = config, _with_strategy(config, _BASELINE)
        return await asyncio.gather(*(placements(topology, each, limits) for each in configs))

    columns = asyncio.run(both())
    table = Table(
        "Pod",
        printable(strategy),
        _BASELINE,
        box=box.SIMPLE_HEAD,
        leading=1,
        show_footer=True,
    )
    for pod, *placed in zip(pods, *columns, strict=True):
        asks = f"{pod.name}\n{counted(pod.gpus, 'GPU')}, {counted(pod.nics, 'NIC')}"
        table.add_row(asks, *(_cell(machine, pod, ids) for ids in placed))
    table.columns[0].footer = "\n".join(_totals(machine, pods, columns[0]))
    for column, placed in zip(table.columns[1:], columns, strict=True):
        column.footer = "\n".join(_totals(machine, pods, placed).values())
    return table


def _totals(machine: Machine, pods: Sequence[DemoPod], placed: list[list[str]]) -> dict[str, str]:
    qualities = [Quality.of(machine, ids) for ids in placed]
    pairs, possible = sum(q.gpudirect_pairs for q in qualities), sum(pod.pairs for pod in pods)
    totals = {"GPUDirect pairs": f"{pairs} of {possible}"}
    if (nics := sum(pod.nics for pod in pods if pod.gpus)) > possible:
        totals[NEAR_NICS] = f"{sum(q.near_nics for q in qualities)} of {nics}"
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
        verdict(f"{NEAR_NICS} {quality.near_nics}/{pod.nics}", quality.near_nics == pod.nics)
    return cell
