"""Asks the kubelet for all that it ties to NUMA nodes, and for every pod's part of it."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from devplugin.kube import podresources_pb2 as pb
from devplugin.kube.podresources import Unavailable
from devplugin.model import PodName
from devplugin.model.numa import Block, Inventory, Pinned, Unit
from devplugin.system.sockets import dial

_MAX_ANSWER_BYTES = 64 << 20
_SECONDS = 5


async def take_inventory(kubelet_dir: Path) -> Inventory:
    """Raises Unavailable. It never tries again, for admissions draw on the same rate limit."""
    answers = []
    try:
        async with dial(_socket(kubelet_dir), _MAX_ANSWER_BYTES) as channel:
            for method in "GetAllocatableResources", "List":
                call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
                call = channel.unary_unary(f"/v1.PodResourcesLister/{method}")
                answers.append(await call(b"", timeout=_SECONDS))
        return await asyncio.to_thread(_decode, *answers)
    except grpc.aio.AioRpcError as error:
        raise Unavailable(error.code().name) from None
    except DecodeError:
        raise Unavailable("an unreadable answer") from None


def _socket(kubelet_dir: Path) -> Path:
    return kubelet_dir.absolute() / "pod-resources" / "kubelet.sock"


def _decode(allocatable: bytes, listing: bytes) -> Inventory:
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
