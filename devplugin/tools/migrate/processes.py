"""What a plugin's process is started with: from its pod, or from `KEY=value` lines."""

import contextlib
import re
import shlex
from dataclasses import replace
from pathlib import PurePosixPath

from devplugin.tools.migrate import nvidia
from devplugin.tools.migrate.values import Notes, Value

_PLUGIN = "nvidia-device-plugin"
_SHELLS = "sh", "bash"
_FOR_THE_MANAGER = "DEFAULT_CONFIG", "FALLBACK_STRATEGIES", "NODE_LABEL"
_REFERENCES = {"envFrom": "configMapRef.name", "env": "valueFrom.configMapKeyRef.name"}
_CURE = "If it sets any of NVIDIA's settings, also give the running plugin's environment."

_START = r"(?:(?:export|declare[ \t]+-x)[ \t]+)?"
_ASSIGNMENT = re.compile(rf"{_START}([A-Za-z_][\w.-]*)[ \t]*=(.*)", re.ASCII)


def containers(manifest: Value) -> list[Value]:
    """The containers of a DaemonSet or Pod."""
    spec = manifest["spec"]
    return (spec["template"]["spec"] or spec)["containers"].items()


def nvidia_environment(pod: list[Value], notes: Notes) -> nvidia.Environment | None:
    """The variables and flags of NVIDIA's plugin, or None if the pod is not that plugin."""
    plugin = next(filter(_is_nvidia_plugin, pod), None)
    if plugin is None:
        return None
    variables = _container_variables(plugin, notes)
    for manager in (container for container in pod if _program(container) == "config-manager"):
        variables |= {
            k: v for k, v in _container_variables(manager, notes).items() if k in _FOR_THE_MANAGER
        }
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


def config_maps(pod: list[Value]) -> set[str]:
    """The names of the ConfigMaps from which a pod takes variables."""
    return {
        entry.at(reference).text()
        for container in pod
        for key, reference in _REFERENCES.items()
        for entry in container[key].items()
    }


def flags_of(pod: list[Value], *names: str) -> dict[str, Value] | None:
    """The flags of the container whose image or program has one of `names`, if there is one."""
    for container in pod:
        if any(name in f"{container['image'].text()} {_program(container)}" for name in names):
            flags, last = {}, ""
            for argument in _arguments(container):
                if (text := argument.text()).startswith("-"):
                    last, equals, text = text.lstrip("-").partition("=")
                    text = text if equals else "true"
                flags[last] = replace(argument, data=text)
            return flags
    return None


def _is_nvidia_plugin(container: Value) -> bool:
    """Whether a container runs NVIDIA's plugin. Its image also runs three other programs."""
    program, named = _program(container), container["name"].text().startswith(_PLUGIN)
    if program:
        return program == _PLUGIN or (program in _SHELLS and named)
    # AMD's image has the same last name, and a mirror may drop the vendor's.
    image = container["image"].text().lower()
    last_name, _, tag = PurePosixPath(image.partition("@")[0]).name.partition(":")
    variables = {entry["name"].text() for entry in container["env"].items()}
    is_hinted = tag.startswith("v0.") or not variables.isdisjoint(nvidia.VARIABLES)
    return (
        named
        or (last_name == "k8s-device-plugin" and is_hinted)
        or bool(re.search(r"(nvidia|nvcr).*(?<=[-_/])k8s-device-plugin", image))
    )


def _program(container: Value) -> str:
    command = container["command"].items()
    return PurePosixPath(command[0].text()).name if command else ""


def _arguments(container: Value) -> list[Value]:
    return container["command"].items()[1:] + container["args"].items()


def _container_variables(container: Value, notes: Notes) -> dict[str, Value]:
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
    """Returns `value` with each `$(NAME)` replaced, as the kubelet does."""
    size = 0

    def lookup(reference: re.Match[str]) -> str:
        nonlocal size
        text = variables[reference[1]].text() if reference[1] in variables else reference[0]
        if (size := size + len(text)) > 4096:
            raise value.error("its references expand beyond the limit of 4 KiB")
        return text

    return replace(value, data=re.sub(r"\$\((\w+)\)", lookup, value.text()))


def is_variables(text: str) -> bool:
    """Whether `text` is `KEY=value` lines. Indented ones do not count: a manifest may hold a
    script.
    """
    return any(_ASSIGNMENT.match(line) for line in text.lstrip().split("\n"))


def read_variables(text: str, source: str, notes: Notes) -> dict[str, Value]:
    """Reads `KEY=value` lines, as `env` prints them, /proc holds them, or a script sets them.

    Only a line about one of NVIDIA's variables must be well formed: `env` prints others raw.
    """
    found = {}
    for number, whole in enumerate(re.split(r"[\n\0]", text), 1):
        line = whole.replace("\N{NO-BREAK SPACE}", " ").strip()
        if not line or line.startswith("#"):
            continue
        if not (match := _ASSIGNMENT.fullmatch(line)):
            if any(word in nvidia.VARIABLES for word in re.findall(r"\w+", line)):
                raise Value(line, source, number).error("expected KEY=value")
            notes.add(source, f"line {number} is not KEY=value; left out.")
            continue
        for name, value in _assignments(match[1], match[2].strip()):
            found[name.upper()] = Value(value, source, number, name.upper())
    return found


def _assignments(name: str, rest: str) -> list[tuple[str, str]]:
    """Splits a shell's line, with its quotes, comment and further assignments. Others stay raw."""
    if rest.startswith(("'", '"')) or re.search(r"\s", rest):
        with contextlib.suppress(ValueError):
            first, *others = shlex.split(f"={rest}", comments=True)
            more = [(m[1], m[2]) for word in others if (m := _ASSIGNMENT.fullmatch(word))]
            if len(more) == len(others):
                return [(name, first[1:]), *more]
    return [(name, rest.partition(" #")[0])]
