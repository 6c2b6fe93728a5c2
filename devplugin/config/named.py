"""Named configs: the entries of one ConfigMap, of which a node label picks one."""

import re
from collections.abc import Iterable, Mapping

import yaml

from devplugin.config.reader import compose
from devplugin.model import InputError
from devplugin.model.errors import unknown

LABEL = "devplugin/config"
NVIDIA_LABEL = "nvidia.com/device-plugin.config"
DEFAULT = "default"


def config_name(key: str) -> str:
    """The name of the config that a ConfigMap's key or a file holds: `a100.yaml` is `a100`."""
    return key.lower().removesuffix(".yaml").removesuffix(".yml").removesuffix(".json")


def pick(keys: Iterable[str], name: str, where: str) -> str:
    """The key of the config called `name`. A ConfigMap's only entry is its default."""
    keys = sorted(keys)
    found = [key for key in keys if config_name(key) == config_name(name)]
    if not found and name == DEFAULT and len(keys) == 1:
        found = keys
    if len(found) > 1:
        raise InputError(f"{where}: {' and '.join(found)} are both the config {name!r}; keep one")
    if not found:
        message = unknown("config", name, map(config_name, keys))
        raise InputError(f"{where}: {message}; the node label {LABEL} picks one")
    return found[0]


def in_manifest(text: str, source: str) -> Mapping[str, str] | None:
    """The entries, if `text` is a ConfigMap's manifest."""
    if "ConfigMap" not in text:
        return None
    top = _mapping(compose(text, source))
    if "kind" not in top or top["kind"].value != "ConfigMap":
        return None
    entries = {key: node.value for key, node in _mapping(top.get("data")).items()}
    if not entries or not all(isinstance(entry, str) for entry in entries.values()):
        raise InputError(f"{source}: `data` must hold each config as text: `default.yaml: |`")
    return entries


def in_values(text: str, source: str) -> Mapping[str, str] | None:
    """The configs, if `text` is a file of the chart's values."""
    if not re.search(r"(?m)^configs:", text):
        return None
    configs = _mapping(_mapping(compose(text, source)).get("configs"))
    if not configs:
        raise InputError(f"{source}: `configs` must hold each config under its name")
    if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text, yaml.SafeLoader)):
        return {name: yaml.serialize(node) for name, node in configs.items()}
    return {name: _in_place(node, text) for name, node in configs.items()}


def _in_place(node: yaml.Node, text: str) -> str:
    """Returns a node's text alone, on the lines where it stands, so that errors name those."""
    start, end = node.start_mark, node.end_mark
    return "\n" * start.line + " " * start.column + text[start.index : end.index]


def _mapping(node: yaml.Node | None) -> dict[str, yaml.Node]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}
