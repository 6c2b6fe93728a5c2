"""`devplugin config`: work on config files, offline."""

import json
from pathlib import Path

import click
import msgspec

from devplugin.cli.inputs import load_config
from devplugin.cli.options import PATH
from devplugin.config import Config


@click.group("config")
def command() -> None:
    """Work on config files, without a node."""


@command.command()
@click.argument("file", type=PATH)
def check(file: Path) -> None:
    """Check FILE as `serve` would. Exits 2 if it would be refused.

    To see which NICs it selects on a machine, run `devplugin topo --config FILE`.
    """
    load_config(file)
    click.echo(f"{file}: ok")


@command.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    click.echo(json.dumps(msgspec.json.schema(Config), indent=2))
