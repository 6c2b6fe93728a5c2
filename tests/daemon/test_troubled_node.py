"""A driver that hangs, crashes or comes late, a disk that fails, and restarts amid them."""

import asyncio
import contextlib
import json
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from devplugin.model import Machine
from tests.daemon.test_field_reports import (
    HGX,
    QUICK,
    plugin_on,
    sick,
    started,
    status_of,
    until_sick,
    until_status,
)
from tests.support.daemon import bench
from tests.support.node import (
    BRISK,
    CRASH,
    DRIVER_NOT_LOADED,
    GPU_IS_LOST,
    HANG,
    UNKNOWN_ERROR,
    StandInNode,
    hanging,
    write,
)
from tests.support.plugin import GPU, NIC, eventually, in_loop

ALL = [gpu.name for gpu in HGX.gpus]
RAILS = {"nics": {"include": ["rails"]}}


@pytest.fixture
def host(tmp_path):
    return StandInNode(tmp_path, HGX)


def nvml_children():
    """The PIDs of this process's children that have the stand-in library loaded."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_ours = f"\nPPid:\t{os.getpid()}\n" in (process / "status").read_text()
            if is_ours and "libnvidia-ml" in (process / "maps").read_text():
                found.add(process.name)
    return found


async def reason(n, name):
    return (await status_of(n, name))["condition"]["reason"]


async def until_not_ready(n, because):
    """With None, waits until the plugin is Ready."""
    async with asyncio.timeout(20):
        while True:
            said = (await n.status())["not_ready"]
            if because in (said or "") if because else said is None:
                return


async def nvml(n):
    return json.loads(await n.command("status", "-o", "json"))["nvml"]


@in_loop
async def test_a_stall_past_its_limit_takes_every_gpu_out(host):
    async with plugin_on(host, timeouts=replace(BRISK, stall_s=0.1)) as n:
        host.fail("nvml", CRASH)
        await until_sick(n, GPU, ALL)
        assert await reason(n, "GPU0") == "unresponsive"
        await until_not_ready(n, "NVML has been stalled")
        host.fail("nvml", None)
        await until_sick(n, GPU, [])
        await until_not_ready(n, None)


@in_loop
async def test_polled_faults_outlive_a_restart_until_nvml_answers(host):
    async with bench(HGX, QUICK) as n:
        async with started(n, host):
            host.set_ecc(2, 3)
            host.fail(4, GPU_IS_LOST)
            await until_sick(n, GPU, ["GPU2", "GPU4"])
        host.fail("nvml", HANG)
        async with started(n, host, replace(BRISK, first_s=0.1)):
            assert sick(n, GPU) == ["GPU2", "GPU4"]
            host.fail(4, None)
            host.fail("nvml", None)
            await until_sick(n, GPU, ["GPU2"])


@in_loop
async def test_a_gpu_that_crashes_nvml_costs_that_gpu_alone(host):
    async with plugin_on(host, timeouts=replace(BRISK, skip_s=2)) as n:
        host.fail(3, CRASH)
        host.set_ecc(5, 1)
        await until_sick(n, GPU, ["GPU3", "GPU5"])
        assert "crash" in (await status_of(n, "GPU3"))["condition"]["detail"]
        host.fail(3, None)
        await until_sick(n, GPU, ["GPU5"])


@in_loop
async def test_a_failed_start_of_nvml_has_its_grace_and_then_no_hold_down(host, caplog):
    async with plugin_on(host, "version: 1", replace(BRISK, grace_s=0.5)) as n:
        await n.command("nvml", "release")
        host.fail("nvml", DRIVER_NOT_LOADED)
        await n.command("nvml", "resume")
        await until_sick(n, GPU, ALL)
        assert caplog.text.index("as they last were") < caplog.text.index("No GPUs were found")
        assert await reason(n, "GPU0") == "no_driver"
        await until_not_ready(n, "cannot be watched: NVML did not start (Driver Not Loaded)")
        await n.command("nvml", "release")
        await until_not_ready(n, None)
        await n.command("nvml", "resume")
        await until_not_ready(n, "NVML did not start")
        host.fail("nvml", None)
        await until_sick(n, GPU, [])
        await until_not_ready(n, None)


@in_loop
async def test_gpus_that_nvml_has_never_read_keep_the_plugin_unready_unless_disabled(host):
    host.set_nvml({f"fault.{index}.*": UNKNOWN_ERROR for index in range(8)})
    async with bench(HGX) as n, n.serving(host.roots, hardware_timeouts=BRISK):
        await n.kubelet.wait_for(NIC)
        await until_not_ready(n, "NVML answers for none")
        n.configure({"gpus": {"enabled": False}})
        await until_not_ready(n, None)


@pytest.mark.parametrize("ignored", [[], ["unresponsive"]])
@in_loop
async def test_known_gpus_that_all_stop_answering_make_the_plugin_unready(host, ignored):
    async with plugin_on(host, {"health": {"ignore": ignored}}) as n:
        host.set_nvml({f"fault.{index}.*": UNKNOWN_ERROR for index in range(8)})
        await until_not_ready(n, "NVML answers for none")
        assert "answers for none" in (await n.event("DevicesUnwatched", n.api.node_name))["message"]
        assert ("the check `unresponsive` off" in await n.command("status")) is bool(ignored)


@in_loop
async def test_a_gpu_that_nvml_has_never_listed_is_warned_of(host):
    host.list_gpus(range(7))
    async with plugin_on(host) as n:
        assert "NVML lists 7 of the 8 GPUs on the PCI bus" in await n.command("status")


@pytest.mark.parametrize(
    "file", [f"class/infiniband/{HGX.nics[0].name}/ports/1/state", "module/nvidia/version"]
)
@in_loop
async def test_a_read_that_hangs_for_long_makes_the_plugin_unready_until_it_returns(host, file):
    write(host.roots.sysfs / "module/nvidia", version="580.65")
    async with plugin_on(host, timeouts=replace(BRISK, call_s=0.5, stall_s=0.1)) as n:
        with hanging(host.roots.sysfs / file):
            await until_not_ready(n, "hangs")
        await until_not_ready(n, None)


@in_loop
async def test_a_cordon_by_name_stays_with_its_gpu_when_indexes_shift(host):
    async with bench(HGX, {"health": {"cordon": ["GPU3"]}}) as n:
        async with started(n, host):
            host.list_gpus([0, 2, 3, 4, 5, 6, 7])
            await until_sick(n, GPU, ["GPU1", "GPU3"])
        async with started(n, host):
            assert sick(n, GPU) == ["GPU1", "GPU3"]


@in_loop
async def test_rails_wait_for_the_gpus_on_the_bus(host, caplog):
    host.fail("nvml", HANG)
    async with (
        bench(HGX, RAILS) as n,
        n.serving(host.roots, hardware_timeouts=replace(BRISK, first_s=0.1)),
    ):
        await eventually(lambda: "no rails are offered" in caplog.text)
        assert "so no GPU is known yet" in caplog.text
        host.fail("nvml", None)
        assert len(await n.kubelet.wait_for(NIC)) == 8


@in_loop
async def test_a_node_without_gpus_offers_its_nics_despite_rails(tmp_path):
    host = StandInNode(tmp_path, Machine.build(nics=HGX.nics))
    async with bench(host.machine, RAILS) as n, n.serving(host.roots, hardware_timeouts=BRISK):
        assert len(await n.kubelet.wait_for(NIC)) == 10
        await until_not_ready(n, None)


@in_loop
async def test_a_failed_write_of_faults_is_warned_of_once_and_tried_again(host, caplog):
    async with bench(HGX, QUICK) as n:
        file = n.root / "state/faults.json"
        async with started(n, host):
            await eventually(file.exists)
            file.unlink()
            file.mkdir()
            for index in 0, 1:
                host.xid(index, 119)
                await until_sick(n, GPU, ALL[: index + 1])
            await reason(n, "GPU1")
            file.rmdir()
            await eventually(file.exists)
        assert caplog.text.count("Cannot write") == 1
        assert len(json.loads(file.read_text())["gpus"]) == 2


@in_loop
async def test_clear_keeps_a_nic_in_a_pod_and_tells_the_truth_of_a_degraded_gpu(host):
    async with plugin_on(host) as n:
        assert await n.admit(nics=1) == {HGX.nics[0].id}
        for nic in HGX.nics[:2]:
            host.hide_nic(nic)
        await until_sick(n, NIC, ["mlx5_1"])
        assert "is kept" in await n.command("clear", "mlx5_0")
        assert "forgotten" in await n.command("clear", "mlx5_1")
        await n.kubelet.wait_for(NIC, lambda nics: len(nics) == 9)

        host.set_link(1, 0, False)
        host.set_remapping(2, pending=True)
        for name in "GPU1", "GPU2":
            await until_status(n, name, lambda device: device["condition"])
        assert "GPU1 is healthy" in await n.command("clear", "GPU1")
        assert "degraded" in await n.command("clear", "GPU2")


@in_loop
async def test_a_release_of_nvml_outlives_a_restart_until_it_is_resumed(host):
    async with bench(HGX, QUICK) as n:
        async with started(n, host):
            await n.command("nvml", "release")
        host.set_ecc(4, 1)
        async with started(n, host):
            assert (await nvml(n), sick(n, GPU)) == ("released", [])
            await n.command("nvml", "resume")
        async with started(n, host):
            await until_sick(n, GPU, ["GPU4"])


@in_loop
async def test_a_release_of_nvml_covers_both_instances_of_an_upgrade(host):
    async with bench(HGX, QUICK) as n:
        strangers = nvml_children()
        async with started(n, host), started(n, host):
            await eventually(lambda: len(nvml_children() - strangers) == 2)
            assert "is released" in await n.command("nvml", "release")
            assert not nvml_children() - strangers
            await n.command("nvml", "resume")
            await eventually(lambda: len(nvml_children() - strangers) == 2)


@in_loop
async def test_only_the_newer_of_two_instances_writes_the_faults(host, tmp_path_factory):
    def saved_faults():
        return list(json.loads((n.root / "state/faults.json").read_text()).get("vitals", ()))

    newer_host = StandInNode(tmp_path_factory.mktemp("newer"), HGX)
    async with bench(HGX, QUICK) as n, started(n, host):
        async with started(n, newer_host):
            newer_host.set_ecc(1, 1)
            await eventually(lambda: saved_faults() == [HGX.gpus[1].id])
            host.set_ecc(0, 1)
            await eventually(lambda: any("GPU0" in each["message"] for each in n.api.posted_events))
            await reason(n, "GPU1")
            assert saved_faults() == [HGX.gpus[1].id]
        await eventually(lambda: saved_faults() == [HGX.gpus[0].id])


@in_loop
async def test_a_read_that_hangs_at_the_start_stops_neither_the_offer_nor_sigterm(host):
    with hanging(host.function(HGX.gpus[0].pci_address) / "vendor"):
        async with bench(HGX) as n, n.process(*host.flags) as process:
            await n.offered()
            await eventually(lambda: "hangs" in n.log)
            process.terminate()
            assert await asyncio.wait_for(process.wait(), 20) == 0
