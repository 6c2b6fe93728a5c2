"""Another device plugin, over the stand-in NVML and in a private mount namespace."""

import asyncio
import contextlib
import os
import tempfile
import time
from pathlib import Path

from benchmarks.rig import Rig
from devplugin.tools.simulator import PluginFault
from tests.support.plugin import GPU

# Peers insist on the kubelet's real folder. The `echo` says that the set-up is over.
_IN_PRIVATE_MOUNTS = """
mount -t tmpfs none /var/lib && mkdir /var/lib/kubelet && mount --bind "$0" /var/lib/kubelet &&
echo && exec "$@" >&2
"""


class Peer(Rig):
    def __init__(self, root, command, library):
        super().__init__(root)
        self.log = root / "log"
        self._nics, self.nic_plugin = [], None
        """A second copy, which is asked only to Allocate, as a NIC plugin with no preference is."""
        self._command, self._library, self._process = command, library, None

    async def launch(self):
        with self.log.open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                *("unshare", "--mount", "--propagation=private"),
                *("sh", "-c", _IN_PRIVATE_MOUNTS, self.root, *self._command),
                env=os.environ | {"LD_LIBRARY_PATH": str(self._library.parent)},
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
            )
        await self._process.stdout.readline()
        started = time.perf_counter()
        await self.wait_for(GPU)
        self.pid = self._process.pid
        self.startup_seconds = self.startup_seconds or time.perf_counter() - started

    async def measure(self, name, gpus, nics, busy):
        return await self._unless_it_crashes(super().measure(name, gpus, 0, {GPU: busy[GPU]}))

    async def whole_admission(self, name, gpus, nics, busy):
        self._nics = self.nic_plugin.free(GPU)[:nics]
        admitting = super().whole_admission(name, gpus, 0, {GPU: busy[GPU]})
        return await self._unless_it_crashes(admitting)

    def _clients(self):
        return self.registry.clients[GPU], self.nic_plugin.registry.clients[GPU]

    async def _admit_in_one_go(self, spec):
        await self.admit(spec)
        await self.nic_plugin.registry.clients[GPU].allocate(self._nics)

    async def _unless_it_crashes(self, measuring):
        """None if a call ends the peer's process. It is then started and warmed up again."""
        try:
            return await measuring
        except PluginFault:
            await asyncio.wait_for(self._process.wait(), 5)
        await self.restart()
        await self.launch()
        await super().measure("warm-up", 1, 0, {GPU: []})
        return None

    async def kill(self):
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()


@contextlib.asynccontextmanager
async def running_peer(node, command):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        async with Peer(Path(folder), command, node.library) as peer:
            try:
                await peer.launch()
                yield peer
            except (PluginFault, TimeoutError) as fault:
                fault.add_note(f"The peer's log ends:\n{peer.log.read_text()[-4000:]}")
                raise
            finally:
                await peer.kill()
