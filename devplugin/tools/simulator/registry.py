"""The Registration service, with the bookkeeping of kubelet 1.34, flaws included."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import grpc

from devplugin.frontends.deviceplugin import deviceplugin_pb2 as pb
from devplugin.system.changes import Changes
from devplugin.tools.simulator.client import Advertised, PluginClient, PluginFault


class Registry:
    def __init__(self, folder: Path) -> None:
        self.clients: dict[str, PluginClient] = {}
        self.devices: dict[str, Sequence[Advertised]] = {}
        self.registrations: Counter[str] = Counter()
        self.changes = Changes()
        self.hang_up_on_replaced = False
        """Close a resource's last connection when another registers, as a real kubelet does not."""
        self._folder = folder
        self._watches: dict[PluginClient, asyncio.Task[None]] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
        methods = {"Register": grpc.unary_unary_rpc_method_handler(self._register)}
        return grpc.method_handlers_generic_handler("v1beta1.Registration", methods)

    def disconnect(self, resource: str) -> None:
        """Hangs up on the resource's current plugin, and marks its devices unhealthy."""
        if client := self.clients.pop(resource, None):
            self._watches[client].cancel()
            known = self.devices.get(resource, ())
            self.devices[resource] = [replace(device, healthy=False) for device in known]
            self.changes.notify()

    async def clear(self) -> None:
        watches = list(self._watches.values())
        for watch in watches:
            watch.cancel()
        await asyncio.gather(*watches, return_exceptions=True)
        self.clients.clear()
        self.devices.clear()

    async def _register(
        self, encoded: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]"
    ) -> bytes:
        request = pb.RegisterRequest.FromString(encoded)
        resource = request.resource_name
        self.registrations[resource] += 1
        self.changes.notify()
        if request.version != "v1beta1" or "/" not in resource:
            await context.abort(grpc.StatusCode.UNKNOWN, "unsupported version or resource name")
        client = PluginClient(resource, self._folder / request.endpoint)
        try:
            await client.connect()
        except PluginFault as fault:
            await client.channel.close()
            await context.abort(grpc.StatusCode.UNKNOWN, str(fault))
        if self.hang_up_on_replaced:
            self.disconnect(resource)
        self.clients[resource] = client
        self._watches[client] = asyncio.create_task(self._watch(client))
        self._watches[client].add_done_callback(lambda _: self._watches.pop(client))
        return b""

    async def _watch(self, client: PluginClient) -> None:
        def on_list(devices: Sequence[Advertised]) -> None:
            self.devices[client.resource] = devices
            self.changes.notify()

        async with client.channel:
            await client.watch(on_list)
            # Even if another instance has registered since: this is the flaw that bites upgrades.
            if self.clients.get(client.resource) is not client:
                self.disconnect(client.resource)
                return
        self.disconnect(client.resource)
