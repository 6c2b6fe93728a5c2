"""Where the config's text comes from: a file, or a ConfigMap's entry picked by a node label."""

import asyncio
import logging
from pathlib import Path
from typing import NamedTuple, Protocol

from devplugin import kube
from devplugin.config.named import DEFAULT, LABEL, NVIDIA_LABEL, config_name, pick
from devplugin.kube.objects import Mirrored, NodeObject
from devplugin.model import InputError
from devplugin.system.files import read_folder, read_text

log = logging.getLogger(__name__)


class Text(NamedTuple):
    """A config's text, and where it was found."""

    source: str
    text: str
    name: str | None = None
    """Among the named configs."""


class Origin(Protocol):
    """A place that a config is read from."""

    needs_api: bool
    """Whether `read` may be wrong until `run` has heard from the API server."""

    async def run(self) -> None:
        """Follows whatever `read` needs followed."""

    async def wait(self, name: str | None) -> None:
        """Gives `run` a moment to hear something. `name` was in force before this process began."""

    def read(self) -> Text:
        """The text as it now stands. Raises InputError."""


class File:
    """One config file, which is read afresh each time."""

    needs_api = False

    def __init__(self, path: Path) -> None:
        self._path = path

    async def run(self) -> None:
        pass

    async def wait(self, name: str | None) -> None:
        pass

    def read(self) -> Text:
        return Text(str(self._path), read_text(self._path))


class NamedConfigs:
    """A ConfigMap or a folder of configs, of which the Node's label picks one.

    The API server is heard at once, while the kubelet may take a minute to update the mount.
    """

    _FIRST_START_SECONDS = 5
    _RESTART_SECONDS = 0.5  # pods are waiting, and the last name is very likely still right

    def __init__(
        self,
        folder: Path | None,
        api: kube.Api | None,
        node: Mirrored[NodeObject] | None,
        config_map: tuple[str, str] | None,
    ) -> None:
        self._folder, self._node, self._name = folder, node, DEFAULT
        self.needs_api = api is not None
        self._map = kube.follow_config_map(api, *config_map) if api and config_map else None
        self._map_name = f"ConfigMap {'/'.join(config_map or ())}"
        self._mounted: dict[str, str] | None = None
        self._warned_of: str | None = None

    async def run(self) -> None:
        if self._map:
            await self._map.watch.run()

    async def wait(self, name: str | None) -> None:
        self._name = name or DEFAULT
        seconds = self._RESTART_SECONDS if name else self._FIRST_START_SECONDS
        watches = (followed.watch for followed in (self._node, self._map) if followed)
        await asyncio.gather(*(watch.until_tried(seconds) for watch in watches))

    def read(self) -> Text:
        where, entries = self._entries()
        if self._node and self._node.latest:
            labels = self._node.latest.metadata.labels
            self._name = labels.get(LABEL) or self._as_for_nvidia(labels.get(NVIDIA_LABEL), entries)
        key = pick(entries, self._name, where)
        return Text(f"{where}/{key}", entries[key], self._name)

    def _as_for_nvidia(self, name: str | None, entries: dict[str, str]) -> str:
        """The config that NVIDIA's label picks.

        A name that we lack is no error: NVIDIA's plugin may be running beside us.
        """
        lacking = name if name and config_name(name) not in map(config_name, entries) else None
        if lacking and lacking != self._warned_of:
            log.warning(
                "%s names %r, which is no config here; using the default", NVIDIA_LABEL, name
            )
        self._warned_of = lacking
        return name if name and not lacking else DEFAULT

    def _entries(self) -> tuple[str, dict[str, str]]:
        if self._map and self._map.latest and self._map.watch.live:
            self._mounted = None
            return self._map_name, self._map.latest.data
        before, self._mounted = self._mounted, read_folder(self._folder) if self._folder else None
        if self._map and self._map.latest:
            # The mount may lag behind what we have heard. It takes over only once it moves.
            if before in (None, self._mounted):
                return self._map_name, self._map.latest.data
            self._map.latest = None
        if self._mounted is None:
            raise InputError(f"{self._map_name}: not found, or the API server does not answer")
        return str(self._folder), self._mounted


def config_origin(
    path: Path | None,
    api: kube.Api | None,
    node: Mirrored[NodeObject] | None,
    config_map: tuple[str, str] | None,
) -> Origin | None:
    """What `--config` and `--config-map` name; None if neither is given."""
    if config_map and not api:
        raise InputError("--config-map needs the API server; give --kubeconfig, or run in a pod")
    if path and not path.is_dir():
        if config_map:
            raise InputError(
                f"{path}: with --config-map, --config is the folder where it is mounted"
            )
        return File(path)
    return NamedConfigs(path, api, node, config_map) if path or config_map else None
