import asyncio
from unittest.mock import AsyncMock

import grpc
import pytest

from devplugin.edits import ContainerEdits, DeviceNode
from devplugin.frontends.deviceplugin import deviceplugin_pb2 as pb
from devplugin.kube.podresources import PodResources
from devplugin.model import Role
from devplugin.system.sockets import dial
from devplugin.tools.simulator import ApiServer, PluginFault, Rejected
from devplugin.tools.simulator.registry import PluginClient
from tests.support.plugin import (
    GPU,
    NIC,
    LowestFirst,
    container,
    eventually,
    in_loop,
    pod,
    served,
    watching,
)


@pytest.mark.parametrize(
    ("role", "first", "requests", "free"),
    [
        (Role.INIT, 1, [([], 1), (["g0"], 2)], 2),
        (Role.INIT, 4, [([], 4)], 0),
        (Role.SIDECAR, 1, [([], 1), ([], 2)], 1),
    ],
)
@in_loop
async def test_only_an_init_containers_devices_are_reused(role, first, requests, free):
    backend = LowestFirst()
    async with served(backend) as (kubelet, _):
        spec = pod("a", container("first", role, gpus=first), container(gpus=2))
        await kubelet.admit(spec)
        assert [call[2:] for call in backend.calls if call[0] == "prefer"] == requests
        assert len(kubelet.free(GPU)) == free
        async with PodResources(kubelet.root) as resources:
            listed = (await resources.list(10))[spec.name]
        assert ("first" in listed) == (role is Role.SIDECAR)


@in_loop
async def test_admissions_are_serial_and_follow_the_order_given():
    backend = LowestFirst()
    async with served(backend) as (kubelet, _):
        both = container(gpus=1, nics=1)
        await asyncio.gather(
            kubelet.admit(pod("a", both), [NIC, GPU]), kubelet.admit(pod("b", both), [GPU, NIC])
        )
        assert [call[1] for call in backend.calls] == [NIC, NIC, GPU, GPU, GPU, GPU, NIC, NIC]
        assert len(kubelet.preferred_seconds) == 4


@in_loop
async def test_a_pod_rejected_half_way_holds_nothing():
    async with served() as (kubelet, _):
        with pytest.raises(Rejected):
            await kubelet.admit(pod("a", container(gpus=1, nics=3)), [GPU, NIC])
        assert len(kubelet.free(GPU)) == 4


class Invents(LowestFirst):
    async def prefer(self, *_):
        return ["g9"]


class ClashingEnv(LowestFirst):
    async def allocate(self, resource, ids):
        return ContainerEdits(env={"X": resource})


class ClashingAnnotations(LowestFirst):
    async def allocate(self, resource, ids):
        return ContainerEdits(env={}, annotations={"a/b": resource})


class ClashingNodes(LowestFirst):
    async def allocate(self, resource, ids):
        node = DeviceNode(container_path="/dev/x", host_path=resource)
        return ContainerEdits(env={}, device_nodes=(node,))


@pytest.mark.parametrize(
    ("backend", "fault"),
    [
        (Invents, "g9"),
        (ClashingEnv, "set X"),
        (ClashingNodes, "/dev/x"),
        (ClashingAnnotations, "a/b"),
    ],
)
@in_loop
async def test_a_bad_answer_fails_loudly(backend, fault):
    async with served(backend()) as (kubelet, _):
        with pytest.raises(PluginFault, match=fault):
            await kubelet.admit(pod("a", container(gpus=1, nics=1)))


@pytest.mark.parametrize("answer", [["g0"], ["g0", "g0"], ["g1", "g2"], ["g0", "g9"]], ids=str)
@in_loop
async def test_a_preferred_allocation_must_fit_the_request(answer, tmp_path):
    client = PluginClient(GPU, tmp_path / "unused.sock")
    response = pb.PreferredAllocationResponse(container_responses=[{"deviceIDs": answer}])
    client.call = AsyncMock(return_value=response.SerializeToString())
    async with client.channel:
        with pytest.raises(PluginFault, match="asked for 2"):
            await client.prefer(["g0", "g1", "g2"], ["g0"], 2)


@in_loop
async def test_an_allocate_must_answer_for_one_container(tmp_path):
    client = PluginClient(GPU, tmp_path / "unused.sock")
    client.call = AsyncMock(return_value=b"")
    async with client.channel:
        with pytest.raises(PluginFault, match="exactly one container"):
            await client.allocate(["g0"])


@in_loop
async def test_a_pod_is_admitted_only_once():
    async with served() as (kubelet, _):
        await kubelet.admit(pod("a"))
        with pytest.raises(ValueError, match="already on the node"):
            await kubelet.admit(pod("a"))


@pytest.mark.parametrize(("version", "resource"), [("v1", GPU), ("v1beta1", "gpu")])
@in_loop
async def test_a_registration_needs_the_right_version_and_a_domain(version, resource):
    request = pb.RegisterRequest(version=version, resource_name=resource, endpoint="none.sock")
    async with served() as (kubelet, _), dial(kubelet.root / "device-plugins/kubelet.sock") as to:
        with pytest.raises(grpc.aio.AioRpcError, match="unsupported"):
            await to.unary_unary("/v1beta1.Registration/Register")(request.SerializeToString())


@in_loop
async def test_the_api_server_is_kept_in_step(tmp_path):
    spec = pod("a")

    class Looks(LowestFirst):
        async def prefer(self, *args):
            await pods.fetch([spec.name], 10)
            assert pods.specs[spec.name].awaiting_admission
            return await super().prefer(*args)

    async with (
        ApiServer(tmp_path / "kubeconfig") as server,
        watching(server) as pods,
        served(Looks(), server) as (kubelet, _),
    ):
        await kubelet.admit(spec)
        await eventually(lambda: not pods.specs[spec.name].awaiting_admission)
        kubelet.delete(spec.name)
        await eventually(lambda: not pods.specs)
