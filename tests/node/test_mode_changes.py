"""The kubelet takes `X`, `X::0` and a renamed `X` for three devices."""

import logging

import pytest

from devplugin.model import Role
from devplugin.tools.simulator import PluginFault
from tests.support.daemon import any_node, bench
from tests.support.plugin import GPU, NIC, container, entries, eventually, in_loop, plugin, pod

MEMORY = "devplugin/gpu-memory"
SLICED = {"gpus": {"timeSlicing": {"replicas": 4}}}
POOLED = {"nics": {"pools": {"mode": "pool", "shares": 9}}}
ACCOMPANIED = {"nics": {"pools": [], "accompany": {"enabled": True}}}


def memory(unit):
    return {"gpus": {"memory": {"devices": "*", "unitMiB": unit}}}


def withheld(listed):
    return {device.id.partition("::")[0] for device in listed if not device.healthy}


@pytest.mark.parametrize(
    ("before", "wants", "after", "resource", "expected"),
    [
        ({}, {GPU: 1}, SLICED, GPU, {"GPU0"}),
        (SLICED, {GPU: 2}, {}, GPU, {"GPU0", "GPU1"}),
        ({}, {GPU: 1}, memory(4096), MEMORY, {"GPU0"}),
        (memory(4096), {MEMORY: 3}, memory(8192), MEMORY, {"GPU0"}),
        ({}, {NIC: 1}, {"nics": {"pools": {"resource": "rdma/ib"}}}, "rdma/ib", {"mlx5_0"}),
        (POOLED, {NIC: 1}, {}, NIC, {"mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"}),
        (ACCOMPANIED, {GPU: 1}, {}, NIC, {"mlx5_0"}),
    ],
)
@in_loop
async def test_a_device_changes_mode_only_once_it_is_unheld(
    before, wants, after, resource, expected
):
    async with any_node(before, "gb200") as n:
        got = await n.allocate(wants, name="old")
        n.configure(after)
        assert withheld(await n.kubelet.wait_for(resource, withheld)) == expected
        listed = n.kubelet.registry.devices[resource]
        assert not any(device.numa_nodes for device in listed if not device.healthy)
        for old, ids in got.ids.items():
            assert {*ids} <= {each.id for each in n.kubelet.registry.devices[old] if each.healthy}
        await n.delete("old")
        await n.kubelet.wait_for(resource, lambda listed: not withheld(listed))


@in_loop
async def test_a_share_beyond_the_new_count_stays_listed_for_its_pod():
    async with any_node(SLICED, "gb200") as n:
        await n.allocate({GPU: 9}, name="old")
        n.configure({"gpus": {"timeSlicing": {"replicas": 2}}})
        listed = await n.kubelet.wait_for(GPU, lambda listed: len(listed) == 9)
        assert all(device.healthy for device in listed)
        await n.delete("old")
        await n.kubelet.wait_for(GPU, lambda listed: len(listed) == 8)


@pytest.mark.parametrize("granter", ["we", "another plugin"])
@in_loop
async def test_a_renamed_resource_is_served_until_its_pods_end_even_across_a_restart(granter):
    async with bench("gb200") as n:
        async with n.serving() if granter == "we" else plugin(n.root, {GPU: entries("GPU2")}):
            held = (await n.allocate({GPU: 1}, name="old")).ids[GPU]
        async with n.serving():
            await n.kubelet.wait_for(NIC)
            await n.command("status")  # it lists the pods, as it does every few seconds
        n.configure({"gpus": {"resource": "example.com/gpu"}})
        await n.kubelet.restart()
        async with n.serving():
            [kept] = await n.kubelet.wait_for(GPU)
            assert ((kept.id,), kept.numa_nodes) == (held, (int(kept.id[-1]) // 2,))
            await n.delete("old")
            await eventually(lambda: GPU not in n.kubelet.registry.clients)


@pytest.mark.parametrize(
    ("granter", "config"),
    [("we", {"enabled": False}), ("another plugin", {"resource": "example.com/gpu"})],
)
@in_loop
async def test_a_resource_that_is_left_to_another_plugin_is_never_registered(granter, config):
    async with bench("gb200") as n:
        async with n.serving() if granter == "we" else plugin(n.root, {GPU: entries("GPU2")}):
            await n.allocate({GPU: 1})
        n.configure({"gpus": config})
        await n.kubelet.restart()
        async with n.serving():
            await n.kubelet.wait_for(NIC)
            assert "default/pod-0" in await n.command("status")
            assert GPU not in n.kubelet.registry.clients


@in_loop
async def test_a_nic_that_is_kept_in_a_pool_gives_the_pool_no_topology():
    async with any_node({}, "gb200") as n:
        await n.allocate({NIC: 1})
        n.configure(POOLED)
        listed = await n.kubelet.wait_for(NIC, lambda listed: len(listed) == 9 + 1)
        assert not any(device.numa_nodes for device in listed)


@in_loop
async def test_a_share_that_is_kept_among_nics_is_on_every_numa_node():
    some = {"nics": {"pools": POOLED["nics"]["pools"] | {"include": {"name": "mlx5_[01]"}}}}
    async with any_node(some, "gb200") as n:
        await n.allocate({NIC: 1})
        n.configure({})
        listed = await n.kubelet.wait_for(NIC, lambda listed: len(listed) == 4 + 1)
        assert (withheld(listed), listed[-1].numa_nodes) == ({"mlx5_0", "mlx5_1"}, (0, 1))


@in_loop
async def test_more_replicas_withhold_nothing():
    async with any_node(SLICED, "gb200") as n:
        await n.allocate({GPU: 4})
        n.configure({"gpus": {"timeSlicing": {"replicas": 5}}})
        assert not withheld(await n.kubelet.wait_for(GPU, lambda listed: len(listed) == 20))


@in_loop
async def test_a_pool_leaves_out_a_nic_that_is_still_held_exclusively():
    async with any_node({}, "gb200") as n:
        await n.allocate({NIC: 1})
        n.configure(POOLED)
        await n.kubelet.wait_for(NIC, lambda listed: len(listed) == 9 + 1)
        got = await n.allocate({NIC: 1})
        assert got.env["DEVPLUGIN_RDMA_DEVICES"] == "mlx5_1,mlx5_2,mlx5_3"
        await eventually(
            lambda: "MissingNICs" in [event["reason"] for event in n.api.posted_events]
        )


@pytest.mark.parametrize(
    ("before", "role", "after", "resource", "expected"),
    [({}, Role.INIT, SLICED, GPU, {"GPU0"}), (ACCOMPANIED, Role.APP, {}, NIC, {"mlx5_0"})],
)
@pytest.mark.parametrize("api", [True, False])
@in_loop
async def test_what_the_kubelet_does_not_list_is_remembered_across_a_restart(
    before, role, after, resource, expected, api
):
    async with bench("gb200", before) as n:
        async with n.serving(api=api):
            await n.kubelet.wait_for(GPU)
            await n.kubelet.admit(pod("old", container("first", role, gpus=1), container()))
        n.configure(after)
        async with n.serving(api=api):
            await n.kubelet.wait_for(resource, lambda listed: withheld(listed) == expected)
            await n.delete("old")
            await n.kubelet.wait_for(resource, lambda listed: not withheld(listed))


@in_loop
async def test_another_plugins_pool_withholds_its_nics_under_any_name_but_ours_does_not():
    old = {"resource": "rdma/old", "mode": "pool", "shares": 2}
    config = {"nics": {"pools": [old, {"include": {"name": "mlx5_[01]"}}]}}
    async with bench("gb200", config) as n:
        async with plugin(n.root, {"rdma/old": entries("0", "1")}):
            await n.allocate({"rdma/old": 1}, name="theirs")
        async with n.serving():
            assert withheld(await n.kubelet.wait_for(NIC, withheld)) == {"mlx5_0", "mlx5_1"}
            await n.allocate({"rdma/old": 1}, name="ours")
            await n.delete("theirs")
        async with n.serving():
            await n.kubelet.wait_for(NIC, lambda listed: not withheld(listed))


@pytest.mark.parametrize("order", [(GPU, "rdma/near"), ("rdma/near", GPU)])
@in_loop
async def test_a_share_of_our_near_pool_withholds_no_exclusive_nic(order):
    near = {"resource": "rdma/near", "mode": "pool", "shares": 2, "near": True}
    async with any_node({"nics": {"pools": [near, {"include": {"name": "mlx5_3"}}]}}, "gb200") as n:
        await n.allocate({GPU: 1, "rdma/near": 1}, order)
        assert "held_elsewhere" not in await n.command("status")


@in_loop
async def test_the_very_first_list_withholds_nics_from_under_mellanoxs_pods():
    async with bench("gb200") as n:
        async with plugin(n.root, {NIC: entries("0", "1")}):
            await n.allocate({NIC: 1})
        async with n.serving():
            listed = await n.kubelet.wait_for(NIC, lambda listed: len(listed) == 4 + 1)
            assert len(withheld(listed)) == 4


@in_loop
async def test_a_kubelet_that_still_has_the_old_list_cannot_give_a_gpu_twice():
    async with any_node({}, "gb200") as n:
        await n.kubelet.wait_for(GPU)
        n.configure(SLICED)
        await n.kubelet.wait_for(GPU, lambda listed: len(listed) == 16)
        await n.allocate({GPU: 1})
        client = n.kubelet.registry.clients[GPU]
        assert await client.prefer(["GPU0", "GPU1"], [], 1) == ["GPU1"]
        with pytest.raises(PluginFault, match="another pod still holds GPU0"):
            await client.allocate(["GPU0"])
        await client.allocate(["GPU1"])
        assert withheld(await n.kubelet.wait_for(GPU, withheld)) == {"GPU1"}


@in_loop
async def test_an_instance_that_stood_by_without_the_state_folder_waits_for_a_list(caplog):
    """It cannot know what the younger one granted, and by then the IDs may be others."""
    caplog.set_level(logging.INFO)
    async with bench("gb200", SLICED) as n:
        (n.root / "state").write_text("not a folder")
        async with n.serving():
            await n.offered()
            async with n.serving():
                await eventually(lambda: caplog.text.count("registered at") == 4)
                await n.allocate({GPU: 1}, name="old")
                n.kubelet.list_gone = True
                n.configure({})
                await eventually(lambda: caplog.text.count(f"Offering 4 of {GPU}") == 2)
            await eventually(lambda: f"{GPU} is not offered until" in caplog.text)
            n.kubelet.list_gone = False
            await n.kubelet.wait_for(GPU, lambda listed: withheld(listed) == {"GPU0"})
