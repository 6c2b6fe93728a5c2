"""A kubelet that admits pods as 1.34 does under the topology policy `none`, and runs nothing."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import grpc

from devplugin.edits import ContainerEdits, DeviceNode
from devplugin.kube import podresources_pb2 as pb
from devplugin.model import PodName, PodSpec, Role
from devplugin.system.sockets import serve
from devplugin.tools.simulator.apiserver import ApiServer
from devplugin.tools.simulator.registry import Advertised, PluginClient, PluginFault, Registry


class Rejected(Exception):
    """The node lacks the healthy free devices that a pod asks for."""


@dataclass(slots=True)
class AdmittedContainer:
    """What one container got."""

    ids: dict[str, tuple[str, ...]] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    device_nodes: list[DeviceNode] = field(default_factory=list)
    answers: list[ContainerEdits] = field(default_factory=list)

    def add(self, edits: ContainerEdits) -> None:
        """Takes in one resource's answer. Of two that conflict, a real kubelet keeps either."""
        if any(edits.annotations.keys() & earlier.annotations for earlier in self.answers):
            raise PluginFault(f"two answers set one annotation of {[*edits.annotations]}")
        self.answers.append(edits)
        for name, value in edits.env.items():
            if self.env.setdefault(name, value) != value:
                raise PluginFault(f"two answers set {name}: {self.env[name]!r} and {value!r}")
        for node in edits.device_nodes:
            if node in self.device_nodes:
                continue
            if any(other.container_path == node.container_path for other in self.device_nodes):
                raise PluginFault(f"two answers put different devices at {node.container_path}")
            self.device_nodes.append(node)


class Kubelet:
    """A simulated kubelet that serves its sockets under `root`, as an async context manager."""

    def __init__(self, root: Path, rng: random.Random, api: ApiServer | None = None) -> None:
        self.root = root
        self.registry = Registry(root / "device-plugins")
        self.preferred_seconds: list[float] = []
        self.lists = 0
        """How many List calls have come."""
        self.throttled_lists: float = 0
        """How many of the next List calls to refuse as over the rate limit; `math.inf` for all."""
        self.empty_lists: float = 0
        """How many of the next List calls to answer with no pods, as a starting kubelet does."""
        self.list_gone = False
        self.list_delay_seconds = 0.0
        self.delayed_lists = 0
        """How many List calls have begun that delay."""
        self.allocatable = pb.AllocatableResourcesResponse()
        """The node's CPUs and memory, and the devices of plugins that are not simulated."""
        self._rng = rng
        self._api = api
        self._pods: dict[PodName, tuple[PodSpec, dict[str, AdmittedContainer]]] = {}
        self._servers: list[grpc.aio.Server] = []
        self._admitting = asyncio.Lock()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Deletes every socket in the plugin folder, then serves. Admitted pods are kept."""
        for path in self.root.glob("device-plugins/*"):
            if path.is_socket():
                path.unlink(missing_ok=True)
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
        methods = {
            "List": grpc.unary_unary_rpc_method_handler(self._list),
            "GetAllocatableResources": grpc.unary_unary_rpc_method_handler(self._allocatable),
        }
        lister = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
        for name, handler in ("pod-resources", lister), ("device-plugins", self.registry.handler()):
            (self.root / name).mkdir(parents=True, exist_ok=True)
            self._servers.append(await serve(self.root / name / "kubelet.sock", handler))

    async def stop(self) -> None:
        while self._servers:
            await self._servers.pop().stop(None)
        await self.registry.clear()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def wait_for(
        self,
        resource: str,
        predicate: Callable[[Sequence[Advertised]], object] | None = None,
        seconds: float = 15,
    ) -> Sequence[Advertised]:
        """Returns a resource's devices once they meet `predicate`, or else once one is usable."""
        devices = self.registry.devices

        def is_met() -> object:
            if predicate:
                return resource in devices and predicate(devices[resource])
            return resource in self.registry.clients and self._healthy(resource)

        if not await self.registry.changes.until(is_met, seconds):
            raise TimeoutError(f"after {seconds} s, {resource} lists {devices.get(resource)}")
        return devices[resource]

    def free(self, resource: str) -> list[str]:
        """Lists the healthy IDs that no pod holds, even for an init container."""
        allocations = (got for _, pod in self._pods.values() for got in pod.values())
        held = {id_ for got in allocations for id_ in got.ids.get(resource, ())}
        return [id_ for id_ in self._healthy(resource) if id_ not in held]

    async def admit(
        self, pod: PodSpec, order: Sequence[str] | None = None
    ) -> Mapping[str, AdmittedContainer]:
        """Admits a pod, and returns what each container got, by name.

        Resources are allocated in `order`, and any others after them in random order.
        """
        if pod.name in self._pods:
            raise ValueError(f"{pod.name} is already on the node")
        if self._api:
            self._api.put(replace(pod, awaiting_admission=True, finished=False))
        async with self._admitting:
            allocations = {container.name: AdmittedContainer() for container in pod.containers}
            self._pods[pod.name] = pod, allocations
            try:
                await self._allocate_pod(pod, allocations, order or ())
            except BaseException:
                del self._pods[pod.name]
                raise
            finally:
                if self._api:
                    failed = pod.name not in self._pods
                    self._api.put(replace(pod, awaiting_admission=False, finished=failed))
        return allocations

    def delete(self, name: PodName) -> None:
        """Frees a pod's devices. A pod that failed admission is only in the API server."""
        self._pods.pop(name, None)
        if self._api:
            self._api.delete(name)

    async def _allocate_pod(
        self, pod: PodSpec, allocations: Mapping[str, AdmittedContainer], order: Sequence[str]
    ) -> None:
        reusable: dict[str, set[str]] = {}
        for container in pod.containers:
            rest = sorted(container.wants.keys() - order)
            self._rng.shuffle(rest)
            for resource in [*(name for name in order if name in container.wants), *rest]:
                if not (client := self.registry.clients.get(resource)):
                    raise Rejected(f"{pod.name}: no plugin advertises {resource}")
                spare = reusable.setdefault(resource, set())
                ids = await self._choose(client, container.wants[resource], sorted(spare))
                allocations[container.name].add(await client.allocate(ids))
                allocations[container.name].ids[resource] = tuple(ids)
                if container.role is Role.INIT:
                    spare.update(ids)
                else:
                    spare.difference_update(ids)

    async def _choose(self, client: PluginClient, size: int, reusable: list[str]) -> list[str]:
        if len(reusable) >= size:
            return self._rng.sample(reusable, size)
        free = self.free(client.resource)
        available = reusable + free
        if len(available) < size:
            raise Rejected(f"{size} of {client.resource} wanted, {len(available)} available")
        if not client.options.get_preferred_allocation_available:
            return reusable + self._rng.sample(free, size - len(reusable))
        self._rng.shuffle(available)
        started = time.perf_counter()
        ids = await client.prefer(available, reusable, size)
        self.preferred_seconds.append(time.perf_counter() - started)
        return ids

    def _healthy(self, resource: str) -> list[str]:
        return [device.id for device in self.registry.devices.get(resource, ()) if device.healthy]

    async def _allocatable(self, *_: object) -> bytes:
        answer = pb.AllocatableResourcesResponse()
        answer.CopyFrom(self.allocatable)
        for resource, devices in self.registry.devices.items():
            for device in devices:
                if device.healthy:
                    entry = answer.devices.add(resource_name=resource, device_ids=[device.id])
                    entry.topology.nodes.extend(pb.NUMANode(ID=n) for n in device.numa_nodes)
        return answer.SerializeToString()

    async def _list(self, _: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes:
        self.lists += 1
        if self.list_gone:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "switched off")
        if self.throttled_lists > 0:
            self.throttled_lists -= 1
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        if self.list_delay_seconds:
            self.delayed_lists += 1
            await asyncio.sleep(self.list_delay_seconds)
        if self.empty_lists > 0:
            self.empty_lists -= 1
            return b""
        pods = [_listed(*pod) for pod in self._pods.values()]
        random.Random(len(self.preferred_seconds)).shuffle(pods)  # leaves `rng` to admissions
        return pb.ListPodResourcesResponse(pod_resources=pods).SerializeToString()


def _listed(spec: PodSpec, allocations: Mapping[str, AdmittedContainer]) -> bytes:
    pod = pb.PodResources(name=spec.name.name, namespace=spec.name.namespace)
    for container in spec.containers:
        if container.role is not Role.INIT:
            listed = pod.containers.add(name=container.name)
            for resource, ids in allocations[container.name].ids.items():
                for id_ in ids:
                    listed.devices.add(resource_name=resource, device_ids=[id_])
    return pod.SerializeToString()
