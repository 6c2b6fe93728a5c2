"""The client of the kubelet's PodResources service: which container holds which device."""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Self

import grpc
from google.protobuf.message import DecodeError

from devplugin.kube import podresources_pb2 as pb
from devplugin.model import Grants, Listing, PodName
from devplugin.model.claims import CLAIM_MARK
from devplugin.model.numa import Block, Inventory, Pinned, Unit
from devplugin.model.pods import merged
from devplugin.system.sockets import dial
from devplugin.system.worker import in_thread

_MAX_ANSWER_BYTES = 64 << 20
_TOKEN_SECONDS = 0.01  # the kubelet's rate limit refills at 100 calls a second
_CAUSES = {
    grpc.StatusCode.DEADLINE_EXCEEDED: "timeout",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "throttled",
}
_KUBELET_NAMES = {b"kubelet", b"kubelite", b"k3s-server", b"k3s-agent"}  # MicroK8s and K3s embed it

_Pod = tuple[PodName, Mapping[str, Grants]]


class Unavailable(Exception):
    """No list came. `cause` is "throttled", "timeout" or "unreachable"."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


class PodResources:
    """The client, as an async context manager. It dials on first use, and after a failure."""

    def __init__(self, kubelet_dir: Path) -> None:
        self._socket = kubelet_dir.absolute() / "pod-resources" / "kubelet.sock"
        self._channel: grpc.aio.Channel | None = None
        self._decoded: dict[bytes, _Pod] = {}
        self._empty: dict[PodName, bytes] = {}
        """How each pod was encoded when it last held nothing."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        channel, self._channel = self._channel, None
        if channel:
            await channel.close()

    def is_mounted(self) -> bool:
        """Whether the socket's folder is there. It outlives the kubelet that made it."""
        return os.access(self._socket.parent, os.F_OK)

    def started(self) -> float | None:
        """The Unix time at which the kubelet made its socket, which it does at each start."""
        try:
            return self._socket.stat().st_mtime
        except OSError:
            return None

    async def list(self, seconds: float, bystanders: Set[PodName] = frozenset()) -> Listing:
        """The kubelet's list as of now, within `seconds`. Raises Unavailable.

        It leaves out the `bystanders` that hold no device, and spends next to no time on them.
        """
        deadline = time.monotonic() + seconds
        cause, may_redial = "timeout", True
        while (left := deadline - time.monotonic()) > 0:
            try:
                return self._decode(await self._call("List", left), bystanders)
            except DecodeError:
                raise Unavailable("unreachable") from None
            except Unavailable as error:
                if cause == "throttled" and error.cause == "timeout":
                    break  # the retries have used up the time
                cause = error.cause
            if cause == "throttled":
                await asyncio.sleep(min(_TOKEN_SECONDS, deadline - time.monotonic()))
            elif cause == "unreachable" and may_redial:
                may_redial = False
            else:
                break
        raise Unavailable(cause)

    async def inventory(self, seconds: float) -> Inventory:
        """All that the kubelet ties to NUMA nodes, and every pod's part of it.

        Raises Unavailable. It never tries again, for admissions draw on the same rate limit.
        """
        allocatable = await self._call("GetAllocatableResources", seconds)
        listed = await self._call("List", seconds)
        try:
            return await in_thread(_decode_inventory, allocatable, listed)
        except DecodeError:
            raise Unavailable("unreachable") from None

    async def _call(self, method: str, seconds: float) -> bytes:
        channel = self._channel = self._channel or dial(self._socket, _MAX_ANSWER_BYTES)
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        call = channel.unary_unary(f"/v1.PodResourcesLister/{method}")
        try:
            return await call(b"", timeout=seconds)
        except grpc.aio.AioRpcError as error:
            cause = _CAUSES.get(error.code(), "unreachable")
        # A channel that has failed sits out its backoff, even if the kubelet is back.
        # It is dropped, not closed: closing would cancel other callers' tasks.
        if cause == "unreachable" and self._channel is channel:
            self._channel = None
        raise Unavailable(cause)

    def _decode(self, answer: bytes, bystanders: Set[PodName]) -> Listing:
        pods = set(pb.ListPodResourcesResponse.FromString(answer).pod_resources[:])
        if len(self._empty) > 2 * len(pods):
            self._empty.clear()  # most of them have gone
        pods.difference_update(map(self._empty.get, bystanders))
        self._decoded = {pod: self._decoded.get(pod) or _decode_pod(pod) for pod in pods}
        listing: dict[PodName, Mapping[str, Grants]] = {}
        for encoded, (name, containers) in self._decoded.items():
            if not any(containers.values()):
                self._empty[name] = encoded
                if name in bystanders:
                    continue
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
        for claim in container.dynamic_resources:
            containers[CLAIM_MARK + claim.claim_name] = merged(
                {CLAIM_MARK + each.driver_name: frozenset([each.device_name])}
                for each in claim.claim_resources
            )
    return PodName(pod.namespace, pod.name), containers


def _merge(one: Mapping[str, Grants], other: Mapping[str, Grants]) -> Mapping[str, Grants]:
    """Joins a pod and its successor of the same name, which may both be listed."""
    return {name: merged([one.get(name, {}), other.get(name, {})]) for name in (*one, *other)}


def _decode_inventory(allocatable: bytes, listing: bytes) -> Inventory:
    # A pod and its successor of the same name may both be listed.
    pods: dict[PodName, list[pb.PodResources]] = {}
    for encoded in pb.ListPodResourcesResponse.FromString(listing).pod_resources:
        pod = pb.PodResources.FromString(encoded)
        pods.setdefault(PodName(pod.namespace, pod.name), []).append(pod)
    whole = pb.AllocatableResourcesResponse.FromString(allocatable)
    return Inventory(
        allocatable=_pinned(whole.cpu_ids, whole.memory, whole.devices),
        pods={name: _held(namesakes) for name, namesakes in pods.items()},
    )


def _held(pods: list[pb.PodResources]) -> Pinned:
    containers = [container for pod in pods for container in pod.containers]
    # Where a pod has memory of its own, its containers' is part of that.
    owners = [owner for pod in pods for owner in ([pod] if pod.memory else pod.containers)]
    return _pinned(
        [*(n for pod in pods for n in pod.cpu_ids), *(n for c in containers for n in c.cpu_ids)],
        (block for owner in owners for block in owner.memory),
        (entry for container in containers for entry in container.devices),
    )


def _pinned(
    cpus: Iterable[int],
    memory: Iterable[pb.ContainerMemory],
    devices: Iterable[pb.ContainerDevices],
) -> Pinned:
    return Pinned(
        cpus=frozenset(cpus),
        memory=tuple(
            Block(block.memory_type, block.size, tuple(node.ID for node in block.topology.nodes))
            for block in memory
        ),
        units=frozenset(
            Unit(entry.resource_name, id_, node.ID)
            for entry in devices
            for id_ in entry.device_ids
            for node in entry.topology.nodes
        ),
    )


def kubelet_runs(proc: Path) -> bool:
    """Whether a kubelet runs here, wherever its folder is.

    A wrong --kubelet-dir would otherwise pass for a host on which no pod holds anything.
    """
    for process in proc.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_bytes().strip() in _KUBELET_NAMES:
                return True
    return False
