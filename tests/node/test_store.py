"""The allocation store in a whole daemon, under the faults that a node really meets."""

import asyncio
import json
import math
import shutil

import pytest
from msgspec.structs import replace

from devplugin.model import PodName, Role
from devplugin.node.timeouts import NodeTimeouts
from devplugin.system.locks import locked
from devplugin.tools.doctor import kubernetes as doctor
from devplugin.tools.probe import selection as probe
from devplugin.tools.simulator import PluginFault
from tests.node.test_mode_changes import ACCOMPANIED, POOLED, SLICED, withheld
from tests.support.daemon import any_node, bench, node
from tests.support.plugin import GPU, NIC, container, entries, eventually, in_loop, plugin, pod

QUICK = NodeTimeouts(poll_seconds=0.02, tick_seconds=0.02, first_list_seconds=0.05)


async def status(n):
    return json.loads(await n.command("status", "-o", "json"))


async def holders(n):
    return {
        each["name"]: each["holders"] for each in (await status(n))["devices"] if each["holders"]
    }


def saved(n):
    return json.loads((n.root / "state/allocations.json").read_text())["allocations"]


async def another_plugins_pod(n, gpus):
    async with plugin(n.root, {GPU: entries(*(gpu.id for gpu in n.machine.gpus))}):
        await n.allocate({GPU: gpus}, name="theirs")
    await n.kubelet.restart()  # so that it forgets that plugin's list


@in_loop
async def test_a_kill_just_after_allocate_forgets_nothing():
    async with bench(config=ACCOMPANIED) as n:
        async with n.process("--topology=gb200") as process:
            got = await n.allocate({GPU: 2})
            process.kill()
        n.configure({})
        async with n.process("--topology=gb200"):
            listed = await n.kubelet.wait_for(NIC)
    assert len(withheld(listed)) == len(got.env["DEVPLUGIN_RDMA_DEVICES"].split(",")) == 2


@pytest.mark.parametrize("api", [True, False])
@in_loop
async def test_empty_lists_from_a_starting_kubelet_end_no_record(api):
    eager = replace(QUICK, absence_seconds=0)
    async with bench("gb200", POOLED) as n, n.serving(api=api, timeouts=eager):
        await n.allocate({NIC: 1}, name="pooled")
        n.configure({})
        await n.kubelet.wait_for(NIC, withheld)
        n.kubelet.empty_lists = 1000
        await n.kubelet.restart()
        await eventually(lambda: n.kubelet.empty_lists < 995)
        assert (await holders(n))["mlx5_0"] == ["default/pooled"]
        assert len(withheld(await n.kubelet.wait_for(NIC, len))) == 4
        assert [each["pod"] for each in saved(n)] == [["default", "pooled"]]


@in_loop
async def test_nothing_is_offered_before_a_slow_first_list_and_a_warning_says_why(caplog):
    async with bench("gb200", SLICED) as n:
        await another_plugins_pod(n, gpus=2)
        n.kubelet.list_delay_seconds = 0.4
        async with n.serving(timeouts=replace(QUICK, source_seconds=0.05)):
            assert withheld(await n.kubelet.wait_for(GPU, len)) == {"GPU0", "GPU1"}
    assert f"{GPU} is not offered until the kubelet's PodResources lists" in caplog.text


@in_loop
async def test_an_empty_first_list_is_not_believed_while_pods_run():
    async with bench("gb200", SLICED) as n:
        await another_plugins_pod(n, gpus=2)
        n.kubelet.empty_lists = 3
        async with n.serving(timeouts=QUICK):
            assert withheld(await n.kubelet.wait_for(GPU, len)) == {"GPU0", "GPU1"}


@in_loop
async def test_a_restart_needs_no_list_unless_a_resource_has_changed():
    async with bench("gb200") as n:
        async with n.serving():
            await n.offered()
        await n.kubelet.restart()
        n.kubelet.list_gone = True
        async with n.serving():
            await n.offered()
        await n.kubelet.restart()
        n.configure(SLICED)
        async with n.serving(timeouts=QUICK):
            await n.kubelet.wait_for(NIC)
            assert f"so {GPU} must wait" in (await status(n))["not_ready"]
            assert GPU not in n.kubelet.registry.clients
            n.kubelet.list_gone = False
            await n.kubelet.wait_for(GPU)


@in_loop
async def test_with_no_pod_resources_folder_there_is_no_list_to_wait_for():
    async with bench("gb200") as n:
        shutil.rmtree(n.root / "pod-resources")
        async with n.serving():
            await n.offered()
            assert "pod-resources folder is missing" in (await status(n))["warnings"][0]


@pytest.mark.parametrize(
    ("api", "switch", "value"),
    [(False, "list_delay_seconds", 0.2), (True, "throttled_lists", math.inf)],
)
@in_loop
async def test_withheld_gpus_return_though_the_list_is_slow(api, switch, value):
    timeouts = replace(QUICK, source_seconds=0.1, slow_list_seconds=0.3 if api else 20)
    timeouts = replace(timeouts, kubelet_start_seconds=0, absence_seconds=0.1)
    async with bench("gb200") as n, n.serving(api=api, timeouts=timeouts):
        await n.allocate({GPU: 2}, name="old")
        n.configure(SLICED)
        await n.kubelet.wait_for(GPU, withheld)
        await eventually(lambda: not api or saved(n)[0].get("uid"))
        setattr(n.kubelet, switch, value)
        n.kubelet.delete(PodName("default", "old"))
        await n.kubelet.wait_for(GPU, lambda listed: not withheld(listed))


@in_loop
async def test_clear_frees_a_withheld_gpu_unless_the_kubelet_lists_its_holder():
    async with bench("gb200") as n, n.serving(api=False, timeouts=NodeTimeouts()):
        await n.allocate({GPU: 1}, name="old")
        n.configure(SLICED)
        await n.kubelet.wait_for(GPU, withheld)
        assert "still unhealthy" in await n.command("clear", "GPU0")
        n.kubelet.list_gone = True
        await n.delete("old")
        assert "GPU0 is healthy" in await n.command("clear", "GPU0")


@in_loop
async def test_clearing_a_fault_leaves_the_record_of_its_device():
    async with any_node({}, "gb200") as n:
        await n.allocate({GPU: 1}, name="job")
        n.kubelet.list_gone = True
        await n.command("clear", "GPU0")
        assert await holders(n) == {"GPU0": ["default/job"]}


@in_loop
async def test_overlapping_instances_keep_each_others_grants():
    def with_init(name):
        return pod(name, container("first", Role.INIT, gpus=1), container())

    async with bench("gb200") as n:
        async with n.serving():
            await n.offered()
            older = n.kubelet.registry.clients[GPU]
            async with n.serving():
                await eventually(lambda: n.kubelet.registry.clients.get(GPU) not in (None, older))
                await n.kubelet.admit(with_init("to-newer"))
            await eventually(lambda: n.kubelet.registry.registrations[GPU] > 2)
            await n.offered()
            await n.kubelet.admit(with_init("to-older"))
        assert {each["pod"][1] for each in saved(n)} == {"to-newer", "to-older"}


@in_loop
async def test_ids_that_the_kubelet_offers_in_error_stay_with_their_running_pod():
    async with node("gb200") as n:
        await n.allocate({GPU: 2}, name="runs")
        everything = [gpu.id for gpu in n.machine.gpus]
        assert await n.kubelet.registry.clients[GPU].prefer(everything, [], 2) == ["GPU2", "GPU3"]
        assert await holders(n) == {"GPU0": ["default/runs"], "GPU1": ["default/runs"]}


@in_loop
async def test_allocate_refuses_a_nic_that_came_along_with_another_pods_gpus():
    async with any_node(ACCOMPANIED, "gb200") as n:
        await n.allocate({GPU: 1})
        n.configure({})
        await n.kubelet.wait_for(NIC)
        with pytest.raises(PluginFault, match="another pod still holds mlx5_0"):
            await n.kubelet.registry.clients[NIC].allocate(["mlx5_0"])


@in_loop
async def test_a_stuck_disk_fails_no_pod_and_the_grant_is_written_later():
    async with bench("gb200") as n, n.serving(timeouts=replace(QUICK, disk_seconds=0.02)):
        await n.offered()
        await eventually((n.root / "state/allocations.json").exists)
        with locked(n.root / "state/allocations.lock", 10):
            await n.admit(gpus=1)
            assert not saved(n)
        await eventually(lambda: saved(n))


@in_loop
async def test_an_unwritable_file_is_warned_of_once_and_fails_no_pod(caplog):
    async with bench("gb200") as n:
        (n.root / "state/allocations.lock").mkdir(parents=True)
        async with n.serving(timeouts=QUICK):
            await n.offered()
            await n.admit(gpus=1, nics=1)
            assert "Cannot write" in (await status(n))["warnings"][0]
            (n.root / "state/allocations.lock").rmdir()
            await eventually(
                lambda: (n.root / "state/allocations.json").exists() and len(saved(n)) == 2
            )
            assert not (await status(n))["warnings"]
    assert caplog.text.count("Cannot write") == 1


@in_loop
async def test_grants_that_the_previous_format_gains_during_an_upgrade_are_taken_in():
    def write_grants(*ids):
        grants = [[{"pod": ["default", "job"], "uid": "job"}, [[GPU, each] for each in ids]]]
        text = json.dumps({"version": 1, "grants": grants, "companions": []})
        (n.root / "state/grants.json").write_text(text)

    async with bench("gb200", SLICED) as n:
        await n.kubelet.admit(pod("job", container()))
        (n.root / "state").mkdir()
        write_grants("GPU0")
        async with n.serving(api=False, timeouts=QUICK):
            assert withheld(await n.kubelet.wait_for(GPU)) == {"GPU0"}
            write_grants("GPU0", "GPU3")
            await n.kubelet.wait_for(GPU, lambda listed: withheld(listed) == {"GPU0", "GPU3"})
            n.kubelet.delete(PodName("default", "job"))
            for gpu in "GPU0", "GPU3":
                await n.command("clear", gpu)
        async with n.serving(api=False, timeouts=QUICK):
            await n.kubelet.restart()
            assert not withheld(await n.kubelet.wait_for(GPU))


@in_loop
async def test_doctor_probe_and_status_agree_on_what_is_held():
    async with any_node(ACCOMPANIED, "gb200") as n:
        await n.kubelet.wait_for(GPU)
        await n.kubelet.admit(pod("job", container("first", Role.INIT, gpus=2), container(gpus=1)))
        expected, state_dir = {"GPU0", "GPU1", "mlx5_0", "mlx5_1"}, n.root / "state"
        assert (await holders(n)).keys() == expected
        n.kubelet.empty_lists = math.inf
        for_doctor, for_probe = await asyncio.gather(
            doctor.holders(n.machine, n.root, state_dir, 5),
            probe.held(n.machine, n.root, state_dir, n.root),
        )
    assert for_doctor.devices == for_probe.keys() == expected
