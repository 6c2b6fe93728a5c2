"""`devplugin status`, `clear` and `nvml`: the commands that talk to the running plugin."""

from pathlib import Path

import click

from devplugin.cli import options
from devplugin.cli.options import json_text
from devplugin.daemon.protocol import Clear, GetStatus, ReleaseNvml, ResumeNvml, send
from devplugin.model.errors import printable


@click.command("status")
@options.state_dir
@options.output
def status(state_dir: Path, output: str) -> None:
    """Show devices, health, holders and the latest decisions."""
    found = send(state_dir, GetStatus()).status
    assert found
    if output == "json":
        click.echo(json_text(found))
    else:
        from devplugin.cli.render import status_report

        status_report.show(found)


@click.command("clear")
@click.argument("device")
@options.state_dir
def clear(device: str, state_dir: Path) -> None:
    """Forget a device's fault, or an absent device.

    DEVICE is a name, an ID or a PCI address. A cause that is still present returns at once.
    """
    click.echo(printable(send(state_dir, Clear(device)).message))


# A GPU cannot be reset while any process holds it open, the plugin included.
@click.group("nvml")
def nvml() -> None:
    """Make the running plugin let go of the GPUs, for a reset."""


@nvml.command()
@options.flag(
    "--for", "seconds", type=click.IntRange(1, 86400), default=600, help="Then resume; in seconds."
)
@options.state_dir
def release(seconds: int, state_dir: Path) -> None:
    """Close NVML. The GPUs keep their last health until it is resumed."""
    click.echo(send(state_dir, ReleaseNvml(seconds)).message)


@nvml.command()
@options.state_dir
def resume(state_dir: Path) -> None:
    """Open NVML again."""
    click.echo(send(state_dir, ResumeNvml()).message)
