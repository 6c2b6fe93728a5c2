"""What users of other device plugins report, replayed from the hardware to the kubelet."""

import asyncio
import contextlib
import json
import random
from dataclasses import replace

import pytest
from msgspec import structs

from devplugin.model import Machine, PodName, Port
from devplugin.topology.builtin import MACHINES
from tests.support.daemon import bench
from tests.support.node import BRISK, GPU_IS_LOST, HANG, StandInNode
from tests.support.plugin import GPU, NIC, container, eventually, in_loop, pod

HGX = MACHINES["hgx-h100"]()
QUICK = {"health": {"holdDownSeconds": 0.05, "maxHoldDownSeconds": 0.1}}


@pytest.fixture
def host(tmp_path):
    return StandInNode(tmp_path, HGX)


@contextlib.asynccontextmanager
async def started(n, host, timeouts=BRISK):
    """The plugin, on a kubelet that has forgotten any earlier lists."""
    await n.kubelet.restart()
    async with n.serving(host.roots, hardware_timeouts=timeouts):
        await n.offered()
        yield n


@contextlib.asynccontextmanager
async def plugin_on(host, config=QUICK, timeouts=BRISK):
    async with bench(host.machine, config) as n, started(n, host, timeouts):
        yield n


def sick(n, resource):
    return [
        n.machine.devices[d.id].name for d in n.kubelet.registry.devices[resource] if not d.healthy
    ]


async def until_sick(n, resource, names):
    await eventually(lambda: sick(n, resource) == names)


async def status_of(n, name):
    devices = json.loads(await n.command("status", "-o", "json"))["devices"]
    return next(device for device in devices if device["name"] == name)


async def until_status(n, name, condition):
    async with asyncio.timeout(20):
        while not condition(device := await status_of(n, name)):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return device


@pytest.mark.parametrize("how", [GPU_IS_LOST, HANG])
@in_loop
async def test_one_dead_gpu_costs_that_gpu_alone(host, how):
    async with plugin_on(host, timeouts=structs.replace(BRISK, call_s=1)) as n:
        host.fail(3, how)
        await until_sick(n, GPU, ["GPU3"])
        for size in range(1, 8):
            assert (
                n.quality(await n.admit(size, size, name="p", uid=str(size))).gpudirect_pairs
                == size
            )
            n.kubelet.delete(PodName("default", "p"))
        host.fail(3, None)
        await until_sick(n, GPU, [])


@in_loop
async def test_a_bad_handle_at_start_up_leaves_the_other_gpus(host):
    host.fail(0, GPU_IS_LOST)
    async with plugin_on(host) as n:
        assert len(n.kubelet.free(GPU)) == 7


@in_loop
async def test_a_driver_that_loads_late_needs_no_restart(host):
    host.list_gpus([])
    async with bench(HGX) as n, n.serving(host.roots, hardware_timeouts=BRISK):
        await n.kubelet.wait_for(NIC)
        host.list_gpus(range(8))
        await n.kubelet.wait_for(GPU, lambda gpus: len(gpus) == 8)


@in_loop
async def test_a_gpu_returns_on_the_same_stream_after_a_passing_fault(host):
    async with plugin_on(host) as n:
        host.xid(2, 74)
        await eventually(lambda: len(n.api.posted_events) == 2)
        assert [e["reason"] for e in n.api.posted_events] == ["DeviceUnhealthy", "DeviceRecovered"]
        await until_sick(n, GPU, [])
        assert n.kubelet.registry.registrations[GPU] == 1


@in_loop
async def test_a_flapping_link_does_not_toggle(host):
    nic, port = HGX.nics[0], HGX.nics[0].ports[0]
    async with plugin_on(host, "version: 1") as n:
        for state in "DOWN", "ACTIVE", "DOWN", "ACTIVE":
            host.set_port(nic.name, replace(port, state=state))
            down = state == "DOWN"
            await until_status(
                n,
                nic.name,
                lambda d, down=down: ("that is over" in str(d)) != down and not d["healthy"],
            )
        assert [event["reason"] for event in n.api.posted_events] == ["DeviceUnhealthy"]


@in_loop
async def test_faults_survive_kill_9_and_show_in_the_first_list(host):
    async with bench(HGX, QUICK) as n:
        async with n.process(*host.flags):
            await n.offered()
            host.xid(1, 109)
            await until_sick(n, GPU, ["GPU1"])
            await eventually(lambda: "109" in (n.root / "state/faults.json").read_text())
        host.set_ecc(5, 1)
        async with started(n, host):
            assert sick(n, GPU) == ["GPU1", "GPU5"]
            assert "GPU1 is healthy" in await n.command("clear", "gpu1")
            assert "still unhealthy" in await n.command("clear", "GPU5")
            await until_sick(n, GPU, ["GPU5"])


@pytest.mark.parametrize(
    ("xids", "out"),
    [
        ({}, ["GPU0", "GPU1", "GPU3", "GPU7"]),
        ({"ignore": 109, "reset": 94}, ["GPU0", "GPU1", "GPU2", "GPU7"]),
    ],
)
@in_loop
async def test_xids_go_by_the_table_or_the_operators_word(host, xids, out):
    async with plugin_on(host, {"health": {"xids": xids}}) as n:
        for index, number in (0, 48), (1, 79), (2, 94), (3, 109), (7, 999):
            host.xid(index, number)
        await eventually(lambda: "GPU7" in sick(n, GPU))
        assert sick(n, GPU) == out


@in_loop
async def test_status_names_the_device_the_reason_the_time_and_the_pod(host):
    async with plugin_on(host) as n:
        await n.admit(gpus=1, name="job")
        host.xid(0, 79)
        device = await until_status(n, "GPU0", lambda device: not device["healthy"])
        assert (device["condition"]["reason"], device["holders"]) == ("xid", ["default/job"])
        assert "Xid 79" in (text := await n.command("status")) and "(since 20" in text


@in_loop
async def test_a_nics_health_follows_its_port_and_its_removal(host):
    nic = HGX.nics[1]
    async with plugin_on(host) as n:
        for state, out in (
            ("DOWN", [nic.name]),
            ("ACTIVE", []),
            ("INIT", [nic.name]),
            ("ACTIVE", []),
        ):
            host.set_port(nic.name, replace(nic.ports[0], state=state))
            await until_sick(n, NIC, out)
        host.remove_nic(nic)
        await until_sick(n, NIC, [nic.name])
        assert "forgotten" in await n.command("clear", nic.name)
        await n.kubelet.wait_for(NIC, lambda nics: len(nics) == 9)


@in_loop
async def test_a_nic_with_one_of_two_ports_down_is_reported_and_ranks_lower(tmp_path):
    ports = Port(number=1, rate_gbps=40), Port(number=2, rate_gbps=40)
    host = StandInNode(
        tmp_path, Machine.build(HGX.gpus, [replace(n, ports=ports) for n in HGX.nics])
    )
    async with plugin_on(host) as n:
        host.set_port("mlx5_0", replace(ports[1], state="DOWN"))
        device = await until_status(n, "mlx5_0", lambda device: device["condition"])
        assert (device["healthy"], device["condition"]["reason"]) == (True, "port_down")
        assert HGX.nics[0].id not in await n.admit(gpus=1, nics=1)


@in_loop
async def test_a_gpu_that_lost_nvlinks_is_placed_by_those_it_has(host):
    async with plugin_on(host) as n:
        host.set_link(0, 0, False)
        await until_status(n, "GPU0", lambda device: device["condition"])
        assert HGX.gpus[0].id not in await n.admit(gpus=2)
        assert await n.admit(gpus=1) == {HGX.gpus[0].id}


@in_loop
async def test_a_nic_inside_a_pods_namespace_keeps_its_place_across_a_restart(host):
    async with bench(HGX, QUICK) as n:
        async with started(n, host):
            assert await n.admit(nics=1, name="p") == {HGX.nics[0].id}
        host.hide_nic(HGX.nics[0])
        async with started(n, host):
            assert (len(n.kubelet.registry.devices[NIC]), sick(n, NIC)) == (10, [])
            edits = await n.kubelet.registry.clients[NIC].allocate([HGX.nics[0].id])
            assert edits.device_nodes[0].host_path == "/dev/infiniband/uverbs0"


@in_loop
async def test_no_numa_node_is_sent_that_is_unknown_or_has_no_cpus(tmp_path):
    gb200 = MACHINES["gb200"]()
    host = StandInNode(tmp_path, gb200)
    host.add_numa_node(2, cpulist="", distance="80 120 10")
    for gpu, node in zip(gb200.gpus, (-1, 2, 7, 1), strict=True):
        (host.function(gpu.pci_address) / "numa_node").write_text(f"{node}\n")
    async with plugin_on(host) as n:
        assert [gpu.numa_nodes for gpu in n.kubelet.registry.devices[GPU]] == [(), (0,), (), (1,)]
        assert len(await n.admit(gpus=4, nics=4)) == 8


@in_loop
async def test_both_resources_return_after_each_of_fifty_kubelet_restarts(host):
    rng = random.Random(1)
    async with plugin_on(host) as n:
        for _ in range(50):
            await n.kubelet.stop()
            await asyncio.sleep(rng.choice([0, 0, 0.003, 0.02]))  # its socket comes late
            await n.kubelet.start()
            assert [len(await n.kubelet.wait_for(resource)) for resource in (GPU, NIC)] == [8, 10]


@in_loop
async def test_a_bond_with_only_a_uverbs_node_is_handed_over_by_its_exact_name(tmp_path, caplog):
    bond = replace(HGX.nics[1], name="mlx5_bond_1", uverbs="uverbs11", umad=(), issm=(), netdevs=())
    host = StandInNode(tmp_path, Machine.build(HGX.gpus, [bond]))
    (host.roots.dev / "infiniband/rdma_cm").unlink()
    async with plugin_on(host, {"nics": {"umad": True}}) as n:
        got = (await n.kubelet.admit(pod("p", container(gpus=1, nics=1))))["main"]
        assert (got.ids[GPU], got.env["NCCL_IB_HCA"]) == ((HGX.gpus[1].id,), "=mlx5_bond_1")
        assert [node.host_path for node in got.device_nodes] == ["/dev/infiniband/uverbs11"]
        assert caplog.text.count("rdma_cm is missing") == 1


@in_loop
async def test_nvml_is_released_for_a_reset_and_the_gpus_stay_listed(host):
    async with plugin_on(host) as n:
        assert "released" in await n.command("nvml", "release")
        assert len(await n.admit(gpus=8)) == 8
        host.set_ecc(4, 1)
        await n.command("nvml", "resume")
        await until_sick(n, GPU, ["GPU4"])
