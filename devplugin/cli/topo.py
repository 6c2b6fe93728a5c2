"""`devplugin topo`: the machine as the plugin sees it."""

from pathlib import Path

import click

from devplugin.cli import options
from devplugin.cli.inputs import load_config, load_snapshot
from devplugin.formats import topo_json
from devplugin.offers import offer


@click.command("topo")
@options.config
@options.hardware
@options.output
def command(
    config: Path | None,
    topology: str | None,
    sysfs_root: Path,
    dev_root: Path,
    driver_root: Path,
    output: str,
) -> None:
    """Show the GPUs and NICs, and how they are joined.

    The JSON output describes the machine to --topology, on any host.
    """
    settings = load_config(config)
    offers = offer(load_snapshot(topology, sysfs_root, dev_root, driver_root), settings)
    # A machine read from this command's JSON may already carry the config's warnings.
    warnings = list(dict.fromkeys(offers.warnings))
    if output == "json":
        click.echo(topo_json.dump(offers.machine, offers.left_out, warnings))
    else:
        from devplugin.cli.render import machine_report

        machine_report.show(offers.machine, offers.left_out, warnings)
