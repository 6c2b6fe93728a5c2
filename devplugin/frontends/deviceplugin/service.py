"""The five calls of the DevicePlugin service, for one resource."""

import functools
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Protocol, TypeAlias

import grpc
from google.protobuf.message import DecodeError, Message

from devplugin.edits import ContainerEdits
from devplugin.frontends.deviceplugin import deviceplugin_pb2 as pb
from devplugin.node.idle_gate import IdleGate
from devplugin.resources import AdvertisedId
from devplugin.system.changes import Changes
from devplugin.system.sockets import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)

OPTIONS = pb.DevicePluginOptions(get_preferred_allocation_available=True)
# A status travels in a header, and a client drops the call if its headers are too large.
_MAX_STATUS_CHARACTERS = 500
_MAX_STREAMS = 64

_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


class Refused(Exception):
    """A call that is malformed, or whose grant would do harm. It fails the pod.

    The kubelet gets INVALID_ARGUMENT and this message.
    """


class Backend(Protocol):
    """Answers the two calls that choose and grant devices, within `CALL_SECONDS`."""

    async def prefer(
        self, resource: str, available: Sequence[str], must_include: Sequence[str], size: int
    ) -> Sequence[str]: ...

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerEdits: ...

    async def take_over(self) -> None:
        """Catches up with another instance, which has been answering these calls in our place."""


class Service:
    """One resource's gRPC handlers. `idle_gate` hears of each call."""

    def __init__(
        self, resource: str, backend: Backend, changes: Changes, idle_gate: IdleGate
    ) -> None:
        self._idle_gate = idle_gate
        self.resource = resource
        self.streams_opened = 0
        self.streaming = False
        """Whether the newest stream is live. A kubelet leaves open those that it has replaced."""
        self.closed = False
        self.backend = backend
        self._changes = changes
        self._devices = b""
        self._edition = 0
        """Goes up whenever the streams are to send `_devices`."""
        self._open_streams = 0
        self._calls_under_way = 0

    def advertise(self, entries: Sequence[AdvertisedId]) -> None:
        devices = pb.ListAndWatchResponse(devices=_devices(entries)).SerializeToString()
        if devices == self._devices:
            return
        if len(devices) > MAX_MESSAGE_BYTES:
            log.error("%s has %d IDs, more than a kubelet can take", self.resource, len(entries))
        self._devices = devices
        self.send_again()

    def send_again(self) -> None:
        """Has each stream send the list, changed or not."""
        self._edition += 1
        self._changes.notify()

    @property
    def cluttered(self) -> bool:
        """Whether the kubelet has left so many old streams open that they should be ended now."""
        return self._open_streams > _MAX_STREAMS and not self._calls_under_way

    def close(self) -> None:
        """Ends each stream once it has sent the latest list and no call is under way."""
        self.closed = True
        self._changes.notify()

    def handler(self, muted: Callable[[], bool] = lambda: False) -> grpc.GenericRpcHandler:
        """The calls, for a server. While `muted`, a stream sends nothing after its first list."""
        list_and_watch = functools.partial(self._list_and_watch, muted)
        methods = {
            "GetDevicePluginOptions": self._unary(self._options),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
            "GetPreferredAllocation": self._unary(self._prefer),
            "Allocate": self._unary(self._allocate),
            "PreStartContainer": self._unary(self._pre_start),
        }
        return grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)

    def _unary(
        self, method: Callable[[bytes], Awaitable[Message]]
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        async def handle(request: bytes, context: _Context) -> bytes:
            self._calls_under_way += 1
            # It runs once the answer has been sent. The stubs admit no callable here.
            context.add_done_callback(self._end_call)  # type: ignore[arg-type]
            try:
                with self._idle_gate.call():
                    return (await method(request)).SerializeToString()
            except (Refused, DecodeError) as error:
                context.set_code(grpc.StatusCode.INVALID_ARGUMENT)
                context.set_details(str(error)[:_MAX_STATUS_CHARACTERS])
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    def _end_call(self, _: object) -> None:
        self._calls_under_way -= 1
        if self.closed:
            self._changes.notify()

    def _may_hang_up(self) -> bool:
        # When a stream ends the kubelet closes the connection, failing any call that is on it.
        return self.closed and not self._calls_under_way

    async def _options(self, _: bytes) -> Message:
        return OPTIONS

    async def _list_and_watch(self, muted: Callable[[], bool], _: bytes, context: _Context) -> None:
        self.streams_opened += 1
        self._open_streams += 1
        number = self.streams_opened
        self.streaming = True
        self._changes.notify()
        sent = None

        def has_news() -> bool:
            return self._may_hang_up() or sent != self._edition

        try:
            while sent != self._edition or not self._may_hang_up():
                if sent != self._edition:
                    first, sent = sent is None, self._edition
                    if first or not muted():
                        await context.write(self._devices)
                await self._changes.until(has_news)
        finally:
            self._open_streams -= 1
            if number == self.streams_opened:
                self.streaming = False
                self._changes.notify()

    async def _prefer(self, request: bytes) -> Message:
        response = pb.PreferredAllocationResponse()
        for wanted in pb.PreferredAllocationRequest.FromString(request).container_requests:
            ids = await self.backend.prefer(
                self.resource,
                wanted.available_deviceIDs[:],
                wanted.must_include_deviceIDs[:],
                wanted.allocation_size,
            )
            response.container_responses.add(deviceIDs=ids)
        return response

    async def _allocate(self, request: bytes) -> Message:
        response = pb.AllocateResponse()
        for wanted in pb.AllocateRequest.FromString(request).container_requests:
            edits = await self.backend.allocate(self.resource, wanted.devices_ids[:])
            answer = response.container_responses.add(envs=edits.env, annotations=edits.annotations)
            for mount in edits.mounts:
                answer.mounts.add(container_path=mount.container_path, host_path=mount.host_path)
            for name in edits.cdi_devices:
                answer.cdi_devices.add(name=name)
            for node in edits.device_nodes:
                answer.devices.add(
                    container_path=node.container_path,
                    host_path=node.host_path,
                    permissions=node.permissions,
                )
        return response

    async def _pre_start(self, _: bytes) -> Message:
        return pb.PreStartContainerResponse()


def _devices(entries: Sequence[AdvertisedId]) -> Iterator[pb.Device]:
    for entry in entries:
        device = pb.Device(ID=entry.id, health="Healthy" if entry.healthy else "Unhealthy")
        for node in entry.any_of if entry.numa_node is None else [entry.numa_node]:
            device.topology.nodes.add(ID=node)
        yield device
