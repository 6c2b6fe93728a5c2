"""`devplugin clear`: the operator's word that a device is repaired, or gone for good."""

from pathlib import Path

import click

from devplugin.cli import options
from devplugin.daemon.protocol import Clear, send
from devplugin.model.errors import printable


@click.command("clear")
@click.argument("device")
@options.state_dir
def command(device: str, state_dir: Path) -> None:
    """Forget a device's fault, or an absent device.

    DEVICE is a name, an ID or a PCI address. A cause that is still present returns at once.
    """
    click.echo(printable(send(state_dir, Clear(device)).message))
