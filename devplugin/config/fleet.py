"""Named configs: the entries of one ConfigMap, of which a node label picks one."""

from collections.abc import Iterable, Mapping

import yaml

from devplugin.config.reader import compose
from devplugin.model import InputError
from devplugin.model.errors import unknown

LABEL = "devplugin/config"
DEFAULT = "default"


def _name(key: str) -> str:
    return key.lower().removesuffix(".yaml").removesuffix(".yml").removesuffix(".json")


def pick(keys: Iterable[str], name: str, where: str) -> str:
    """The key of the config called `name`. A ConfigMap's only entry is its default."""
    keys = sorted(keys)
    found = [key for key in keys if _name(key) == _name(name)]
    if not found and name == DEFAULT and len(keys) == 1:
        found = keys
    if len(found) > 1:
        raise InputError(f"{where}: {' and '.join(found)} are both the config {name!r}; keep one")
    if not found:
        message = unknown("config", name, map(_name, keys))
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


def _mapping(node: yaml.Node | None) -> dict[str, yaml.Node]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}
