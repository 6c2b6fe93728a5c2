"""Time-slicing, GPU memory and MIG, from the kubelet's side."""

import pytest

from devplugin.model import ContainerSpec, Role
from devplugin.tools.simulator import PluginFault
from devplugin.topology.builtin import MACHINES
from tests.support.daemon import any_node
from tests.support.machines import by_name, with_mig
from tests.support.plugin import GPU, NIC, container, eventually, in_loop, pod

MEMORY = "devplugin/gpu-memory"
SHARED_RAILS = {"include": "rails", "pools": {"mode": "shared", "shares": 4}}
HGX = by_name(MACHINES["hgx-h100"]())


async def gpus(n, wants):
    return (await n.allocate(wants)).env["NVIDIA_VISIBLE_DEVICES"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("distributed", "GPU0 GPU1 GPU2 GPU3 GPU0"), ("packed", "GPU0 GPU0 GPU0 GPU1 GPU1")],
)
@in_loop
async def test_replicas_follow_the_policy(policy, expected):
    async with any_node({"gpus": {"timeSlicing": {"replicas": 3, "policy": policy}}}, "gb200") as n:
        assert [await gpus(n, {GPU: 1}) for _ in range(5)] == expected.split()


@in_loop
async def test_several_replicas_are_distinct_gpus_where_possible():
    config = {"gpus": {"timeSlicing": {"replicas": 4, "policy": "packed"}}}
    async with any_node(config, "gb200") as n:
        assert await gpus(n, {GPU: 2}) == "GPU0,GPU1"
        assert await gpus(n, {GPU: 6}) == "GPU0,GPU1,GPU2,GPU3"


@in_loop
async def test_one_unused_gpu_does_not_draw_a_pod_to_its_used_neighbours():
    async with any_node({"gpus": {"timeSlicing": {"replicas": 4}}}) as n:
        await n.allocate({GPU: 3})
        assert await gpus(n, {GPU: 4}) == "GPU4,GPU5,GPU6,GPU7"


@pytest.mark.parametrize("order", [(GPU, NIC), (NIC, GPU)])
@in_loop
async def test_every_replica_gets_a_share_of_the_nic_on_its_switch(order):
    async with any_node({"gpus": {"timeSlicing": {"replicas": 4}}, "nics": SHARED_RAILS}) as n:
        for count in 8, 1, 2, 4, 1, 8, 2, 4, 1, 1:
            got = await n.allocate({GPU: count, NIC: count}, order)
            names = f"{got.env['NVIDIA_VISIBLE_DEVICES']},{got.env['DEVPLUGIN_RDMA_DEVICES']}"
            assert n.quality(names.split(",")).gpudirect_pairs == count
        assert n.kubelet.free(GPU) == []


@in_loop
async def test_a_fault_marks_every_replica():
    config = {"gpus": {"timeSlicing": {"replicas": 4}}, "health": {"cordon": "GPU2"}}
    async with any_node(config) as n:
        listed = await n.kubelet.wait_for(GPU)
        assert [d.id for d in listed if not d.healthy] == [f"GPU2::{i}" for i in range(4)]


@in_loop
async def test_memory_goes_to_the_tightest_fit_and_the_container_is_told_its_share():
    async with any_node({"gpus": {"memory": {"devices": ["GPU[67]"]}}}) as n:
        assert len(await n.kubelet.wait_for(GPU)) == 6
        assert [await gpus(n, {MEMORY: size}) for size in (50, 60, 15)] == ["GPU6", "GPU7", "GPU7"]
        assert (await n.allocate({MEMORY: 20, NIC: 1})).env == {
            "DEVPLUGIN_GPUS": "GPU6",
            "DEVPLUGIN_NUMA_NODES": "1",
            "NVIDIA_VISIBLE_DEVICES": "GPU6",
            "DEVPLUGIN_GPU_MEMORY_MIB": "20480",
            "DEVPLUGIN_GPU_MEMORY_FRACTION": "0.25",
            "DEVPLUGIN_RDMA_DEVICES": "mlx5_7",
            "NCCL_IB_HCA": "=mlx5_7",
        }
        with pytest.raises(PluginFault, match=r"must be on one GPU, but .* GPU6, GPU7"):
            await n.allocate({MEMORY: 12})
        await eventually(
            lambda: any(e["reason"] == "AllocationRefused" for e in n.api.posted_events)
        )
        assert await gpus(n, {MEMORY: 10}) == "GPU6"


@in_loop
async def test_an_init_container_takes_memory_where_the_app_will_fit():
    async with any_node({"gpus": {"memory": {"devices": ["GPU6", "GPU7"]}}}) as n:
        await n.allocate({MEMORY: 70})
        init = ContainerSpec(name="init", role=Role.INIT, wants={MEMORY: 5})
        got = await n.kubelet.admit(pod("p", init, ContainerSpec(name="app", wants={MEMORY: 40})))
        assert [each.env["NVIDIA_VISIBLE_DEVICES"] for each in got.values()] == ["GPU7", "GPU7"]


@pytest.mark.parametrize(
    ("taken", "first", "sizes"), [(20, Role.APP, (30, 50, 55)), (60, Role.INIT, (10, 60, 20))]
)
@in_loop
async def test_a_containers_memory_leaves_room_for_the_rest_of_its_pod(taken, first, sizes):
    async with any_node({"gpus": {"memory": {"devices": ["GPU6", "GPU7"]}}}) as n:
        await n.allocate({MEMORY: taken})
        containers = (
            ContainerSpec(name=f"c{i}", role=Role.APP if i else first, wants={MEMORY: size})
            for i, size in enumerate(sizes)
        )
        got = await n.kubelet.admit(pod("p", *containers))
        assert [each.env["NVIDIA_VISIBLE_DEVICES"] for each in got.values()] == [
            "GPU7",
            "GPU7",
            "GPU6",
        ]


@in_loop
async def test_a_pod_that_fits_exactly_is_admitted():
    async with any_node({"gpus": {"memory": {"devices": "*"}}}) as n:
        await n.kubelet.wait_for(MEMORY)
        sizes = [10] * 8 + [70] * 8
        containers = (
            ContainerSpec(name=f"c{i}", wants={MEMORY: size}) for i, size in enumerate(sizes)
        )
        await n.kubelet.admit(pod("p", *containers))
        assert n.kubelet.free(MEMORY) == []


@in_loop
async def test_packed_replicas_are_packed_within_a_pod_too():
    async with any_node({"gpus": {"timeSlicing": {"replicas": 4, "policy": "packed"}}}) as n:
        await n.kubelet.wait_for(GPU)
        got = await n.kubelet.admit(pod("p", *(container(name, gpus=1) for name in "abc")))
        assert {each.env["NVIDIA_VISIBLE_DEVICES"] for each in got.values()} == {"GPU0"}


@in_loop
async def test_a_presumed_spec_never_leaves_a_container_without_its_list_of_gpus():
    async with any_node({"gpus": {"memory": {"devices": "GPU7"}}}) as n:
        await n.kubelet.wait_for(GPU)
        n.api.put(pod("waiting", ContainerSpec(name="main", wants={GPU: 1, MEMORY: 1})))
        await n.allocate({NIC: 1})  # by now the watch has the waiting pod
        n.kubelet.list_gone = True
        answer = await n.kubelet.registry.clients[GPU].allocate(["GPU0"])
        assert answer.env == {
            "NVIDIA_VISIBLE_DEVICES": "GPU0",
            "DEVPLUGIN_GPUS": "GPU0",
            "DEVPLUGIN_NUMA_NODES": "0",
        }


@pytest.mark.parametrize("order", [(GPU, MEMORY), (MEMORY, GPU)])
@in_loop
async def test_two_kinds_of_gpu_in_one_container_make_one_list(order):
    async with any_node({"gpus": {"memory": {"devices": "GPU0"}}}, "gb200") as n:
        got = await n.allocate({GPU: 1, MEMORY: 1}, order)
        assert got.env["NVIDIA_VISIBLE_DEVICES"] == "GPU0,GPU1"


@in_loop
async def test_a_mig_instance_has_its_parents_nic():
    machine = with_mig(HGX, {"GPU5": ["3g.40gb", "1g.10gb+me", "1g.10gb"], "GPU6": ["3g.40gb"]})
    async with any_node({"gpus": {"mig": "mixed"}}, machine) as n:
        small = "nvidia.com/mig-1g.10gb.me"
        got = await n.allocate({small: 1, NIC: 1}, order=[NIC])
        assert got.env["NVIDIA_VISIBLE_DEVICES"] == machine.gpus[5].mig[1].id
        assert got.ids[NIC] == ("mlx5_6",)
        got = await n.allocate({"nvidia.com/mig-3g.40gb": 1, NIC: 1})
        assert got.env["NVIDIA_VISIBLE_DEVICES"] == machine.gpus[6].mig[0].id
        assert "GPU6:0" in await n.command("status")
