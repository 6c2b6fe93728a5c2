import asyncio

import grpc
import pytest

from devplugin.edits import DeviceNode
from devplugin.frontends.deviceplugin import deviceplugin_pb2 as pb
from devplugin.tools.simulator import Advertised, PluginFault
from tests.support.plugin import (
    GPU,
    LISTS,
    NIC,
    container,
    entries,
    eventually,
    in_loop,
    pod,
    served,
)


@in_loop
async def test_a_container_gets_what_the_backend_prefers_and_hands_over():
    async with served() as (kubelet, _):
        got = (await kubelet.admit(pod("a", container(gpus=2, nics=1))))["main"]
        assert got.ids == {GPU: ("g0", "g1"), NIC: ("n0",)}
        assert got.env == {GPU: "g0,g1", NIC: "n0"}
        assert DeviceNode(container_path="/dev/n0", host_path="/host/n0") in got.device_nodes
        client = kubelet.registry.clients[GPU]
        assert await client.call("PreStartContainer", pb.PreStartContainerRequest()) == b""


@in_loop
async def test_only_a_changed_list_is_sent_and_it_carries_health_and_numa_node_zero():
    async with served() as (kubelet, plugins):
        nics = kubelet.registry.devices[NIC]
        plugins.advertise(LISTS | {GPU: entries("g0", healthy=False, numa_node=0) + entries("g1")})
        assert await kubelet.wait_for(GPU, lambda devices: len(devices) == 2) == [
            Advertised(id="g0", healthy=False, numa_nodes=(0,)),
            Advertised(id="g1", healthy=True, numa_nodes=()),
        ]
        await kubelet.admit(pod("a", container(nics=1)))
        assert kubelet.registry.devices[NIC] is nics


@in_loop
async def test_a_resource_that_is_gone_is_emptied_and_can_come_back():
    async with served() as (kubelet, plugins):
        socket = kubelet.registry.clients[NIC].socket
        plugins.advertise({GPU: LISTS[GPU]})
        await kubelet.wait_for(NIC, lambda devices: not devices)
        await eventually(lambda: not socket.exists())
        assert plugins.streaming == {GPU: True}
        plugins.advertise(LISTS)
        assert len(await kubelet.wait_for(NIC)) == 2


@pytest.mark.parametrize(
    ("available", "size", "status"),
    [
        (["g0"], 0, "INVALID_ARGUMENT: cannot pick 0"),
        (["\n☃" * 50_000], 2, "INVALID_ARGUMENT: cannot pick 2"),
        (["x" * (5 << 20)], 1, "RESOURCE_EXHAUSTED"),
    ],
)
@in_loop
async def test_a_malformed_call_gets_a_status_and_the_next_works(available, size, status):
    async with served() as (kubelet, _):
        with pytest.raises(PluginFault, match=status):
            await kubelet.registry.clients[GPU].prefer(available, [], size)
        assert (await kubelet.admit(pod("a")))["main"].ids == {GPU: ("g0",)}


@in_loop
async def test_bytes_that_are_no_message_are_an_invalid_argument():
    async with served() as (kubelet, _):
        call = kubelet.registry.clients[GPU].channel.unary_unary("/v1beta1.DevicePlugin/Allocate")
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await call(b"\xff\xff")
        assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT


@in_loop
async def test_a_call_under_way_is_answered_though_its_resource_is_withdrawn():
    class Stuck:
        entered, released = asyncio.Event(), asyncio.Event()

        async def prefer(self, resource, available, must_include, size):
            self.entered.set()
            await self.released.wait()
            return available

    async with served(Stuck()) as (kubelet, plugins):
        call = asyncio.create_task(kubelet.registry.clients[GPU].prefer(["g0"], [], 1))
        await Stuck.entered.wait()
        plugins.advertise({NIC: LISTS[NIC]})
        await kubelet.wait_for(GPU, lambda devices: not devices)
        Stuck.released.set()
        assert await call == ["g0"]
