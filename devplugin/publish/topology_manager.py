"""The kubelet's topology manager: from our flags, else from its config as of its last start."""

import asyncio
from pathlib import Path

import msgspec

from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.model import InputError, TopologyManager
from devplugin.system.kubelet_config import read_topology_manager

_CURE = "give --kubelet-config, or --topology-manager-policy and --topology-manager-scope"


class ManagerSource:
    def __init__(
        self, kubelet_dir: Path, path: Path | None, policy: str | None, scope: str | None
    ) -> None:
        self._folder, self._path = Folder(kubelet_dir), path or kubelet_dir / "config.yaml"
        self._flags = {k: v for k, v in {"policy": policy, "scope": scope}.items() if v}
        self._path_given = path is not None
        self._kubelet: object = None
        self._reading: asyncio.Task[TopologyManager | str] | None = None

    async def current(self) -> TopologyManager | str:
        """The settings, or why they are unknown."""
        kubelet = self._folder.kubelet()
        if self._reading is None or kubelet not in (None, self._kubelet):
            self._kubelet = kubelet
            self._reading = asyncio.create_task(asyncio.to_thread(self._read))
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
