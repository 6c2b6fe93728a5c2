import asyncio

import pytest

from devplugin.edits import ContainerEdits, DeviceNode
from devplugin.kube.podresources import PodResources
from devplugin.model import Role
from devplugin.tools.simulator import ApiServer, PluginFault, Rejected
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


class ClashingNodes(LowestFirst):
    async def allocate(self, resource, ids):
        node = DeviceNode(container_path="/dev/x", host_path=resource)
        return ContainerEdits(env={}, device_nodes=(node,))


@pytest.mark.parametrize(
    ("backend", "fault"), [(Invents, "g9"), (ClashingEnv, "set X"), (ClashingNodes, "/dev/x")]
)
@in_loop
async def test_a_bad_answer_fails_loudly(backend, fault):
    async with served(backend()) as (kubelet, _):
        with pytest.raises(PluginFault, match=fault):
            await kubelet.admit(pod("a", container(gpus=1, nics=1)))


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
