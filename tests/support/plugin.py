"""A plain plugin on a simulated kubelet, and builders for its pods."""

import asyncio
import contextlib
import functools
import random
import tempfile
from pathlib import Path

from devplugin.edits import ContainerEdits, DeviceNode
from devplugin.frontends.deviceplugin.deviceplugin_pb2 import RegisterRequest
from devplugin.frontends.deviceplugin.plugin import Endpoints
from devplugin.frontends.deviceplugin.service import Refused, Service
from devplugin.kube import Pods, connect
from devplugin.model import ContainerSpec, PodName, PodSpec, Role
from devplugin.node.idle_gate import IdleGate
from devplugin.resources import AdvertisedDevice
from devplugin.system.changes import Changes
from devplugin.system.sockets import dial, serve
from devplugin.tools.simulator import Kubelet

GPU, NIC = "nvidia.com/gpu", "rdma/hca"


def in_loop(test):
    """Runs an async test, with a limit in case it hangs."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


async def eventually(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@contextlib.contextmanager
def short_folder():
    """pytest's own folders are too long for Unix sockets. The name must survive being in a URI."""
    with tempfile.TemporaryDirectory(prefix="k %41?", dir="/tmp") as folder:
        yield Path(folder)


def entries(*ids, healthy=True, numa_node=None):
    return [
        AdvertisedDevice(
            id=id_, candidate_id=id_, device=None, healthy=healthy, numa_node=numa_node
        )
        for id_ in ids
    ]


def container(name="main", role=Role.APP, gpus=0, nics=0):
    wants = {resource: n for resource, n in {GPU: gpus, NIC: nics}.items() if n}
    return ContainerSpec(name=name, role=role, wants=wants)


def pod(name, *containers, uid=None, **fields):
    containers = containers or (container(gpus=1),)
    return PodSpec(name=PodName("default", name), uid=uid or name, containers=containers, **fields)


LISTS = {GPU: entries("g0", "g1", "g2", "g3"), NIC: entries("n0", "n1")}


class LowestFirst:
    def __init__(self):
        self.calls = []

    async def prefer(self, resource, available, must_include, size):
        self.calls.append(("prefer", resource, sorted(must_include), size))
        if not 0 < size <= len(available):
            raise Refused(f"cannot pick {size} of {available}")
        return [*must_include, *sorted({*available} - {*must_include})][:size]

    async def take_over(self):
        pass

    async def allocate(self, resource, ids):
        self.calls.append(("allocate", resource, sorted(ids)))
        nodes = (DeviceNode(container_path=f"/dev/{i}", host_path=f"/host/{i}") for i in ids)
        return ContainerEdits(env={resource: ",".join(ids)}, device_nodes=tuple(nodes))


@contextlib.asynccontextmanager
async def plugin(root, lists=LISTS, backend=None):
    plugins = Endpoints(root, backend or LowestFirst(), IdleGate())
    plugins.advertise(lists)
    async with running(plugins.run()):
        yield plugins


@contextlib.asynccontextmanager
async def foreign_plugin(root, resource, *ids):
    """Somebody else's plugin, which registers once. Yields the path of its socket."""
    service = Service(resource, LowestFirst(), Changes(), IdleGate())
    service.advertise(entries(*ids))
    path = root / "device-plugins/vendor.sock"
    server = await serve(path, service.handler())
    try:
        request = RegisterRequest(version="v1beta1", endpoint=path.name, resource_name=resource)
        async with dial(path.with_name("kubelet.sock")) as channel:
            await channel.unary_unary("/v1beta1.Registration/Register")(request.SerializeToString())
        yield path
    finally:
        await server.stop(None)


@contextlib.asynccontextmanager
async def served(backend=None, api=None):
    """A kubelet and the plugin, once both resources are listed."""
    with short_folder() as root:
        async with (
            Kubelet(root, random.Random(1), api) as kubelet,
            plugin(root, backend=backend) as plugins,
        ):
            await kubelet.wait_for(GPU)
            await kubelet.wait_for(NIC)
            yield kubelet, plugins


@contextlib.asynccontextmanager
async def watching(server, wait=True, **options):
    api = connect(server.kubeconfig, server.node_name)
    pods = Pods(api, **options)
    async with running(pods.watch.run()):
        await eventually(lambda: pods.watching or not wait)
        yield pods
    await api.close()
