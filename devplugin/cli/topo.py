"""`devplugin topo`: the machine as the plugin sees it."""

from collections.abc import Sequence
from pathlib import Path

import click

from devplugin.cli import options
from devplugin.cli.inputs import find_devices, load_config, load_snapshot
from devplugin.model import InputError
from devplugin.model.errors import printable
from devplugin.resources import build_resources
from devplugin.topology import topo_json


@click.command("topo")
@options.config
@options.hardware
@options.nccl_topology
@options.output_or_picture
@options.flag(
    "--highlight",
    metavar="DEVICE,...",
    multiple=True,
    help="To mark in the SVG: names, IDs or addresses.",
)
def command(
    config: Path | None,
    topology: str | None,
    sysfs_root: Path,
    dev_root: Path,
    driver_root: Path,
    nccl_topology: Path | None,
    output: str,
    highlight: Sequence[str],
) -> None:
    """Show the GPUs and NICs, and how they are joined.

    The JSON output describes the machine to --topology, on any host.
    """
    if highlight and output != "svg":
        raise InputError("--highlight marks devices in a picture; add -o svg")
    settings = load_config(config)
    snapshot = load_snapshot(topology, sysfs_root, dev_root, driver_root, nccl_topology)
    resources = build_resources(snapshot, settings)
    warnings = list(resources.warnings)
    if output == "json":
        click.echo(topo_json.dump(resources.machine, resources.left_out, warnings))
    elif output == "svg":
        from devplugin.cli.render.picture import picture

        marked = find_devices(resources.machine, highlight, "--highlight")
        title = Path(topology).name if topology else ""
        click.echo(
            picture(
                resources.machine,
                highlight=marked,
                left_out=resources.left_out,
                title=title,
                warnings=warnings,
            )
        )
        for warning in warnings:
            click.echo(f"warning: {printable(warning)}", err=True)
    else:
        from devplugin.cli.render import machine_report

        machine_report.show(resources)
