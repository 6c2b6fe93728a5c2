"""Reads the topology manager's settings from the kubelet's own config file."""

import typing
from pathlib import Path

from yaml import MappingNode

from devplugin.config.reader import MAX_CHARACTERS, compose
from devplugin.model import InputError, TopologyManager
from devplugin.model.errors import unknown
from devplugin.system.files import read_text

CHOICES = {
    name: typing.get_args(hint) for name, hint in typing.get_type_hints(TopologyManager).items()
}


def read_topology_manager(path: Path) -> dict[str, str]:
    """The fields of `TopologyManager` that the file sets. It may be YAML or JSON."""
    text = read_text(path)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path}: larger than the limit of {MAX_CHARACTERS // 1024} KiB")
    text = text.replace("\t", "  ").replace("\N{NO-BREAK SPACE}", " ")
    root = compose(text, str(path)) if text.strip() else None
    pairs = root.value if isinstance(root, MappingNode) else ()
    values = {key.value.lower(): value for key, value in pairs if isinstance(key.value, str)}
    # The kubelet's kubeconfig is often beside it, and would read as "the defaults".
    if "kind" not in values or str(values["kind"].value).lower() != "kubeletconfiguration":
        raise InputError(f"{path}: it lacks `kind: KubeletConfiguration`")
    found = {}
    for name, choices in CHOICES.items():
        if (node := values.get(f"topologymanager{name}")) is None:
            continue
        value = node.value.strip().lower() if isinstance(node.value, str) else "..."
        if value in choices:
            found[name] = value
        elif value not in ("", "null", "~"):
            place = f"{path}: line {node.start_mark.line + 1}"
            raise InputError(f"{place}: {unknown(name, value[:40], choices)}")
    return found
