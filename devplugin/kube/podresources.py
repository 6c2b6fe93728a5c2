"""Asks the kubelet which container holds which device."""

import asyncio
import time
from collections.abc import Mapping
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from devplugin.kube import podresources_pb2 as pb
from devplugin.model import Grants, Listing, PodName
from devplugin.system.sockets import dial

_MAX_ANSWER_BYTES = 64 << 20
_TOKEN_SECONDS = 0.01  # the kubelet's rate limit refills at 100 calls a second

_Pod = tuple[PodName, Mapping[str, Grants]]


class Unavailable(Exception):
    """No list came. `cause` is "throttled", "timeout" or "unreachable"."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


class _Connection:
    def __init__(self, socket: Path) -> None:
        self.channel = dial(socket, _MAX_ANSWER_BYTES)
        self.list: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        self.list = self.channel.unary_unary("/v1.PodResourcesLister/List")


class PodResources:
    def __init__(self, kubelet_dir: Path) -> None:
        self._socket = kubelet_dir.absolute() / "pod-resources" / "kubelet.sock"
        self._connection: _Connection | None = None
        self._decoded: dict[bytes, _Pod] = {}

    async def list(self, seconds: float) -> Listing:
        """The kubelet's list as of now, within `seconds`. Raises Unavailable."""
        deadline = time.monotonic() + seconds
        cause, may_redial = "timeout", True
        while (left := deadline - time.monotonic()) > 0:
            connection = self._connection = self._connection or _Connection(self._socket)
            try:
                return self._decode(await connection.list(b"", timeout=left))
            except DecodeError:
                raise Unavailable("unreachable") from None
            except grpc.aio.AioRpcError as error:
                code = error.code()
            if code is grpc.StatusCode.DEADLINE_EXCEEDED:
                break
            if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
                cause = "throttled"
                await asyncio.sleep(min(_TOKEN_SECONDS, deadline - time.monotonic()))
                continue
            # A channel that has failed sits out its backoff, even if the kubelet is back.
            # It is dropped, not closed: closing would cancel other callers' tasks.
            if self._connection is connection:
                self._connection = None
            if not may_redial:
                raise Unavailable("unreachable")
            cause, may_redial = "unreachable", False
        raise Unavailable(cause)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.channel.close()

    def _decode(self, answer: bytes) -> Listing:
        pods = pb.ListPodResourcesResponse.FromString(answer).pod_resources
        self._decoded = {pod: self._decoded.get(pod) or _decode_pod(pod) for pod in pods}
        listing: dict[PodName, Mapping[str, Grants]] = {}
        for name, containers in self._decoded.values():
            listing[name] = _merge(listing[name], containers) if name in listing else containers
        return listing


def _decode_pod(encoded: bytes) -> _Pod:
    pod = pb.PodResources.FromString(encoded)
    containers: dict[str, Grants] = {}
    for container in pod.containers:
        held: dict[str, list[str]] = {}
        for entry in container.devices:
            held.setdefault(entry.resource_name, []).extend(entry.device_ids)
        containers[container.name] = {name: frozenset(ids) for name, ids in held.items() if ids}
    return PodName(pod.namespace, pod.name), containers


def _merge(one: Mapping[str, Grants], other: Mapping[str, Grants]) -> Mapping[str, Grants]:
    """A pod and its successor of the same name may both be listed. Neither's devices are free."""
    merged = {name: dict(grants) for name, grants in one.items()}
    for name, grants in other.items():
        held = merged.setdefault(name, {})
        for resource, ids in grants.items():
            held[resource] = held.get(resource, frozenset()) | ids
    return merged
