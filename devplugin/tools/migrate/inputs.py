"""Finds the two plugins' settings in config files, manifests and `KEY=value` lines."""

import contextlib
import re
import shlex
from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePath, PurePosixPath

from devplugin.config.reader import check_size
from devplugin.model import InputError
from devplugin.tools.migrate import nvidia
from devplugin.tools.migrate.values import Notes, Value, documents

_EXPECTED = (
    "give NVIDIA's config file or KEY=value lines, Mellanox's config.json, or the manifest of "
    "their ConfigMap, DaemonSet or Pod"
)

_PLUGIN = "nvidia-device-plugin"
_SHELLS = "sh", "bash"
_FOR_THE_MANAGER = "DEFAULT_CONFIG", "FALLBACK_STRATEGIES", "NODE_LABEL"
_CURE = "If it sets any of NVIDIA's settings, also give the running plugin's environment."

_START = r"(?:(?:export|declare[ \t]+-x)[ \t]+)?"
_ASSIGNMENT = re.compile(rf"{_START}([A-Za-z_][\w.-]*)[ \t]*=(.*)", re.ASCII)


class Inputs:
    """The settings found so far. `add` takes each file, and tells its kind by its content."""

    def __init__(self, notes: Notes) -> None:
        self.nvidia_files: list[tuple[str, Value]] = []
        """Each with its key in the ConfigMap, or its file's name."""
        self.environment: nvidia.Environment | None = None
        self.mellanox_file: Value | None = None
        self.mellanox_cdi = False
        self.skipped: list[str] = []
        self._has_nvidia_pod = False
        self._notes = notes

    def add(self, path: str, text: str) -> None:
        check_size(text, path)
        if _is_variables(text):
            variables = _read_variables(text, path, nvidia.VARIABLES, self._notes)
            used = [self._variables(variables, path)]
        else:
            used = [
                self._document(document, PurePath(path).name) for document in documents(text, path)
            ]
        if not any(used):
            raise InputError(f"{path}: holds no settings of either plugin; {_EXPECTED}")

    # Each of the methods below returns whether it found any settings.

    def _document(self, document: Value, name: str) -> bool:
        if not isinstance(document.data, dict) or not document["kind"]:
            return self._config(document, name) or self._skip(document)
        listed = document["kind"].text().endswith("List")
        manifests = document["items"].items() if listed else [document]
        used = [self._manifest(manifest) for manifest in manifests]
        return any(used)

    def _manifest(self, manifest: Value) -> bool:
        kind = manifest["kind"].text()
        if kind.lower() == "configmap" and self._config_map(manifest["data"]):
            return True
        if kind.lower() in ("daemonset", "pod") and self._pod(manifest):
            return True
        return self._skip(f"{kind} {manifest['metadata']['name'].text()}".strip())

    def _config_map(self, data: Value) -> bool:
        if data.pairs().keys() & nvidia.VARIABLES.keys():  # one for `envFrom`
            entries = {key: replace(value, path=key) for key, value in data.pairs().items()}
            return self._variables(entries, data.source)
        used, blank = False, []
        before = len(self.nvidia_files)
        for key, entry in data.pairs().items():
            source = f"{entry.source}/{key}"
            if not isinstance(entry.data, str | None):
                raise entry.error(f"must hold a config as text: `{key}: |`")
            if (entry.data or "").startswith("#!"):  # the GPU Operator keeps its scripts so
                self._skip(source)
                continue
            found = documents(entry.data or "", source)
            if not any(document.data for document in found):
                blank.append((key, Value({}, source)))
                continue
            for document in found:
                used |= self._config(document, key) or self._skip(document)
        if len(self.nvidia_files) > before:  # among NVIDIA's configs, a blank one is its defaults
            self.nvidia_files += blank
        return used

    def _config(self, document: Value, name: str) -> bool:
        if _is_mellanox_config(document):
            if self.mellanox_file:
                other = self.mellanox_file.source
                raise document.error(f"{other} is Mellanox's config too; import one at a time")
            self.mellanox_file = document
        elif nvidia.is_config(document):
            self.nvidia_files.append((name, document))
        else:
            return False
        return True

    def _pod(self, manifest: Value) -> bool:
        pod = _containers(manifest)
        if environment := _nvidia_environment(pod, self._notes):
            if self._has_nvidia_pod:
                raise manifest.error("NVIDIA's plugin for a second time; import one at a time")
            self._has_nvidia_pod = True
            self._merge(environment)
        if (cdi := _mellanox_uses_cdi(pod)) is not None:
            self.mellanox_cdi = cdi
        return environment is not None or cdi is not None

    def _variables(self, found: dict[str, Value], source: str) -> bool:
        if not any(name in nvidia.VARIABLES or name.startswith("NVIDIA_") for name in found):
            return False
        self._merge(nvidia.Environment(nvidia.from_variables(found, source, self._notes), {}))
        return True

    def _merge(self, new: nvidia.Environment) -> None:
        old = self.environment or nvidia.Environment({}, {})
        for name, value in new.variables.items():
            if (other := old.variables.get(name)) and other.text() != value.text():
                raise value.error(f"{other.source} gives it another value; keep one")
        self.environment = nvidia.Environment(old.variables | new.variables, old.flags | new.flags)

    def _skip(self, what: Value | str) -> bool:
        self.skipped.append(f"{what.source} line {what.line}" if isinstance(what, Value) else what)
        return False


def _is_mellanox_config(document: Value) -> bool:
    return isinstance(document.data, dict) and bool(document["configList"])


def _containers(manifest: Value) -> list[Value]:
    spec = manifest["spec"]
    return (spec["template"]["spec"] or spec)["containers"].items()


def _nvidia_environment(pod: list[Value], notes: Notes) -> nvidia.Environment | None:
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


def _mellanox_uses_cdi(pod: list[Value]) -> bool | None:
    """Whether Mellanox's plugin runs with `--use-cdi`, or None if the pod is not that plugin."""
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
    """Whether a container runs NVIDIA's plugin. Its image also runs three other programs."""
    program, named = _program(container), container["name"].text().startswith(_PLUGIN)
    if not program:
        return named or "k8s-device-plugin" in container["image"].text()
    return program == _PLUGIN or (program in _SHELLS and named)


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


def _is_variables(text: str) -> bool:
    """Whether `text` is `KEY=value` lines. Indented ones do not count: a manifest may hold a
    script.
    """
    return any(_ASSIGNMENT.match(line) for line in text.lstrip().split("\n"))


def _read_variables(
    text: str, source: str, known: Collection[str], notes: Notes
) -> dict[str, Value]:
    """Reads `KEY=value` lines, as `env` prints them, /proc holds them, or a script sets them.

    Only a line about a `known` variable must be well formed: `env` prints others raw.
    """
    found = {}
    for number, whole in enumerate(re.split(r"[\n\0]", text), 1):
        line = whole.replace("\N{NO-BREAK SPACE}", " ").strip()
        if not line or line.startswith("#"):
            continue
        if not (match := _ASSIGNMENT.fullmatch(line)):
            if any(word in known for word in re.findall(r"\w+", line)):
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
