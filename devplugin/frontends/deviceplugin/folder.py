"""The kubelet's `device-plugins` folder: naming our sockets, and seeing the others come and go."""

import contextlib
import logging
import re
import secrets
import stat
import time
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from asyncinotify import Inotify, Mask

from devplugin.model import InputError
from devplugin.system.sockets import MAX_PATH_BYTES, is_abandoned, is_dead, remove_abandoned

log = logging.getLogger(__name__)

_SOCKET_NAME = re.compile(r"devplugin-[0-9a-f]{8}-[0-9a-f]{15}\.sock")
_PROBE_SECONDS = 1  # between two connections to another plugin's socket


class Folder:
    """`device-plugins/` under the kubelet's folder. Raises InputError if its path is too long."""

    def __init__(self, kubelet_dir: Path) -> None:
        self.path = kubelet_dir.absolute() / "device-plugins"
        self.kubelet_socket = self.path / "kubelet.sock"
        self._inotify: Inotify | None = None
        self._dead: set[tuple[str, int]] = set()
        """Other plugins' abandoned sockets, by name and time of making."""
        self._next_probe = 0.0
        self._seen: set[str] = set()
        """The sockets that were there at the last look, or have been made since."""
        self._departures: Counter[str] = Counter()
        excess = len(bytes(self.new_socket(""))) - MAX_PATH_BYTES
        if excess > 0:
            raise InputError(
                f"{kubelet_dir}: this path is {excess} bytes too long for the Unix sockets in it; "
                "mount or link the folder at a shorter path and give that as --kubelet-dir"
            )

    def new_socket(self, resource: str) -> Path:
        """A path that nobody has used. Those of one resource sort by age, oldest first."""
        stamp = f"{time.time_ns() // 1_000_000:011x}{secrets.token_hex(2)}"
        return self.path / f"devplugin-{zlib.crc32(resource.encode()):08x}-{stamp}.sock"

    def siblings(self, socket: Path) -> set[str]:
        """The names of other instances' sockets for the same resource."""
        family = _family(socket.name)
        return {name for name in self._names() if _family(name) == family} - {socket.name}

    def superseded(self, socket: Path) -> bool:
        """Whether a younger instance has a socket for the same resource."""
        return any(name > socket.name for name in self.siblings(socket))

    def epoch(self, socket: Path) -> object:
        """A value that changes when the kubelet restarts, or a rival for the resource goes away.

        A rival is a sibling, or any other plugin, whose socket's name does not tell its resource.
        """
        present = self._names() | self.foreign()
        self._departures.update(map(_family, self._seen - present))
        self._seen = present
        return self._kubelet(), self._departures[""], self._departures[_family(socket.name)]

    def foreign(self) -> set[str]:
        """The names of other plugins' live sockets."""
        foreign = set()
        with contextlib.suppress(OSError):
            for path in self.path.iterdir():
                if path != self.kubelet_socket and not _SOCKET_NAME.fullmatch(path.name):
                    with contextlib.suppress(OSError):
                        if stat.S_ISSOCK((status := path.stat()).st_mode):
                            foreign.add((path.name, status.st_mtime_ns))
        if time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + _PROBE_SECONDS
            self._dead = {each for each in foreign if is_abandoned(self.path / each[0])}
        return {name for name, _ in foreign - self._dead}

    def listening(self) -> set[str]:
        """The names of the live sockets, whoever's they are. Raises OSError."""
        return {path.name for path in self.path.iterdir() if path.is_socket() and not is_dead(path)}

    def _kubelet(self) -> tuple[int, int] | None:
        """What tells one run of the kubelet from the next, or None while it has no socket."""
        try:
            status = self.kubelet_socket.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def sweep(self, own: set[str]) -> None:
        """Deletes the sockets of instances that were killed."""
        remove_abandoned(self.path / name for name in self._names() - own)

    async def watch(self, notify: Callable[[], None]) -> None:
        """Calls `notify` whenever a file comes or goes, until cancelled."""
        try:
            inotify = Inotify()
        except OSError as error:
            log.warning("Polling %s, as inotify is not available: %s", self.path, error)
            return
        with inotify:
            self._inotify = inotify
            try:
                self.rewatch()
                async for event in inotify:
                    name = str(event.name)  # it may be gone again before the next look
                    if Mask.CREATE in event.mask and name.endswith(".sock"):
                        self._seen |= {name} - {self.kubelet_socket.name}
                    notify()
            finally:
                self._inotify = None

    def rewatch(self) -> None:
        """Follows a folder that came late or was replaced."""
        if self._inotify:
            with contextlib.suppress(OSError):
                self._inotify.add_watch(self.path, Mask.CREATE | Mask.DELETE | Mask.MOVE)

    def _names(self) -> set[str]:
        try:
            return {path.name for path in self.path.iterdir() if _SOCKET_NAME.fullmatch(path.name)}
        except OSError:
            return set()


def _family(name: str) -> str:
    """Equal for our sockets of one resource, and empty for another plugin's."""
    return name.rpartition("-")[0] if _SOCKET_NAME.fullmatch(name) else ""
