"""The set of resources that this process offers to the kubelet."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path

from devplugin.frontends.deviceplugin.endpoint import Endpoint
from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.frontends.deviceplugin.service import Backend, Service
from devplugin.resources import AdvertisedId
from devplugin.system.changes import Changes

# inotify tells nothing of a socket that starts to listen, or of one whose owner was killed.
_POLL_SECONDS = 0.5
_DISCONNECTED_POLL_SECONDS = 0.04


class Plugins:
    def __init__(self, kubelet_dir: Path, backend: Backend) -> None:
        self._folder = Folder(kubelet_dir)
        self._backend = backend
        self._changes = Changes()
        self._endpoints: dict[str, Endpoint] = {}
        self._running: dict[Endpoint, asyncio.Task[None]] = {}

    @property
    def streaming(self) -> Mapping[str, bool]:
        """For each advertised resource, whether the kubelet is watching its devices."""
        return {name: endpoint.service.streaming for name, endpoint in self._endpoints.items()}

    def advertise(self, lists: Mapping[str, Sequence[AdvertisedId]]) -> None:
        """Offers exactly these resources and devices. Call it at any time, on the loop's thread."""
        for resource in self._endpoints.keys() - lists.keys():
            service = self._endpoints.pop(resource).service
            service.advertise(())
            service.close()
        for resource, entries in lists.items():
            if resource not in self._endpoints:
                service = Service(resource, self._backend, self._changes)
                self._endpoints[resource] = Endpoint(service, self._folder, self._changes)
                self._changes.notify()
            self._endpoints[resource].service.advertise(entries)

    async def run(self) -> None:
        """Serves until cancelled; then lets calls under way finish, and removes its sockets."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._folder.watch(self._changes.notify))
                tasks.create_task(self._poll())
                await self._supervise()
        finally:
            # The lists stay as they are: the devices are not gone just because we are.
            for endpoint in self._running:
                endpoint.service.close()
            await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _supervise(self) -> None:
        def unstarted() -> list[Endpoint]:
            return [new for new in self._endpoints.values() if new not in self._running]

        def ended() -> list[Endpoint]:
            return [endpoint for endpoint, task in self._running.items() if task.done()]

        while await self._changes.until(lambda: unstarted() or ended()):
            for endpoint in ended():
                self._running.pop(endpoint).result()
            for endpoint in unstarted():
                self._running[endpoint] = asyncio.create_task(endpoint.run())

    async def _poll(self) -> None:
        while True:
            self._folder.rewatch()
            self._folder.sweep({own.socket.name for own in self._running if own.socket})
            self._changes.notify()
            await asyncio.sleep(_DISCONNECTED_POLL_SECONDS)
            await self._changes.until(lambda: not all(self.streaming.values()), _POLL_SECONDS)
