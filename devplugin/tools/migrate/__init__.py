"""Turns the settings of NVIDIA's, Mellanox's and the SR-IOV device plugin into our config's YAML.

`inputs` finds the settings in the given files, with `processes` and `charts`. `nvidia` works out
which of NVIDIA's are in force, and `gpus` and `nics` translate them.
"""

import re
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import yaml
from msgspec.structs import replace

from devplugin.config import Config, Gpus, Nics, loads
from devplugin.config.named import DEFAULT
from devplugin.config.reader import check_size
from devplugin.model import InputError
from devplugin.model.errors import printable
from devplugin.tools.migrate import nvidia
from devplugin.tools.migrate.gpus import gpus_section, health_section
from devplugin.tools.migrate.inputs import Inputs
from devplugin.tools.migrate.nics import nics_section
from devplugin.tools.migrate.values import Notes, Value

_LEFT_OFF = (
    "false, because the input has no settings of {}, and another plugin may still serve the {}. "
    "Once none does, remove it."
)
_MIG = "needs the chart's `migMonitor: true`. If no GPU is partitioned, remove it instead."
_SOURCE = "the imported config"


class Imported(NamedTuple):
    """What `devplugin config import` prints."""

    yaml: str
    notes: list[str]
    """What was not carried over as it stood. They also head the YAML, as comments."""


def translate(files: Mapping[str, str]) -> Imported:
    """Translates the texts in `files`, which are keyed by path. Raises InputError."""
    notes = Notes()
    inputs = Inputs(notes)
    for path, text in files.items():
        inputs.add(path, text)
    environment = inputs.environment()
    if inputs.skipped:
        notes.add("Left out, as holding no settings of either plugin", ", ".join(inputs.skipped))
    sources, nics = ", ".join(files), nics_section(inputs.nic_plugins, notes)
    has_nvidia = bool(inputs.nvidia_files or environment)
    if not has_nvidia and not nics:
        why = " ".join(notes) or "give NVIDIA's, or a NIC plugin's config.json"
        raise InputError(f"{sources}: no settings; {why}")

    base = Config(gpus=Gpus(enabled=False), nics=Nics(enabled=False))
    if nics:
        base = Value(None, sources).build(replace, base, nics=nics)
    else:
        notes.add("nics.enabled", _LEFT_OFF.format("a NIC plugin", "NICs"))
    if not has_nvidia:
        notes.add("gpus.enabled", _LEFT_OFF.format("NVIDIA's plugin", "GPUs"))
        return _imported({DEFAULT: base}, notes)

    configs = {}
    for name, file in nvidia.with_default(inputs.nvidia_files, environment, notes).items():
        settings = nvidia.in_force(file, environment, notes)
        gpus = gpus_section(settings, notes)
        health = health_section(settings, notes)
        configs[name] = Value(None, sources).build(replace, base, gpus=gpus, health=health)
    if any(config.gpus.mig != "none" for config in configs.values()):
        notes.add("gpus.mig", _MIG)
    return _imported(configs, notes)


def _imported(configs: Mapping[str, Config], notes: Notes) -> Imported:
    lines = [printable(note) for note in notes]
    return Imported(_as_yaml(configs, lines), lines)


def _as_yaml(configs: Mapping[str, Config], notes: list[str]) -> str:
    """Writes one config by itself, or several as the chart's `configs` value.

    The notes must be printable, so that none can end its comment.
    """
    trees = {name: {"version": 1, **_changes(config)} for name, config in configs.items()}
    if configs[DEFAULT].nics.enabled:  # Helm would merge in the chart's `include: [rails]`
        trees[DEFAULT]["nics"] = {"include": [], **trees[DEFAULT]["nics"]}
    for tree in trees.values():
        loads(_dump(tree), _SOURCE)  # for the reader's limits
    comments = "".join(f"{_comment(note)}\n" for note in notes)
    text = comments + _dump({"configs": trees} if len(trees) > 1 else trees[DEFAULT])
    check_size(text, _SOURCE)
    return text


def _comment(note: str) -> str:
    return textwrap.fill(
        note,
        100,
        initial_indent="# - ",
        subsequent_indent="#   ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _changes(value: Any) -> Any:
    """Returns `value` as plain data, without the settings that are at their defaults."""
    if isinstance(value, tuple):
        return [_changes(item) for item in value]
    if not isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    changes = {}
    for field in msgspec.structs.fields(value):
        factory = field.default_factory
        default = field.default if factory is msgspec.NODEFAULT else factory()
        if getattr(value, field.name) != default:
            changes[field.encode_name] = _changes(getattr(value, field.name))
    return changes


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        # Helm reads more as numbers and booleans than PyYAML does: the device 1e17, the name `y`.
        plain = re.fullmatch(r"[A-Za-z/][-\w./]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')

    def represent_items(self, items: list[Any]) -> yaml.Node:
        inline = not any(isinstance(item, dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, inline)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def _dump(tree: object) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, width=100)
