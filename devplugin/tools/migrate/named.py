"""Names NVIDIA's configs, and finds the one that a node without a label got."""

import re

from devplugin.config.fleet import DEFAULT, NVIDIA_LABEL, config_name
from devplugin.model.errors import unknown
from devplugin.tools.migrate.nvidia import Environment
from devplugin.tools.migrate.values import Notes, Value

_LABEL_VALUE = re.compile(r"[a-z0-9]([-\w.]{0,61}[a-z0-9])?", re.ASCII)
_NO_FILE = Value({}, "NVIDIA's defaults")


def with_default(
    files: list[tuple[str, Value]], environment: Environment | None, notes: Notes
) -> dict[str, Value]:
    """There is always a `default`: else the chart's own would take over every GPU and NIC."""
    if environment is None:
        notes.add(
            "NVIDIA's environment",
            "not given, though it overrides the file and decides which config a node without a "
            "label gets. To be sure of both, import the DaemonSet's manifest too.",
        )
    environment = environment or Environment({}, {})
    if (label := environment.get("NODE_LABEL")).text() not in ("", NVIDIA_LABEL):
        notes.add(label, f"{label.text()} is not read; copy each node's value to {NVIDIA_LABEL}.")
    if not files:
        if (path := environment.get("CONFIG_FILE")).text():
            notes.add(path, "that file was not given, so its settings, such as sharing, are lost.")
        return {DEFAULT: _NO_FILE}

    strategies = environment.get("FALLBACK_STRATEGIES").words()
    fallbacks = [word.choice("named", "single", "empty") for word in strategies]
    chosen = environment.get("DEFAULT_CONFIG")
    default = _default(_by_name(files), chosen, fallbacks or ["named", "single"], notes)
    if len(files) == 1 and default is files[0][1]:
        return {DEFAULT: default}
    configs = _by_name(files)
    for name, file in configs.items():
        if not _LABEL_VALUE.fullmatch(name):
            raise file.error(f"no node label can name the config {name!r}; rename it")
    if (displaced := configs.pop(DEFAULT, default)) is not default:
        raise displaced.error(
            f"nodes without a label get {default.source}, but here they get the config named "
            f"{DEFAULT}; rename this one, and relabel its nodes"
        )
    return {DEFAULT: default, **dict(sorted(configs.items()))}


def _by_name(files: list[tuple[str, Value]]) -> dict[str, Value]:
    configs: dict[str, Value] = {}
    for key, file in files:
        if (name := config_name(key)) in configs:
            raise file.error(f"{configs[name].source} is also the config {name!r}; rename one")
        configs[name] = file
    return configs


def _default(configs: dict[str, Value], chosen: Value, fallbacks: list[str], notes: Notes) -> Value:
    only = next(iter(configs.values())) if len(configs) == 1 else None
    if chosen.text():
        if config_name(chosen.text()) not in configs:
            raise chosen.error(unknown("config", chosen.text(), configs))
        return configs[config_name(chosen.text())]
    for fallback in fallbacks:
        if found := {"named": configs.get(DEFAULT), "single": only, "empty": _NO_FILE}[fallback]:
            return found
    notes.add(
        f"configs.{DEFAULT}",
        "the input names no config for nodes without a label, so they get whole GPUs, by "
        "NVIDIA's environment and defaults alone.",
    )
    return _NO_FILE
