"""`devplugin nvml`: a GPU cannot be reset while any process holds it open, the plugin included."""

from pathlib import Path

import click

from devplugin.cli import options
from devplugin.daemon.protocol import ReleaseNvml, ResumeNvml, send


@click.group("nvml")
def command() -> None:
    """Make the running plugin let go of the GPUs, for a reset."""


@command.command()
@options.flag(
    "--for", "seconds", type=click.IntRange(1, 86400), default=600, help="Then resume; in seconds."
)
@options.state_dir
def release(seconds: int, state_dir: Path) -> None:
    """Close NVML. The GPUs keep their last health until it is resumed."""
    click.echo(send(state_dir, ReleaseNvml(seconds)).message)


@command.command()
@options.state_dir
def resume(state_dir: Path) -> None:
    """Open NVML again."""
    click.echo(send(state_dir, ResumeNvml()).message)
