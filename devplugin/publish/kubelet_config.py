"""The settings of the kubelet's topology manager: from our flags, or else from its own config."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec
from yaml import MappingNode

from devplugin.config.reader import MAX_CHARACTERS, compose
from devplugin.model import InputError, TopologyManager
from devplugin.model.errors import unknown
from devplugin.publish.options import CHOICES
from devplugin.system.files import read_text
from devplugin.system.worker import in_thread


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


_CURE = "give --kubelet-config, or --topology-manager-policy and --topology-manager-scope"


class ManagerSource:
    """Reads the kubelet's config again whenever `kubelet_started` tells of a new start."""

    def __init__(
        self,
        kubelet_dir: Path,
        kubelet_started: Callable[[], object],
        path: Path | None,
        policy: str | None,
        scope: str | None,
    ) -> None:
        self._kubelet_started, self._path = kubelet_started, path or kubelet_dir / "config.yaml"
        self._flags = {k: v for k, v in {"policy": policy, "scope": scope}.items() if v}
        self._path_given = path is not None
        self._kubelet: object = None
        self._reading: asyncio.Task[TopologyManager | str] | None = None

    async def current(self) -> TopologyManager | str:
        """The settings, or why they are unknown."""
        kubelet = self._kubelet_started()
        if self._reading is None or kubelet not in (None, self._kubelet):
            self._kubelet = kubelet
            self._reading = asyncio.create_task(in_thread(self._read))
        return await asyncio.shield(self._reading)

    def _read(self) -> TopologyManager | str:
        found = {}
        try:
            if len(self._flags) < 2:
                found = read_topology_manager(self._path)
        except InputError as error:
            if self._path_given or "policy" not in self._flags:
                return f"the kubelet's topology policy is unknown ({error}); {_CURE}"
        return msgspec.convert(found | self._flags, TopologyManager)
