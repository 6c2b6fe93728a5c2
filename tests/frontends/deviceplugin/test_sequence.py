"""One list and one search for each container, and no plan handed on to another pod."""

import asyncio
from functools import partial
from unittest.mock import Mock, patch

import pytest

from devplugin.model import ContainerSpec, PodName, Role
from devplugin.node import sandbox
from devplugin.node.timeouts import NodeTimeouts
from devplugin.tools.simulator import PluginFault, Rejected
from devplugin.tools.simulator.registry import PluginClient
from tests.daemon.test_co_allocation import either_order
from tests.support.daemon import bench, node
from tests.support.plugin import GPU, NIC, container, eventually, in_loop, pod


@pytest.fixture
def searches(monkeypatch):
    monkeypatch.setattr(sandbox, "decide", counting := Mock(wraps=sandbox.decide))
    return counting


async def holders(n):
    devices = (await n.status())["devices"]
    return {device["name"]: device["holders"] for device in devices if device["holders"]}


@either_order
@pytest.mark.parametrize(
    "containers",
    [
        [container(gpus=2, nics=2)],
        [container("a", gpus=1, nics=1), container("b", gpus=2, nics=2)],
        [container("first", gpus=1, nics=1, role=Role.INIT), container(gpus=3, nics=3)],
    ],
    ids=["one", "two", "init"],
)
@in_loop
async def test_each_container_costs_one_list_and_one_search(containers, order, searches):
    async with bench("hgx-h100") as n, n.serving(timeouts=NodeTimeouts(poll_seconds=600)):
        await n.offered()
        before = n.kubelet.lists
        await n.kubelet.admit(pod("p", *containers), order)
        assert (n.kubelet.lists - before, searches.call_count) == (len(containers),) * 2


@pytest.mark.parametrize("short", [NIC, "example.com/other"])
@in_loop
async def test_a_pod_that_is_rejected_half_way_passes_nothing_to_the_next(short):
    """The next pod's first call is the very one that the rejected pod's second would have been."""
    async with node() as n:
        await n.admit(nics=9 if short == NIC else 1, name="blocker")
        wants = {GPU: 2, NIC: 2} | {short: 2}
        n.api.put(rejected := pod("rejected", ContainerSpec(name="main", wants=wants)))
        await asyncio.sleep(0.05)  # the watch delivers it, and then never that it has failed
        n.api.hold_watches()
        with pytest.raises(Rejected):
            await n.kubelet.admit(rejected, (GPU, short))
        n.kubelet.delete(PodName("default", "blocker"))
        got = await n.admit(gpus=1, nics=2, order=(NIC, GPU), name="next")
        decision = (await n.status())["decisions"][-1]
        assert (decision["pod"], decision["fallbacks"]) == ("default/next", [])
        assert await holders(n) == {device: ["default/next"] for device in got}


@in_loop
async def test_nor_does_one_that_is_rejected_since_our_other_resource_is_not_registered():
    async with node() as n:
        n.api.put(rejected := pod("rejected", container(gpus=2, nics=2)))
        await asyncio.sleep(0.05)
        n.api.hold_watches()
        registry = n.kubelet.registry
        with patch.object(PluginClient, "connect", side_effect=PluginFault("not now")):
            registry.disconnect(NIC)
            await eventually(lambda: registry.registrations[NIC] > 1)
            with pytest.raises(Rejected):
                await n.kubelet.admit(rejected, (GPU, NIC))
        await n.kubelet.wait_for(NIC)
        got = await n.admit(gpus=1, nics=2, order=(NIC, GPU), name="next")
        assert await holders(n) == {device: ["default/next"] for device in got}


async def admit_meddling(n, resource, meddle):
    """Two GPUs and then two NICs. `meddle` makes one resource's GetPreferredAllocation."""
    client = n.kubelet.registry.clients[resource]
    client.prefer = partial(meddle, client.prefer)
    return await n.admit(gpus=2, nics=2, order=(GPU, NIC))


@in_loop
async def test_the_nics_follow_gpus_that_the_kubelet_chose_itself():
    async def ignore_the_answer(prefer, *call):
        await prefer(*call)
        return ["GPU1", "GPU6"]

    async with node() as n:
        assert n.quality(await admit_meddling(n, GPU, ignore_the_answer)).gpudirect_pairs == 2


@in_loop
async def test_a_planned_nic_that_the_kubelet_withholds_is_replaced():
    async def withhold(prefer, available, *rest):
        return await prefer([nic for nic in available if nic != "mlx5_0"], *rest)

    async with node() as n:
        assert await admit_meddling(n, NIC, withhold) > {"GPU0", "GPU1", "mlx5_1"}


@in_loop
async def test_a_better_nic_that_has_come_free_is_taken():
    async def free_first(prefer, _, *rest):
        await n.delete("holder")
        return await prefer(n.kubelet.free(NIC), *rest)

    async with node() as n:
        await n.admit(nics=8, name="holder", strategy="first-fit")
        assert n.quality(await admit_meddling(n, NIC, free_first)).gpudirect_pairs == 2
