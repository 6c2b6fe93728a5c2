"""The simulated kubelet's dealings with device plugins: their registration, and calls to them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import grpc
from google.protobuf.message import Message

from devplugin.edits import ContainerEdits, DeviceNode, Mount
from devplugin.frontends.deviceplugin import deviceplugin_pb2 as pb
from devplugin.system.changes import Changes
from devplugin.system.sockets import dial


class PluginFault(Exception):
    """The plugin did something that fails a pod, or that a real kubelet would paper over."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Advertised:
    """One device in a ListAndWatch answer."""

    id: str
    healthy: bool
    numa_nodes: tuple[int, ...]


class PluginClient:
    """The kubelet's end of the connection to one device plugin. It checks each answer."""

    def __init__(self, resource: str, socket: Path) -> None:
        self.resource = resource
        self.socket = socket
        self.options = pb.DevicePluginOptions()
        self.channel = dial(socket)
        self.call_seconds = 10  # a real kubelet waits for ever

    async def connect(self) -> None:
        self.options.ParseFromString(await self.call("GetDevicePluginOptions", pb.Empty()))

    async def watch(self, on_list: Callable[[Sequence[Advertised]], None]) -> None:
        """Passes on each ListAndWatch answer, until the stream ends."""
        stream: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        stream = self.channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for update in stream(b""):
                devices = pb.ListAndWatchResponse.FromString(update).devices
                on_list([_advertised(device) for device in devices])

    async def prefer(
        self, available: Sequence[str], must_include: Sequence[str], size: int
    ) -> list[str]:
        request = pb.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=available, must_include_deviceIDs=must_include, allocation_size=size
        )
        encoded = await self.call("GetPreferredAllocation", request)
        answers = pb.PreferredAllocationResponse.FromString(encoded).container_responses
        ids = list(answers[0].deviceIDs) if len(answers) == 1 else []
        if not (len(ids) == len(set(ids)) == size and {*must_include} <= {*ids} <= {*available}):
            raise PluginFault(
                f"{self.resource}: asked for {size} of {sorted(available)} "
                f"including {sorted(must_include)}, got {ids}"
            )
        return ids

    async def allocate(self, ids: Sequence[str]) -> ContainerEdits:
        request = pb.AllocateRequest()
        request.container_requests.add(devices_ids=ids)
        answers = pb.AllocateResponse.FromString(await self.call("Allocate", request))
        if len(answers.container_responses) != 1:
            raise PluginFault(f"{self.resource}: Allocate did not answer for exactly one container")
        if self.options.pre_start_required:
            await self.call("PreStartContainer", pb.PreStartContainerRequest(devices_ids=ids))
        answer = answers.container_responses[0]
        nodes = (
            DeviceNode(
                container_path=n.container_path, host_path=n.host_path, permissions=n.permissions
            )
            for n in answer.devices
        )
        mounts = (
            Mount(container_path=m.container_path, host_path=m.host_path) for m in answer.mounts
        )
        return ContainerEdits(
            env=dict(answer.envs),
            device_nodes=tuple(nodes),
            mounts=tuple(mounts),
            annotations=dict(answer.annotations),
            cdi_devices=tuple(device.name for device in answer.cdi_devices),
        )

    async def call(self, method: str, request: Message) -> bytes:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        call = self.channel.unary_unary(f"/v1beta1.DevicePlugin/{method}")
        try:
            return await call(request.SerializeToString(), timeout=self.call_seconds)
        except grpc.aio.AioRpcError as error:
            status = f"{error.code().name}: {error.details()}"
            raise PluginFault(f"{self.resource}: {method} failed with {status}") from error
        except asyncio.CancelledError:
            # grpc reports a channel closed under a call as if the caller had been cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise PluginFault(f"{self.resource}: disconnected during {method}") from None


def _advertised(device: pb.Device) -> Advertised:
    nodes = tuple(node.ID for node in device.topology.nodes)
    return Advertised(id=device.ID, healthy=device.health == "Healthy", numa_nodes=nodes)


class Registry:
    """The Registration service, with the bookkeeping of kubelet 1.34, flaws included."""

    def __init__(self, folder: Path) -> None:
        self.clients: dict[str, PluginClient] = {}
        self.devices: dict[str, Sequence[Advertised]] = {}
        self.registrations: Counter[str] = Counter()
        self.changes = Changes()
        self.hang_up_on_replaced = False
        """Close a resource's last connection when another registers, as a real kubelet does not."""
        self._folder = folder
        self.watches: dict[PluginClient, asyncio.Task[None]] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
        methods = {"Register": grpc.unary_unary_rpc_method_handler(self._register)}
        return grpc.method_handlers_generic_handler("v1beta1.Registration", methods)

    def disconnect(self, resource: str) -> None:
        """Hangs up on the resource's current plugin, and marks its devices unhealthy."""
        if client := self.clients.pop(resource, None):
            self.watches[client].cancel()
            known = self.devices.get(resource, ())
            self.devices[resource] = [replace(device, healthy=False) for device in known]
            self.changes.notify()

    async def clear(self) -> None:
        watches = list(self.watches.values())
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
        self.watches[client] = asyncio.create_task(self._watch(client))
        self.watches[client].add_done_callback(lambda _: self.watches.pop(client))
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
