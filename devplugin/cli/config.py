"""`devplugin config`: work on config files, offline."""

import json
from pathlib import Path

import click
import msgspec

from devplugin.cli.options import PATH
from devplugin.config import Config, fleet, loads
from devplugin.host.files import read_folder, read_text
from devplugin.model import InputError
from devplugin.model.errors import printable
from devplugin.strategy.registry import Strategies


@click.group("config")
def command() -> None:
    """Work on config files, without a node."""


@command.command()
@click.argument("file", type=PATH)
def check(file: Path) -> None:
    """Check FILE as `serve` would. Exits 2 if it would be refused.

    FILE may also be a folder of named configs, or a ConfigMap's manifest. To see which
    NICs it selects on a machine, run `devplugin topo --config FILE`.
    """
    entries = read_folder(file) if file.is_dir() else fleet.in_manifest(read_text(file), str(file))
    texts = (
        {str(file): read_text(file)}
        if entries is None
        else {f"{file}/{k}": entries[k] for k in sorted(entries)}
    )
    if not texts:
        raise InputError(f"{file}: this folder holds no config")
    for source, text in texts.items():
        loads(text, source, Strategies)
        click.echo(printable(f"{source}: ok"))


@command.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    click.echo(json.dumps(msgspec.json.schema(Config), indent=2))
