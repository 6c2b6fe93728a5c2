"""Sorts the given files by what they hold."""

from dataclasses import replace
from pathlib import PurePath

from devplugin.config.reader import check_size
from devplugin.model import InputError
from devplugin.tools.migrate import mellanox, nvidia, variables, workloads
from devplugin.tools.migrate.values import Notes, Value, documents

_EXPECTED = (
    "give NVIDIA's config file or KEY=value lines, Mellanox's config.json, or the manifest of "
    "their ConfigMap, DaemonSet or Pod"
)


class Inputs:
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
        if variables.looks_like(text):
            used = [
                self._variables(variables.read(text, path, nvidia.VARIABLES, self._notes), path)
            ]
        else:
            used = [
                self._document(document, PurePath(path).name) for document in documents(text, path)
            ]
        if not any(used):
            raise InputError(f"{path}: holds no settings of either plugin; {_EXPECTED}")

    # Each of these says whether it found anything.

    def _document(self, document: Value, name: str) -> bool:
        if not isinstance(document.data, dict) or not document["kind"]:
            return self._config(document, name) or self._skip(document)
        listed = document["kind"].text().endswith("List")
        used = [self._manifest(m) for m in (document["items"].items() if listed else [document])]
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
        if mellanox.is_config(document):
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
        pod = workloads.containers(manifest)
        if environment := workloads.nvidia_environment(pod, self._notes):
            if self._has_nvidia_pod:
                raise manifest.error("NVIDIA's plugin for a second time; import one at a time")
            self._has_nvidia_pod = True
            self._merge(environment)
        if (cdi := workloads.mellanox_uses_cdi(pod)) is not None:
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
