import pytest

from devplugin.frontends.deviceplugin.folder import Folder
from devplugin.kube import Events
from devplugin.model import Machine
from devplugin.tools.simulator import PluginFault
from devplugin.topology.builtin import MACHINES
from tests.support.daemon import bench, node
from tests.support.node import StandInNode
from tests.support.plugin import GPU, NIC, container, eventually, in_loop, pod


@in_loop
async def test_a_discovered_node_hands_over_devices_and_stops_cleanly(tmp_path):
    machine = MACHINES["dgx-a100"]()
    async with bench(machine) as n, n.process(env=StandInNode(tmp_path, machine).env) as process:
        await n.offered()
        assert [gpu.numa_nodes for gpu in n.kubelet.registry.devices[GPU]][::2] == [
            (3,), (1,), (7,), (5,)
        ]  # fmt: skip
        got = (await n.kubelet.admit(pod("p", container(gpus=1, nics=1))))["main"]
        assert got.env == {
            "DEVPLUGIN_GPUS": got.env["NVIDIA_VISIBLE_DEVICES"],
            "DEVPLUGIN_NUMA_NODES": "3",
            "DEVPLUGIN_CPUS": "24-31",
            "NVIDIA_VISIBLE_DEVICES": machine.gpus[0].id,
            "DEVPLUGIN_RDMA_DEVICES": "mlx5_0",
            "NCCL_IB_HCA": "=mlx5_0",
        }
        paths = [node.host_path for node in got.device_nodes]
        assert paths == ["/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"]
        process.terminate()
        assert await process.wait() == 0
        assert [path.name for path in n.root.glob("device-plugins/*")] == ["kubelet.sock"]


@pytest.mark.parametrize(("kind", "resource"), [("gpus", GPU), ("nics", NIC)])
@in_loop
async def test_a_node_with_one_kind_of_device_offers_just_that(kind, resource):
    machine = Machine.build(**{kind: getattr(MACHINES["gb200"](), kind)})
    async with bench(machine) as n, n.serving(api=False):
        await n.kubelet.wait_for(resource)
        assert len(await n.admit(**{kind: 2})) == 2
        assert list(n.kubelet.registry.registrations) == [resource]


@in_loop
async def test_a_malformed_call_gets_a_clear_status_and_the_next_one_works():
    async with node() as n:
        client = n.kubelet.registry.clients[GPU]
        for call, message in (
            (lambda: client.prefer(["GPU0", "x"], [], 2), r"no devices with the IDs \['x'\]"),
            (lambda: client.prefer(["GPU0"], ["x"], 1), "no devices with the IDs"),
            (lambda: client.prefer(["GPU0"], [], 0), "cannot choose 0 of 1"),
            (lambda: client.prefer(["GPU0", "GPU0"], [], 2), "cannot choose 2 of 1"),
            (lambda: client.prefer(["GPU0", "GPU1"], ["GPU0", "GPU1"], 1), "2 of them required"),
            (lambda: client.allocate(["x"]), "no devices with the IDs"),
            (lambda: client.allocate([]), "at least one ID"),
            (lambda: client.allocate(["GPU0", "GPU0"]), "none twice"),
        ):
            with pytest.raises(PluginFault, match=f"INVALID_ARGUMENT: .*{message}"):
                await call()
        assert await client.prefer(["an earlier plugin's", "GPU0"], [], 1) == ["GPU0"]
        with pytest.raises(PluginFault, match="RESOURCE_EXHAUSTED"):
            await client.prefer(["x" * (5 << 20)], [], 1)
        assert n.quality(await n.admit(gpus=4, nics=4)).gpudirect_pairs == 4


@in_loop
async def test_an_id_withdrawn_while_the_kubelet_allocates_it_fails_no_pod():
    async with node() as n:
        n.configure({"nics": {"include": ["rails"]}})
        await n.kubelet.wait_for(NIC, lambda nics: len(nics) == 8)
        client = n.kubelet.registry.clients[NIC]
        assert await client.prefer(["mlx5_4", "mlx5_0"], [], 1) == ["mlx5_0"]
        assert len(await client.prefer(["mlx5_4", "mlx5_0"], [], 2)) == 2
        assert (await client.allocate(["mlx5_4"])).env["NCCL_IB_HCA"] == "=mlx5_4"


@in_loop
async def test_a_bug_in_a_background_job_shows_in_status_and_ends_nothing(monkeypatch):
    monkeypatch.setattr(Events, "run", lambda _: 1 / 0)
    async with node() as n:
        await n.admit(gpus=1)
        assert "the posting of Events failed, and is restarted" in await n.command("status")


@in_loop
async def test_the_device_plugin_serves_again_after_a_bug_of_its_own(monkeypatch):
    async with node() as n:
        before = n.kubelet.registry.registrations[GPU]
        bugs = [ZeroDivisionError()]

        def sweep(*_):
            if bugs:
                raise bugs.pop()

        monkeypatch.setattr(Folder, "sweep", sweep)
        await eventually(lambda: n.kubelet.registry.registrations[GPU] > before)
        await n.offered()
        assert len(await n.admit(gpus=1)) == 1
