"""`devplugin config`: work on config files, offline."""

import json
from collections.abc import Mapping
from pathlib import Path

import click
import msgspec

from devplugin.cli import options
from devplugin.cli.options import PATH
from devplugin.config import Config, loads, named
from devplugin.config.dra import for_dra
from devplugin.model import InputError
from devplugin.model.errors import printable
from devplugin.strategy.registry import Strategies
from devplugin.system.files import read_folder, read_text
from devplugin.tools.migrate import translate


@click.group("config")
def command() -> None:
    """Work on config files, without a node."""


@command.command()
@click.argument("file", type=PATH)
@options.api
def check(file: Path, api: str) -> None:
    """Check FILE as `serve` would. Exits 2 if it would be refused.

    FILE may also be a folder of named configs, a ConfigMap's manifest, or the chart's values.
    To see which NICs it selects on a machine, run `devplugin topo --config FILE`.
    """
    texts = _configs(file)
    if not texts:
        raise InputError(f"{file}: this folder holds no config")
    for source, text in texts.items():
        loads(text, source, lambda config: Strategies(for_dra(config) if api == "dra" else config))
        click.echo(printable(f"{source}: ok"))


def _configs(file: Path) -> dict[str, str]:
    """The text of each config in `file`, by the name that messages give it."""
    if file.is_dir():
        return _within(file, read_folder(file))
    text, source = read_text(file), str(file)
    entries = named.in_manifest(text, source) or named.in_values(text, source)
    return _within(file, entries) if entries else {source: text}


def _within(file: Path, entries: Mapping[str, str]) -> dict[str, str]:
    return {f"{file}/{key}": entries[key] for key in sorted(entries)}


@command.command("import")
@click.argument("files", type=PATH, nargs=-1, required=True, metavar="FILE...")
def import_(files: tuple[Path, ...]) -> None:
    """Print the config that replaces your GPU and NIC plugins.

    Each FILE has settings of NVIDIA's, Mellanox's or the SR-IOV plugin: a config file, KEY=value
    lines, Helm values, or manifests such as a ConfigMap, a DaemonSet, an Operator's policy or a
    Flux release. What cannot be carried over is named on stderr, and in comments.
    """
    imported = translate({str(file): read_text(file) for file in files})
    for note in imported.notes:
        click.echo(f"Note: {note}", err=True)
    click.echo(imported.yaml, nl=False)


@command.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    click.echo(json.dumps(msgspec.json.schema(Config), indent=2))
