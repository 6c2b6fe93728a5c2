"""The front end: one socket in `plugins_registry/`, which the kubelet finds and calls.

Each instance has a socket of its own. The kubelet calls the newest that is connected, and finds
them all again when it restarts.
"""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import grpc
from google.protobuf.message import Message
from msgspec import DecodeError

from devplugin.frontends.dra import dra_pb2 as pb
from devplugin.frontends.dra.preparer import Preparer
from devplugin.frontends.dra.records import ClaimRecords
from devplugin.frontends.dra.slices import Slices
from devplugin.kube import ApiError
from devplugin.model import InputError
from devplugin.model.claims import DRIVER, ClaimName
from devplugin.model.errors import printable
from devplugin.node.state import Node
from devplugin.node.timeouts import CALL_SECONDS
from devplugin.system.changes import Changes
from devplugin.system.sockets import remove_abandoned, serve

log = logging.getLogger(__name__)

# The versions of each service have the same messages.
_PLUGIN_VERSIONS = "v1.DRAPlugin", "v1beta1.DRAPlugin"
_HEALTH_VERSION = "v1alpha1.DRAResourceHealth"
_HEALTH_SECONDS = 10  # the kubelet calls a device's health unknown after 30 s without news
_POLL_SECONDS = 0.5
_UNREGISTERED = "the kubelet has not registered the DRA driver"

_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


class Driver:
    """Serves the kubelet, and keeps the slices, while `run` runs."""

    def __init__(
        self,
        kubelet_dir: Path,
        state_dir: Path,
        node_name: str,
        node: Node,
        records: ClaimRecords,
        preparer: Preparer,
        slices: Slices,
    ) -> None:
        self._folder, self._state_dir = kubelet_dir.absolute() / "plugins_registry", state_dir
        self._node_name, self._node = node_name, node
        self._records, self._preparer, self._slices = records, preparer, slices
        self._unregistered: str | None = _UNREGISTERED
        self._changes, self._is_stopping = Changes(), False
        node.subscribe(lambda *_: self._changes.notify())

    @property
    def registered(self) -> bool:
        return self._unregistered is None

    def not_ready(self) -> str | None:
        return self._unregistered or self._slices.not_ready()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._slices.watch.run())
            tasks.create_task(self._slices.run(self._state_dir, lambda: self.registered))
            tasks.create_task(self._records.release_orphans())
            tasks.create_task(self._records.restore_lost())
            while True:
                await self._serve(self._folder / f"{DRIVER}-{secrets.token_hex(4)}.sock")

    async def _serve(self, socket: Path) -> None:
        """Serves until the socket is deleted."""
        self._unregistered, self._is_stopping = _UNREGISTERED, False
        try:
            if not os.access(self._folder, os.W_OK):
                raise OSError(f"{self._folder} is missing, or cannot be written")
            server = await serve(socket, *self._handlers())
        except OSError as error:
            self._unregistered = f"the DRA driver has no socket: {error}"
            await asyncio.sleep(_POLL_SECONDS)
            return
        try:
            while os.access(socket, os.F_OK):
                # The kubelet keeps dialling the socket of an instance that was killed.
                remove_abandoned(set(self._folder.glob(f"{DRIVER}-????????.sock")) - {socket})
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            # Calls under way may finish, or their pods would wait a minute for the next try.
            self._is_stopping = True
            self._changes.notify()
            await server.stop(CALL_SECONDS)

    def _handlers(self) -> Iterator[grpc.GenericRpcHandler]:
        service = grpc.method_handlers_generic_handler
        registration = {
            "GetInfo": _unary(self._info),
            "NotifyRegistrationStatus": _unary(self._told),
        }
        yield service("pluginregistration.Registration", registration)
        calls = {
            "NodePrepareResources": _unary(self._prepare),
            "NodeUnprepareResources": _unary(self._unprepare),
        }
        for version in _PLUGIN_VERSIONS:
            yield service(f"k8s.io.kubelet.pkg.apis.dra.{version}", calls)
        stream: grpc.RpcMethodHandler[bytes, bytes]
        stream = grpc.unary_stream_rpc_method_handler(self._watch_health)
        yield service(_HEALTH_VERSION, {"NodeWatchResources": stream})

    async def _info(self, _: bytes) -> Message:
        versions = [*_PLUGIN_VERSIONS, _HEALTH_VERSION]
        return pb.PluginInfo(type="DRAPlugin", name=DRIVER, supported_versions=versions)

    async def _told(self, request: bytes) -> Message:
        status = pb.RegistrationStatus.FromString(request)
        refusal = f"the kubelet refused the DRA driver: {printable(status.error)[:300]}"
        self._unregistered = None if status.plugin_registered else refusal
        level = logging.INFO if self.registered else logging.WARNING
        log.log(level, "DRA: %s", self._unregistered or "registered with the kubelet")
        return pb.RegistrationStatus()  # empty

    async def _prepare(self, request: bytes) -> Message:
        names = _names(request)
        answer = pb.PrepareResponse(claims={name.uid: pb.PreparedClaim() for name in names})
        try:
            prepared = await self._preparer.prepare(names) if names else []
        except (InputError, ApiError, DecodeError, OSError) as error:
            source = "the API server: " if isinstance(error, ApiError | DecodeError) else ""
            why = printable(f"{source}{error}")[:500]  # the kubelet shows it in an Event
            for name in names:  # they are placed together, or not at all
                log.warning("Cannot prepare the claim %s/%s: %s", name.namespace, name.name, why)
                answer.claims[name.uid].error = why
            return answer
        for claimed, device, cdi_names in prepared:
            # The kubelet does not hold us to the slot's name. The real one shows in PodResources.
            answer.claims[claimed.claim.uid].devices.add(
                request_names=[claimed.request],
                pool_name=self._node_name,
                device_name=device.id,
                cdi_device_ids=cdi_names,
            )
        return answer

    async def _unprepare(self, request: bytes) -> Message:
        await self._records.release(names := _names(request))
        return pb.UnprepareResponse(claims={name.uid: pb.UnpreparedClaim() for name in names})

    async def _watch_health(self, _: bytes, context: _Context) -> None:
        """Tells of every device, under the name that Prepare gives it. A cordon is no fault."""
        while not self._is_stopping:
            resources, answer = self._node.state.resources, pb.HealthResponse()
            for device in resources.machine.devices:
                condition, failed = resources.conditions.get(device), device in resources.failed
                answer.devices.add(
                    device=pb.DeviceIdentifier(pool_name=self._node_name, device_name=device),
                    health=pb.DeviceHealth.UNHEALTHY if failed else pb.DeviceHealth.HEALTHY,
                    last_updated_time=int(time.time()),
                    message=printable(condition.detail) if condition else "",
                )
            await context.write(answer.SerializeToString())
            await self._changes.until(
                lambda: self._is_stopping or self._node.state.resources is not resources,  # noqa: B023
                _HEALTH_SECONDS,
            )


def _unary(method: Callable[[bytes], Awaitable[Message]]) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def handle(request: bytes, _: _Context) -> bytes:
        return (await method(request)).SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle)


def _names(request: bytes) -> list[ClaimName]:
    claims = pb.ClaimsRequest.FromString(request).claims
    return list(dict.fromkeys(ClaimName(each.namespace, each.name, each.uid) for each in claims))
