"""`devplugin status`: what the running plugin knows."""

from pathlib import Path

import click

from devplugin.cli import options
from devplugin.cli.render.json_text import json_text
from devplugin.daemon.protocol import GetStatus, send


@click.command("status")
@options.state_dir
@options.output
def command(state_dir: Path, output: str) -> None:
    """Show devices, health, holders and the latest decisions."""
    status = send(state_dir, GetStatus()).status
    assert status
    if output == "json":
        click.echo(json_text(status))
    else:
        from devplugin.cli.render import status_report

        status_report.show(status)
