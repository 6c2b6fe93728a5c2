"""Finds the two plugins in the manifest of a DaemonSet or a Pod."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from devplugin.tools.migrate import nvidia
from devplugin.tools.migrate.values import Notes, Value

_PLUGIN = "nvidia-device-plugin"
_SHELLS = "sh", "bash"
_FOR_THE_MANAGER = "DEFAULT_CONFIG", "FALLBACK_STRATEGIES", "NODE_LABEL"
_CURE = "If it sets any of NVIDIA's settings, also give the running plugin's environment."


def containers(manifest: Value) -> list[Value]:
    spec = manifest["spec"]
    return (spec["template"]["spec"] or spec)["containers"].items()


def nvidia_environment(pod: list[Value], notes: Notes) -> nvidia.Environment | None:
    plugin = next(filter(_is_nvidia_plugin, pod), None)
    if plugin is None:
        return None
    variables = _variables(plugin, notes)
    for manager in (container for container in pod if _program(container) == "config-manager"):
        variables |= {k: v for k, v in _variables(manager, notes).items() if k in _FOR_THE_MANAGER}
    if plugin["envFrom"]:
        notes.add(plugin["envFrom"], f"not followed. {_CURE}")
    arguments = []
    if _program(plugin) in _SHELLS:
        notes.add(plugin["command"], f"a script, which was not read. {_CURE}")
    else:
        arguments = [_expanded(argument, variables) for argument in _arguments(plugin)]
    return nvidia.Environment(
        nvidia.from_variables(variables, plugin.source, notes),
        nvidia.from_arguments(arguments, notes),
    )


def mellanox_uses_cdi(pod: list[Value]) -> bool | None:
    """None if the pod is not Mellanox's plugin."""
    for container in pod:
        if "rdma-shared-d" in f"{container['image'].text()} {_program(container)}":
            flags = (
                argument.text().lstrip("-").partition("=") for argument in _arguments(container)
            )
            return any(
                not equals or replace(container, data=text).is_on()
                for name, equals, text in flags
                if name == "use-cdi"
            )
    return None


def _is_nvidia_plugin(container: Value) -> bool:
    """Its image also runs GPU Feature Discovery, the MPS daemon and the config-manager."""
    program, named = _program(container), container["name"].text().startswith(_PLUGIN)
    if not program:
        return named or "k8s-device-plugin" in container["image"].text()
    return program == _PLUGIN or (program in _SHELLS and named)


def _program(container: Value) -> str:
    command = container["command"].items()
    return PurePosixPath(command[0].text()).name if command else ""


def _arguments(container: Value) -> list[Value]:
    return container["command"].items()[1:] + container["args"].items()


def _variables(container: Value, notes: Notes) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for entry in container["env"].items():
        name = entry["name"].text()
        if not entry["valueFrom"]:
            found[name] = replace(_expanded(entry["value"], found), path=name)
        elif name in nvidia.VARIABLES:
            effect = f"its `valueFrom` is not followed; also give a file with {name}=VALUE."
            notes.add(replace(entry, path=name), effect)
    return found


def _expanded(value: Value, variables: dict[str, Value]) -> Value:
    """With each `$(NAME)` replaced, as the kubelet does."""
    size = 0

    def lookup(reference: re.Match[str]) -> str:
        nonlocal size
        text = variables[reference[1]].text() if reference[1] in variables else reference[0]
        if (size := size + len(text)) > 4096:
            raise value.error("its references expand beyond the limit of 4 KiB")
        return text

    return replace(value, data=re.sub(r"\$\((\w+)\)", lookup, value.text()))
