"""Turns the settings of NVIDIA's and Mellanox's device plugins into ours.

`inputs` sorts the files by their content, `gpus` and `mellanox` translate, `named` finds the
default among several configs, and `output` writes the YAML.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from devplugin.config import Config, Gpus, Nics
from devplugin.config.fleet import DEFAULT
from devplugin.model import InputError
from devplugin.model.errors import printable
from devplugin.tools.migrate import gpus, mellanox, named, nvidia, output
from devplugin.tools.migrate.inputs import Inputs
from devplugin.tools.migrate.values import Notes


class Imported(NamedTuple):
    yaml: str
    notes: list[str]
    """What was not carried over as it stood. They also head the YAML, as comments."""


def translate(files: Mapping[str, str]) -> Imported:
    """`files` holds each text by its path. Raises InputError."""
    notes = Notes()
    inputs = Inputs(notes)
    for path, text in files.items():
        inputs.add(path, text)
    if inputs.skipped:
        notes.add("Left out, as holding no settings of either plugin", ", ".join(inputs.skipped))
    sources = ", ".join(files)
    has_nvidia = bool(inputs.nvidia_files or inputs.environment)
    if not has_nvidia and not inputs.mellanox_file:
        raise InputError(f"{sources}: no settings; give NVIDIA's, or Mellanox's config.json")

    base = Config(gpus=Gpus(enabled=False), nics=Nics(enabled=False))
    if inputs.mellanox_file:
        nics = mellanox.nics(inputs.mellanox_file, inputs.mellanox_cdi, notes)
        base = inputs.mellanox_file.build(replace, base, nics=nics)
    else:
        notes.add("nics.enabled", _LEFT_OFF.format("Mellanox", "NICs"))
    if not has_nvidia:
        notes.add("gpus.enabled", _LEFT_OFF.format("NVIDIA", "GPUs"))
        return _imported({DEFAULT: base}, notes)

    configs = {}
    for name, file in named.with_default(inputs.nvidia_files, inputs.environment, notes).items():
        settings = nvidia.in_force(file, inputs.environment, notes)
        offered, health = gpus.offered(settings, notes), gpus.health(settings, notes)
        try:
            configs[name] = replace(base, gpus=offered, health=health)
        except ValueError as error:
            raise InputError(f"{sources}: {error}") from None
    return _imported(configs, notes)


_LEFT_OFF = (
    "false, because the input has no config of {}'s, and another plugin may still serve the "
    "{}. Once none does, remove it."
)


def _imported(configs: Mapping[str, Config], notes: Notes) -> Imported:
    lines = [printable(note) for note in notes]
    return Imported(output.as_yaml(configs, lines), lines)
