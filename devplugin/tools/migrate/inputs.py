"""Finds the plugins' settings in the given files, whatever is wrapped around them.

There is one rule: walk down every mapping, every list and every text that holds YAML, and take
what has a known shape. So a List, a ConfigMap, a Flux or Argo release, an umbrella chart and a
NicClusterPolicy need no reader of their own.
"""

import itertools
import re
from dataclasses import replace
from pathlib import PurePath

from devplugin.config.reader import MAX_CHARACTERS, check_size
from devplugin.model import InputError
from devplugin.tools.migrate import charts, nvidia, processes
from devplugin.tools.migrate.nics import MELLANOX, SRIOV, NicPlugin
from devplugin.tools.migrate.values import Notes, Value, documents

_EXPECTED = (
    "give their config files, KEY=value lines, ConfigMaps or DaemonSets, an Operator's policy, or "
    "what `helm get values --all` prints. A release's value files and parameters are not followed"
)
_MAX_TEXT_DEPTH = 4
_ECHOES = "metadata", "status"  # where kubectl and controllers keep copies of a manifest
_OBJECT_PARTS = "metadata", "spec", "data", "items"
_NOT_FOLLOWED = "valuesfrom", "valuefiles", "valuesfile", "parameters", "set", "postrenderers"
_ENTRIES = "data", "map"  # of a ConfigMap, and of the values that become one
_MEANT_FOR_US = re.compile(r"(migStrategy|timeSlicing|configList|resourceList)\b|version: v1\b")


class Inputs:
    """The settings found so far. `add` takes each file, and tells its kind by its content."""

    def __init__(self, notes: Notes) -> None:
        self.nvidia_files: list[tuple[str, Value]] = []
        """Each with its key in the ConfigMap, or its file's name."""
        self.nic_plugins = NicPlugin(MELLANOX), NicPlugin(SRIOV)
        self.skipped: list[str] = []
        self._process: nvidia.Environment | None = None
        self._chart_values: list[tuple[charts.Chart, Value]] = []
        self._nvidia_pod: list[Value] = []
        self._variable_maps: list[Value] = []
        self._notes = notes

    def add(self, path: str, text: str) -> None:
        check_size(text, path)
        self._count, self._room = itertools.count(), _MAX_TEXT_DEPTH * MAX_CHARACTERS
        if processes.is_variables(text):
            used = self._variables(processes.read_variables(text, path, self._notes), path)
        else:
            used = self._documents(documents(text, path, self._count), PurePath(path).name, 0)
        if not used:
            raise InputError(f"{path}: holds no settings of either plugin; {_EXPECTED}")

    def environment(self) -> nvidia.Environment | None:
        """What NVIDIA's plugin is started with. What it is seen to have beats what a chart says."""
        for config_map in self._variable_maps:
            self._take_variables(config_map)
        if not self._chart_values:
            return self._process
        seen = self._process or nvidia.Environment({}, {})
        implied = charts.variables(self._chart_values, self._notes)
        return seen._replace(variables=implied | seen.variables)

    def _take_variables(self, config_map: Value) -> None:
        """Takes a ConfigMap of variables, unless the plugin is known not to use it.

        Workloads set `NVIDIA_VISIBLE_DEVICES` and `CONFIG_FILE` too.
        """
        name, data = config_map.at("metadata.name").text(), config_map["data"]
        is_alone = not self._nvidia_pod and not self._chart_values
        if is_alone or name in processes.config_maps(self._nvidia_pod):
            self._notes.add(data.source, f"ConfigMap {name} is taken as the plugin's variables.")
            entries = {key: replace(value, path=key) for key, value in data.pairs().items()}
            self._variables(entries, data.source)
        else:
            self.skipped.append(f"ConfigMap {name}")

    # Each of the methods below returns whether it found any settings. `depth` counts the texts
    # around a value, and `key` is the one that it stands under, or its file's name.

    def _documents(self, found: list[Value], key: str, depth: int) -> bool:
        used = [self._walk(document, key, depth) for document in found]
        for document, is_used in zip(found, used, strict=True):
            if any(used) and not is_used and not document.at("kind"):
                self.skipped.append(f"{document.source} line {document.line}")
        return any(used)

    def _walk(self, value: Value, key: str, depth: int) -> bool:
        if isinstance(value.data, list):
            return sum(self._walk(item, key, depth) for item in value.data) > 0
        if not isinstance(value.data, dict):
            return self._text(value, key, depth)
        # Only a whole file, or a release's values, may be known by its lack of foreign keys.
        is_whole = not value.path or key.lower().startswith("values")
        for plugin in self.nic_plugins:
            if plugin.take(value):
                return True
        if nvidia.is_config(value, is_whole):
            self.nvidia_files.append((key, value))
            return True
        is_object = not value.path or any(value[part] for part in _OBJECT_PARTS)  # not a reference
        if isinstance(kind := value["kind"].data, str) and is_object:
            return self._manifest(value, kind, depth)
        if chart := charts.recognise(value, is_whole):
            return self._chart(chart, value, depth)
        return self._below(value, key, depth)

    def _manifest(self, manifest: Value, kind: str, depth: int) -> bool:
        before, data = len(self.skipped), manifest["data"]
        if kind.lower() in ("daemonset", "pod"):
            used = self._pod(manifest)
        elif kind.lower() == "clusterpolicy" and "nvidia.com" in manifest["apiVersion"].text():
            used = self._chart(charts.POLICY, manifest["spec"], depth)
        elif kind.lower() == "configmap" and data.pairs().keys() & nvidia.VARIABLES.keys():
            self._variable_maps.append(manifest)
            used = True
        else:
            used = self._below(manifest, "", depth)
        if not used and not manifest["items"]:  # name the whole, and not each of its parts
            self.skipped[before:] = [f"{kind} {manifest.at('metadata.name').data or ''}".strip()]
        return used

    def _below(self, mapping: Value, key: str, depth: int) -> bool:
        files, children = len(self.nvidia_files), mapping.others(_ECHOES)
        unused = {k: child for k, child in children.items() if not self._walk(child, k, depth)}
        if len(unused) == len(children):
            return False
        for name, child in unused.items():
            if name.lower() in _NOT_FOLLOWED and child.data:
                self._notes.add(child, "not followed. If it sets anything, give that in a file.")
            elif key in _ENTRIES and len(self.nvidia_files) > files:
                source = f"{child.source}/{name}"
                if isinstance(child.data, str | None) and _is_blank(child.text()):
                    self.nvidia_files.append((name, Value({}, source)))  # NVIDIA's defaults
                else:
                    self.skipped.append(source)
        for plugin in self.nic_plugins:
            plugin.take_policy(key, mapping)
        return True

    def _text(self, value: Value, key: str, depth: int) -> bool:
        text = str(value.data)
        if not re.search(r'":|:\s', text) or text.startswith("#!"):
            return False
        self._room -= len(text)
        if self._room < 0 or depth == _MAX_TEXT_DEPTH:
            raise value.error(f"texts inside texts are over the limit of {_MAX_TEXT_DEPTH} levels")
        try:
            found = documents(text, f"{value.source}/{key}", self._count)
        except InputError:
            if _MEANT_FOR_US.search(text):
                raise
            return False  # prose, a script, or another program's format
        return self._documents(found, key, depth + 1)

    def _chart(self, chart: charts.Chart, values: Value, depth: int) -> bool:
        if (enabled := values.at("devicePlugin.enabled")) and not enabled.is_on():
            self._notes.add(enabled, "false, so these settings are not in force; left out.")
        else:
            self._chart_values.append((chart, values))
            self._below(values, "", depth)
        return True

    def _pod(self, manifest: Value) -> bool:
        pod = processes.containers(manifest)
        if environment := processes.nvidia_environment(pod, self._notes):
            if self._nvidia_pod:
                raise manifest.error("NVIDIA's plugin for a second time; import one at a time")
            self._nvidia_pod = pod
            self._merge(environment)
        return sum(plugin.take_pod(pod) for plugin in self.nic_plugins) > 0 or bool(environment)

    def _variables(self, found: dict[str, Value], source: str) -> bool:
        if not any(name in nvidia.VARIABLES or name.startswith("NVIDIA_") for name in found):
            return False
        self._merge(nvidia.Environment(nvidia.from_variables(found, source, self._notes), {}))
        return True

    def _merge(self, new: nvidia.Environment) -> None:
        old = self._process or nvidia.Environment({}, {})
        for name, value in new.variables.items():
            value.agree(old.variables.get(name))
        self._process = nvidia.Environment(old.variables | new.variables, old.flags | new.flags)


def _is_blank(text: str) -> bool:
    """Whether a config has nothing but comments and braces."""
    return not re.sub(r"(?m)#.*|^---|[{}\s]", "", text) and not text.startswith("#!")
