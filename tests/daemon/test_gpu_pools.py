"""GPU pools and MPS, from the kubelet's side."""

import os
import socket
import threading

import pytest

from devplugin.edits import Mount
from devplugin.node.timeouts import NodeTimeouts
from devplugin.tools.simulator import PluginFault
from tests.support.daemon import any_node, bench
from tests.support.plugin import GPU, NIC, eventually, in_loop

SHARED = "nvidia.com/gpu.shared"


def pools(shared="GPU[56]", hidden="GPU7", **settings):
    sliced = {"resource": SHARED, "include": {"name": shared}, "mode": "time-sliced", "replicas": 2}
    gpus = {"exclude": {"name": hidden}, "pools": [sliced | settings, {"resource": GPU}]}
    return {"gpus": gpus, "nics": {"include": "rails"}}


def listed(n, resource, healthy=True):
    return {d.id for d in n.kubelet.registry.devices.get(resource, ()) if d.healthy is healthy}


def devices(got):
    return f"{got.env['NVIDIA_VISIBLE_DEVICES']},{got.env['DEVPLUGIN_RDMA_DEVICES']}".split(",")


@pytest.mark.parametrize(("api", "nics_first"), [(True, True), (True, False), (False, False)])
@in_loop
async def test_each_pools_gpus_get_their_own_nics(api, nics_first):
    async with any_node(pools(), api=api) as n:
        for wants in {SHARED: 1}, {GPU: 2}, {SHARED: 1}, {GPU: 3}:
            count = sum(wants.values())
            order = [NIC, *wants] if nics_first else [*wants, NIC]
            got = devices(await n.allocate(wants | {NIC: count}, order))
            assert n.quality(got).gpudirect_pairs == count


@in_loop
async def test_a_gpu_changes_pool_only_once_its_holder_has_ended():
    async with any_node(pools()) as n:
        await n.allocate({GPU: 5}, name="job")
        n.configure(pools("GPU[456]"))
        await eventually(lambda: listed(n, SHARED, healthy=False) == {"GPU4::0", "GPU4::1"})
        assert "GPU4" in listed(n, GPU)
        await n.delete("job")
        await eventually(lambda: len(listed(n, SHARED)) == 6 and "GPU4" not in listed(n, GPU))


@in_loop
async def test_a_gpu_that_is_hidden_under_a_pod_does_not_pass_to_the_next():
    async with any_node(pools()) as n:
        await n.allocate({GPU: 5}, name="job")
        n.configure(pools(hidden=["GPU0", "GPU7"]))
        while not (await n.status())["devices"][0]["left_out"]:
            pass
        client = n.kubelet.registry.clients[GPU]  # as a kubelet whose list is a moment old
        await n.delete("job")
        with pytest.raises(PluginFault, match=r"GPU0 is hidden: matches gpus\.exclude"):
            await client.allocate(["GPU0"])


@pytest.mark.parametrize(
    ("rule", "first", "second", "refusal"),
    [
        ("one-gpu", "GPU5", "GPU6", "must be on one GPU"),
        ("distinct-gpus", "GPU5,GPU6", "GPU5,GPU6", "must be on distinct GPUs"),
    ],
)
@in_loop
async def test_replicas_are_where_the_pool_says_or_refused(rule, first, second, refusal):
    async with any_node(pools(replicasOn=rule)) as n:
        for name, expected in ("a", first), ("b", second):
            got = await n.allocate({SHARED: 2}, name=name)
            assert got.env["NVIDIA_VISIBLE_DEVICES"] == expected
        await n.delete("a")
        await n.delete("b")
        with pytest.raises(PluginFault, match=refusal):
            await n.allocate({SHARED: 3})


def mps(root, **health):
    pool = {"resource": SHARED, "mode": "mps", "replicas": 2}
    return {"gpus": {"pools": pool, "handover": {"mpsRoot": str(root)}}, "health": health}


@in_loop
async def test_mps_replicas_are_healthy_only_while_the_daemon_serves():
    async with bench("gb200") as n:
        n.configure(mps(n.root))
        (pipe := n.root / SHARED / "pipe").mkdir(parents=True)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as daemon:
            daemon.bind(str(pipe / "control"))
            daemon.listen()
            async with n.serving():
                await eventually(lambda: len(listed(n, SHARED, healthy=False)) == 8)
                assert (await n.status())["devices"][0]["condition"]["reason"] == "mps_down"
                pipe.with_name(".started").touch()  # it has set the limits
                await eventually(lambda: len(listed(n, SHARED)) == 8)

                # These are the answers of NVIDIA's plugin.
                got = await n.allocate({SHARED: 1})
                inside = "/mps/nvidia.com/gpu.shared/pipe"
                assert got.env == {
                    "DEVPLUGIN_GPUS": "GPU0",
                    "DEVPLUGIN_NUMA_NODES": "0",
                    "NVIDIA_VISIBLE_DEVICES": "GPU0",
                    "CUDA_MPS_PIPE_DIRECTORY": inside,
                }
                assert got.answers[0].mounts == (
                    Mount(container_path=inside, host_path=str(pipe)),
                    Mount(container_path="/dev/shm", host_path=str(n.root / "shm")),
                )
                with pytest.raises(PluginFault, match="may ask for only 1"):
                    await n.allocate({SHARED: 2})

                daemon.setblocking(False)
                with pytest.raises(BlockingIOError):
                    daemon.accept()  # it logs each connection, so we make none
                daemon.close()  # as if killed: both files stay
                await eventually(lambda: not listed(n, SHARED))
                n.configure(mps(n.root, ignore="mps_down"))
                await eventually(lambda: len(listed(n, SHARED)) == 8)


@in_loop
async def test_an_mps_folder_that_hangs_takes_out_the_replicas_and_stalls_no_call(monkeypatch):
    disk, access = threading.Event(), os.access

    def hanging(path, mode):
        if str(path).endswith(".started"):
            assert threading.current_thread() is not threading.main_thread()
            disk.wait()
        return access(path, mode)

    monkeypatch.setattr(os, "access", hanging)
    async with bench("gb200") as n:
        n.configure(mps(n.root))
        async with n.serving(timeouts=NodeTimeouts(slow_list_seconds=0.2)):
            await eventually(lambda: listed(n, SHARED, healthy=False))
            assert (await n.allocate({NIC: 1})).env["DEVPLUGIN_RDMA_DEVICES"]
    disk.set()


@in_loop
async def test_a_whole_gpu_stays_listed_for_its_pod_while_mps_waits_for_its_daemon():
    async with any_node("version: 1", "gb200") as n:
        await n.allocate({GPU: 1})
        n.configure(mps(n.root))
        await eventually(lambda: listed(n, SHARED, healthy=False))
        await eventually(lambda: listed(n, GPU) == {"GPU0"})


@pytest.mark.parametrize("to_mps", [True, False])
@in_loop
async def test_time_sliced_and_mps_pods_never_share_a_gpu(to_mps):
    async with bench("gb200") as n:
        configs = [mps(n.root, ignore="mps_down"), mps(n.root, ignore="mps_down")]
        configs[not to_mps]["gpus"]["pools"]["mode"] = "time-sliced"
        n.configure(configs[0])
        async with n.serving():
            await n.allocate({SHARED: 1}, name="job")
            n.configure(configs[1])
            await eventually(lambda: listed(n, SHARED, healthy=False) == {"GPU0::1"})
            await n.delete("job")
            await eventually(lambda: len(listed(n, SHARED)) == 8)
