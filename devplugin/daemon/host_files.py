"""Keeps the files that the runtime and Multus read in step with the offers.

None is ever deleted: a container that restarts is given its old CDI names again.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from devplugin.edits import multus, nics
from devplugin.node.node import Node
from devplugin.system.cdi import CdiSpecs
from devplugin.system.files import write_atomically

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_OUR_SPEC = "devplugin-rdma.json"  # Mellanox's plugin deletes every `nvidia.com*`


class HostFiles:
    def __init__(
        self, node: Node, cdi_dirs: Sequence[Path], devinfo_dir: Path, read_only: bool
    ) -> None:
        self._read_only = read_only
        self._node, self._specs = node, CdiSpecs(cdi_dirs)
        self._spec, self._devinfo_dir = cdi_dirs[-1] / _OUR_SPEC, devinfo_dir
        self._failing: set[Path] = set()

    async def run(self) -> None:
        node = self._node
        await node.changed.wait()
        while True:
            node.changed.clear()
            settings, names = node.config.nics, None
            files = {
                self._devinfo_dir / n: t for n, t in multus.device_info(node.resources).items()
            }
            if settings.via != "device-specs" and node.snapshot.machine.nics:
                files[self._spec] = nics.cdi_spec(node.snapshot, settings)
            if files and not self._read_only:
                await asyncio.to_thread(self._write, files)
            if self._spec in files or node.config.gpus.handover.uses_cdi:
                names = await asyncio.to_thread(self._specs.names)
            if names != node.resolvable:
                node.resolve(names)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await node.changed.wait()

    def _write(self, files: Mapping[Path, str]) -> None:
        for path, text in files.items():
            try:
                if not path.exists() or path.read_bytes() != text.encode():
                    write_atomically(path, text, mode=0o444)
            except OSError as error:
                if path not in self._failing:
                    log.warning("Cannot write %s: %s", path, error.strerror)
                self._failing.add(path)
            else:
                self._failing.discard(path)
