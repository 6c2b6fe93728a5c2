"""The front end: offers each resource in the node's state to the kubelet, at its own socket."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path

from devplugin.frontends import Answers
from devplugin.frontends.deviceplugin.allocator import Allocator
from devplugin.frontends.deviceplugin.endpoint import Endpoint
from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.frontends.deviceplugin.identify import Identifier
from devplugin.frontends.deviceplugin.service import Backend, Service
from devplugin.kube import Pods
from devplugin.node.device_lists import DeviceLists
from devplugin.node.idle_gate import IdleGate
from devplugin.node.sandbox import Sandbox
from devplugin.node.state import Node, NodeState
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.system.changes import Changes

# inotify tells nothing of a socket that starts to listen, or of one whose owner was killed.
_POLL_SECONDS = 0.5
_DISCONNECTED_POLL_SECONDS = 0.04


class DevicePlugin:
    """Serves the kubelet while `run` runs."""

    def __init__(
        self,
        kubelet_dir: Path,
        node: Node,
        store: AllocationStore,
        pods: Pods | None,
        sandbox: Sandbox,
        answers: Answers,
        idle_gate: IdleGate,
        timeouts: NodeTimeouts,
        for_nri: bool,
    ) -> None:
        """With `for_nri`, each grant is annotated for the NRI plugin."""
        self._node, self._identifier = node, Identifier(store, pods, timeouts)
        allocator = Allocator(
            node, store, self._identifier, sandbox, answers, timeouts, self._served, for_nri
        )
        self.endpoints = Endpoints(kubelet_dir, allocator, idle_gate)
        node.subscribe(self._advertise)

    async def run(self) -> None:
        with contextlib.closing(self._identifier):
            await self.endpoints.run()

    def not_ready(self) -> str | None:
        """Why pods cannot get all the node's devices through us, if they cannot."""
        streaming = self.endpoints.streaming
        if waiting := ", ".join(sorted(self._node.state.unverified)):
            return f"the kubelet has not listed its pods, so {waiting} must wait"
        if not self._node.state.resources.advertised:
            return "there is no device to offer"
        if unwatched := [resource for resource, live in streaming.items() if not live]:
            return f"the kubelet is not watching {', '.join(unwatched)}"
        return None

    def _served(self) -> set[str]:
        return {resource for resource, live in self.endpoints.streaming.items() if live}

    def _advertise(self, before: NodeState, now: NodeState) -> None:
        if now.resources is not before.resources or now.kept != before.kept:
            lists = now.device_lists()
            self.endpoints.advertise({r: lists[r] for r in lists if r not in now.unverified})


class Endpoints:
    """Starts and stops one `Endpoint` for each advertised resource."""

    def __init__(self, kubelet_dir: Path, backend: Backend, idle_gate: IdleGate) -> None:
        self._folder, self._backend, self._idle_gate = Folder(kubelet_dir), backend, idle_gate
        self._changes = Changes()
        self._lists: DeviceLists = {}
        self._endpoints: dict[str, Endpoint] = {}
        self._running: dict[Endpoint, asyncio.Task[None]] = {}

    @property
    def streaming(self) -> Mapping[str, bool]:
        """For each advertised resource, whether the kubelet is watching its devices."""
        return {name: endpoint.service.streaming for name, endpoint in self._endpoints.items()}

    async def until_streaming(self, seconds: float) -> None:
        """Waits at most this long for the kubelet to watch every advertised resource."""
        await self._changes.until(lambda: all(self.streaming.values()), seconds)

    def advertise(self, lists: DeviceLists) -> None:
        """Offers exactly these resources and devices. Call it at any time, on the loop's thread."""
        self._lists = lists
        for resource in self._endpoints.keys() - lists.keys():
            service = self._endpoints.pop(resource).service
            service.advertise(())
            service.close()
        for resource, entries in lists.items():
            if resource not in self._endpoints:
                service = Service(resource, self._backend, self._changes, self._idle_gate)
                self._endpoints[resource] = Endpoint(service, self._folder, self._changes)
                self._changes.notify()
            self._endpoints[resource].service.advertise(entries)

    async def run(self) -> None:
        """Serves until cancelled; then lets calls under way finish, and removes its sockets."""
        self.advertise(self._lists)  # in case an earlier run has failed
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
            self._endpoints, self._running = {}, {}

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
