"""Writes configs as YAML: one by itself, or several as the chart's `configs` value."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

import msgspec
import yaml

from devplugin.config import Config, loads
from devplugin.config.fleet import DEFAULT
from devplugin.config.reader import check_size

_SOURCE = "the imported config"


def as_yaml(configs: Mapping[str, Config], notes: list[str]) -> str:
    """The notes must be printable, so that none can end its comment."""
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
    """As plain data, without the settings that are at their defaults."""
    if isinstance(value, tuple):
        return [_changes(item) for item in value]
    if not isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    changes = {}
    for field in msgspec.structs.fields(value):
        made = field.default_factory
        if getattr(value, field.name) != (field.default if made is msgspec.NODEFAULT else made()):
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
