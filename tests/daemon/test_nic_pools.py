"""NICs that are shared, pooled, or come with GPUs."""

import json

import pytest

from devplugin.model import Snapshot
from devplugin.topology.builtin import MACHINES
from tests.support.daemon import any_node, bench
from tests.support.machines import by_name, with_vfs
from tests.support.plugin import GPU, NIC, entries, eventually, in_loop, plugin

RAILS = ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3", "mlx5_5", "mlx5_6", "mlx5_7", "mlx5_8"]
POOL = {"mode": "pool", "shares": 63}
BOTH_ORDERS = pytest.mark.parametrize("order", [(GPU, NIC), (NIC, GPU)])


def nics(got):
    return got.env["DEVPLUGIN_RDMA_DEVICES"].split(",")


def uverbs(got):
    return sorted(node.host_path.rpartition("/")[2] for node in got.device_nodes)


@in_loop
async def test_shared_nics_are_the_nearest_and_then_the_least_loaded():
    config = {"nics": {"include": "rails", "pools": {"mode": "shared", "shares": 8}}}
    async with any_node(config, "dgx-a100") as n:
        assert [nics(await n.allocate({NIC: 1})) for _ in range(2)] == [["mlx5_0"], ["mlx5_1"]]
        got = await n.allocate({GPU: 8, NIC: 4})
        assert n.quality([*got.ids[GPU], *nics(got)]).gpus_with_near_nic == 8
        assert len(set(nics(await n.allocate({NIC: 8})))) == 8


@pytest.mark.parametrize("api", [True, False])
@in_loop
async def test_any_request_of_a_pool_gets_every_nic_in_service(api):
    config = {"nics": {"include": "rails", "pools": POOL}, "health": {"cordon": "mlx5_0"}}
    async with any_node(config, api=api) as n:
        listed = await n.kubelet.wait_for(NIC)
        assert [(d.id, d.numa_nodes) for d in listed] == [(str(i), ()) for i in range(63)]
        assert nics(await n.allocate({NIC: 1}, name="one")) == RAILS[1:]
        assert nics(await n.allocate({GPU: 2, NIC: 5})) == RAILS[1:]
        assert "default/one" in await n.command("status")


@BOTH_ORDERS
@in_loop
async def test_a_near_pool_gives_the_nics_of_the_gpus(order):
    config = {"nics": {"pools": POOL | {"near": True}}}
    async with bench("hgx-h100", config) as n, n.serving(Snapshot(machine=n.machine)):
        await n.allocate({GPU: 4})
        got = await n.allocate({GPU: 2, NIC: 1}, order)
        assert (nics(got), uverbs(got)) == (["mlx5_5", "mlx5_6"], ["uverbs5", "uverbs6"])
        assert len(nics(await n.allocate({NIC: 1}))) == 10


@BOTH_ORDERS
@in_loop
async def test_without_a_spec_a_near_pool_gives_all_and_lists_none(order):
    config = {"nics": {"pools": POOL | {"near": True}}}
    async with bench("hgx-h100", config) as n, n.serving(Snapshot(machine=n.machine), api=False):
        got = await n.allocate({GPU: 2, NIC: 1}, order)
        assert len(uverbs(got)) == 10
        assert got.env.keys() == {
            "NVIDIA_VISIBLE_DEVICES",
            "DEVPLUGIN_GPUS",
            "DEVPLUGIN_NUMA_NODES",
        }


@pytest.mark.parametrize("mode", [{}, {"mode": "shared", "shares": 2}, POOL])
@in_loop
async def test_gpus_follow_the_rails_and_one_answer_lists_them_all(mode):
    pools = [{"resource": f"rdma/r{i}", "include": {"name": n}} | mode for i, n in enumerate(RAILS)]
    async with any_node({"nics": {"pools": pools}}) as n:
        got = await n.allocate({GPU: 2, "rdma/r2": 1, "rdma/r7": 1}, order=[GPU])
        assert (got.ids[GPU], nics(got)) == (("GPU2", "GPU7"), ["mlx5_2", "mlx5_8"])
        await n.delete("pod-0")
        got = await n.allocate({GPU: 8} | {pool["resource"]: 1 for pool in pools})
        assert nics(got) == RAILS
        assert sum("NCCL_IB_HCA" in answer.env for answer in got.answers) == 1


@in_loop
async def test_without_a_spec_several_pools_list_nothing():
    pools = [{"include": "rails"}, {"resource": "rdma/storage"} | POOL]
    async with any_node({"nics": {"pools": pools}}, api=False) as n:
        assert (await n.allocate({NIC: 1, "rdma/storage": 1})).env == {}


@pytest.mark.parametrize("api", [True, False])
@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ("hgx-h100", {1: [0], 2: [1, 2], 4: [5, 6, 7, 8]}),
        ("dgx-a100", {1: [0], 2: [2, 3]}),
        ("dgx-1", {4: [0, 1], 1: [2]}),
    ],
)
@in_loop
async def test_accompanying_nics_are_in_the_nodes_ratio(machine, expected, api):
    config = {"nics": {"include": "rails", "pools": [], "accompany": {"enabled": True}}}
    async with any_node(config, machine, api) as n:
        for count, numbers in expected.items():
            assert nics(await n.allocate({GPU: count})) == [f"mlx5_{i}" for i in numbers]


@pytest.mark.parametrize(
    ("machine", "ids", "expected"),
    [("dgx-1", ["GPU0", "GPU3"], "mlx5_0,mlx5_1"), ("dgx-a100", ["GPU1"], "mlx5_1")],
)
@in_loop
async def test_accompanying_nics_cover_every_switch_and_neighbours_differ(machine, ids, expected):
    config = {"nics": {"include": "rails", "pools": [], "accompany": {"enabled": True}}}
    async with any_node(config, machine) as n:
        await n.kubelet.wait_for(GPU)
        answer = await n.kubelet.registry.clients[GPU].allocate(ids)
        assert answer.env["DEVPLUGIN_RDMA_DEVICES"] == expected


@in_loop
async def test_a_container_that_asks_for_nics_is_not_accompanied():
    storage = {"model": "101d"}
    accompany = {"enabled": True, "exclude": storage}
    async with any_node({"nics": {"pools": {"include": storage}, "accompany": accompany}}) as n:
        assert nics(await n.allocate({GPU: 1})) == ["mlx5_0"]
        assert nics(await n.allocate({GPU: 1, NIC: 1})) == ["mlx5_4"]


@in_loop
async def test_nics_follow_the_gpus_of_another_plugin():
    async with (
        any_node({"gpus": {"enabled": False}}) as n,
        plugin(n.root, {GPU: entries("GPU5", "GPU6")}),
    ):
        got = await n.allocate({GPU: 2, NIC: 2}, order=[GPU])
        assert nics(got) == ["mlx5_6", "mlx5_7"]
        [decision] = json.loads(await n.command("status", "-o", "json"))["decisions"]
        assert (decision["quality"]["gpudirect_pairs"], decision["shortfall"]) == (2, [])


@in_loop
async def test_several_gpus_with_one_exclusive_nic_get_a_warning():
    async with any_node("version: 1") as n:
        await n.allocate({GPU: 1, NIC: 1})
        await n.allocate({GPU: 2, NIC: 2})
        await n.allocate({GPU: 4, NIC: 1}, name="mellanox-habit")
        await eventually(n.events)
        warned = [(name, reason) for reason, name in n.events()]
        assert warned == [("mellanox-habit", "SingleNIC")]


@in_loop
async def test_a_gpu_is_accompanied_by_all_its_own_nics():
    async with any_node({"nics": {"pools": [], "accompany": {"enabled": True}}}, "aws-p5") as n:
        for gpus in 1, 2, 4:
            got = await n.allocate({GPU: gpus})
            assert n.quality([*got.ids[GPU], *nics(got)]).near_nics == len(nics(got)) == 4 * gpus


@in_loop
async def test_a_gpu_is_accompanied_by_one_vf_of_its_own_card():
    config = {"nics": {"include": "rails", "pools": [], "accompany": {"enabled": True}}}
    async with any_node(config, with_vfs(by_name(MACHINES["hgx-h100"]()), 4)) as n:
        assert [name[:7] for name in nics(await n.allocate({GPU: 2}))] == ["mlx5_0v", "mlx5_1v"]


@in_loop
async def test_a_pf_that_a_pod_holds_stays_and_its_vfs_wait_for_that_pod():
    machine = with_vfs(MACHINES["gb200"](), 2, keep_pfs=True)
    async with any_node({"nics": {"exclude": {"virtual": True}}}, machine) as n:
        [pf] = (await n.allocate({NIC: 1}, name="holder")).ids[NIC]
        n.configure({})
        listed = await n.kubelet.wait_for(NIC, lambda listed: len(listed) > 4)
        assert [(d.id, d.healthy) for d in listed if machine.devices[d.id].link == pf] == [
            (pf, True)
        ]
        await n.delete("holder")
        listed = await n.kubelet.wait_for(NIC, lambda listed: len(listed) == 8)
        assert all(machine.devices[d.id].physical_function for d in listed)
