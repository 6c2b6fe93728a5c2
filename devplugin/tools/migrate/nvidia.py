"""The settings of NVIDIA's plugin: their spellings, which wins, and which config a node gets."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from devplugin.config.named import DEFAULT, NVIDIA_LABEL, config_name
from devplugin.model.errors import unknown
from devplugin.tools.migrate.values import Notes, Value

_GFD = "read only by GPU Feature Discovery; keep NVIDIA's config for that."
NO_EFFECT = "NVIDIA's plugin ignores it too; left out."
_NOT_THE_PLUGINS = {"flags.gfd": _GFD, "flags.useNodeFeatureAPI": _GFD, "resources": NO_EFFECT}

_LABEL_VALUE = re.compile(r"[a-z0-9]([-\w.]{0,61}[a-z0-9])?", re.ASCII)
_NO_FILE = Value({}, "NVIDIA's defaults")


class Setting(NamedTuple):
    """One setting of NVIDIA's plugin, as a variable, as a flag and as a key of its config file."""

    variables: str
    """With spaces between aliases, as in `flags`. Of variables, the first that is set wins."""
    flags: str = ""
    key: str = ""
    takes_value: bool = True
    repeats: bool = False

    @property
    def name(self) -> str:
        return self.variables.split()[0]


SETTINGS = (
    Setting("MIG_STRATEGY", "mig-strategy", "flags.migStrategy"),
    Setting("FAIL_ON_INIT_ERROR", "fail-on-init-error", "flags.failOnInitError", False),
    Setting("NVIDIA_DRIVER_ROOT", "driver-root nvidia-driver-root", "flags.nvidiaDriverRoot"),
    Setting("NVIDIA_DEV_ROOT", "dev-root nvidia-dev-root", "flags.nvidiaDevRoot"),
    Setting("MPS_ROOT", "mps-root", "flags.mpsRoot"),
    Setting("GDS_ENABLED", "gds-enabled", "flags.gdsEnabled", False),
    Setting("MOFED_ENABLED", "mofed-enabled", "flags.mofedEnabled", False),
    Setting("GDRCOPY_ENABLED", "gdrcopy-enabled", "flags.gdrcopyEnabled", False),
    Setting(
        "DEVICE_DISCOVERY_STRATEGY", "device-discovery-strategy", "flags.deviceDiscoveryStrategy"
    ),
    Setting("PASS_DEVICE_SPECS", "pass-device-specs", "flags.plugin.passDeviceSpecs", False),
    Setting(
        "DEVICE_LIST_STRATEGY",
        "device-list-strategy",
        "flags.plugin.deviceListStrategy",
        repeats=True,
    ),
    Setting("DEVICE_ID_STRATEGY", "device-id-strategy", "flags.plugin.deviceIDStrategy"),
    Setting("CDI_ANNOTATION_PREFIX", "cdi-annotation-prefix", "flags.plugin.cdiAnnotationPrefix"),
    Setting(
        "NVIDIA_CDI_HOOK_PATH NVIDIA_CTK_PATH",
        "nvidia-cdi-hook-path nvidia-ctk-path",
        "flags.plugin.nvidiaCTKPath",
    ),
    Setting(
        "DRIVER_ROOT_CTR_PATH CONTAINER_DRIVER_ROOT",
        "driver-root-ctr-path container-driver-root",
        "flags.plugin.containerDriverRoot",
    ),
    Setting(
        "SHARED_DEVICES_ALLOCATION_POLICY",
        "shared-devices-allocation-policy",
        "flags.plugin.sharedDevicesAllocationPolicy",
    ),
    Setting("IMEX_CHANNEL_IDS", "imex-channel-ids", "imex.channelIDs", repeats=True),
    Setting("IMEX_REQUIRED", "imex-required", "imex.required", False),
    Setting("KUBELET_SOCKET", "kubelet-socket"),
    Setting("CONFIG_FILE", "config-file"),
    Setting("CDI_FEATURE_FLAGS", "cdi-feature-flags", repeats=True),
    Setting("CDI_DISABLE_HOOKS", "cdi-disable-hooks", repeats=True),
    Setting("NVIDIA_VISIBLE_DEVICES"),
    Setting("DP_DISABLE_HEALTHCHECKS"),
    Setting("DP_ENABLE_HEALTHCHECKS"),
    # Those of its config-manager.
    Setting("DEFAULT_CONFIG"),
    Setting("FALLBACK_STRATEGIES"),
    Setting("NODE_LABEL"),
)
VARIABLES = {variable: setting for setting in SETTINGS for variable in setting.variables.split()}
_FLAGS = {flag: setting for setting in SETTINGS for flag in setting.flags.split()}

_KEYS = [
    *("version", "sharing.timeSlicing", "sharing.mps", *_NOT_THE_PLUGINS),
    *(setting.key for setting in SETTINGS if setting.key),
]


class Environment(NamedTuple):
    """What the plugin's process was started with, by each setting's name."""

    variables: dict[str, Value]
    flags: dict[str, Value]

    def get(self, name: str) -> Value:
        return self.flags.get(name) or self.variables.get(name) or Value(None, name)


def is_config(mapping: Value, is_whole: bool) -> bool:
    """Whether a mapping is NVIDIA's config: by a key that only that has, or else, if the mapping
    `is_whole`, by its lack of foreign keys. Many programs' files say `version: v1`.
    """
    if any(mapping.at(key) for key in ("flags.plugin", *_KEYS) if "." in key):
        return True
    has_version = re.fullmatch(r"[vV]\d+", str(mapping["version"].data))
    is_foreign = mapping.others(key.partition(".")[0] for key in _KEYS)
    is_hinted = has_version or mapping["flags"] or mapping["sharing"]
    return is_whole and bool(is_hinted) and not is_foreign


def from_variables(variables: Mapping[str, Value], source: str, notes: Notes) -> dict[str, Value]:
    """The settings among environment variables, by name."""
    if others := sorted(variables.keys() - VARIABLES.keys()):  # their values may be secrets
        notes.add(source, f"not settings of NVIDIA's plugin, so left out: {', '.join(others)}.")
    return {s.name: variables[name] for name, s in reversed(VARIABLES.items()) if name in variables}


def from_arguments(arguments: Iterable[Value], notes: Notes) -> dict[str, Value]:
    """The settings among command-line arguments, by name."""
    found: dict[str, Value] = {}
    rest = iter(arguments)
    for argument in rest:
        flag, equals, text = argument.text().partition("=")
        setting = _FLAGS.get(flag.lstrip("-")) if flag.startswith("-") else None
        if setting is None:
            notes.add(argument.source, f"{flag!r} is no flag of NVIDIA's plugin; left out.")
            continue
        if not equals and setting.takes_value:
            if (following := next(rest, None)) is None:
                raise argument.error(f"{flag} needs a value")
            text = following.text()
        elif not equals:
            text = "true"
        if setting.repeats and setting.name in found:
            text = f"{found[setting.name].text()},{text}"
        found[setting.name] = Value(text, argument.source, argument.line, flag)
    return found


def in_force(file: Value, environment: Environment | None, notes: Notes) -> dict[str, Value]:
    """Every setting by name, and `sharing`. A flag beats a variable, which beats the file.

    A setting that is at its default is an empty value.
    """
    file["version"].choice("v1")
    _note_unknown(file, "", notes)
    for key, effect in _NOT_THE_PLUGINS.items():
        if (value := _at(file, key)).data:
            notes.add(value, effect)
    settings = {"sharing": file["sharing"]}
    for setting in SETTINGS:
        written = _at(file, setting.key) if setting.key else Value(None, setting.name)
        given = environment.get(setting.name) if environment else None
        if given and written and _spelling(given) != _spelling(written):
            notes.add(written, f"left out, for {given.path} overrides it, as in NVIDIA's plugin.")
        settings[setting.name] = given or written
    return settings


def _at(file: Value, key: str) -> Value:
    for step in key.split("."):
        file = file[step]
    return file


def _spelling(value: Value) -> list[str]:
    return [word.text().lower() for word in value.words()]


def _note_unknown(section: Value, prefix: str, notes: Notes) -> None:
    below = [key.removeprefix(prefix).partition(".") for key in _KEYS if key.startswith(prefix)]
    section.note_others((name for name, _, _ in below), notes)
    for name in dict.fromkeys(name for name, dot, _ in below if dot):
        _note_unknown(section[name], f"{prefix}{name}.", notes)


def with_default(
    files: list[tuple[str, Value]], environment: Environment | None, notes: Notes
) -> dict[str, Value]:
    """Returns NVIDIA's configs by name, with the one that an unlabelled node got as `default`.

    There is always a `default`: else the chart's own would take over every GPU and NIC.
    """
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
            notes.add(
                path, "that file or ConfigMap was not given, so settings such as sharing are lost."
            )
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
