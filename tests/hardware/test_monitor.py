"""A running monitor: the real pynvml, in the real child, over the stand-in library."""

import asyncio
import itertools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from msgspec import structs

from devplugin.hardware import rdma, verbs
from devplugin.hardware.nvml_messages import (
    EventsFail,
    GpuCount,
    GpuReading,
    NvmlReport,
    PollPlan,
    XidEvent,
)
from devplugin.hardware.sysfs import attribute
from devplugin.model import Absence, Machine, Nic, NvmlState, RecoveryAction, Vitals
from devplugin.model.snapshot import IMEX_CHANNEL
from devplugin.system.child import Child
from devplugin.system.parent import json_codec
from devplugin.topology.builtin import MACHINES
from tests.support import node as standin
from tests.support.node import HANG, StandInNode
from tests.support.plugin import in_loop

GB200 = MACHINES["gb200"]()
GPU = [gpu.id for gpu in GB200.gpus]
NIC = GB200.nics[0]
WELL = Vitals(
    uncorrected_ecc=0,
    remap_pending=False,
    remap_failed=False,
    recovery_action=RecoveryAction.NONE,
    fabric_ready=True,
    nvlinks=18,
    most_nvlinks=18,
)


@pytest.fixture
def node(tmp_path):
    return StandInNode(tmp_path, GB200)


@pytest.fixture
def nics_only(tmp_path):
    node = StandInNode(tmp_path, Machine.build(nics=GB200.nics))
    node.library.unlink()
    return node


def all_well(snapshot):
    well = snapshot.vitals == dict.fromkeys(GPU, WELL)
    return well and snapshot.nvml is NvmlState.RUNNING and not snapshot.absent


def unwell(snapshot):
    return {gpu for gpu, vitals in snapshot.vitals.items() if vitals.lost or vitals.error}


def holders(node):
    maps = Path("/proc").glob("[0-9]*/maps")
    mine = (m for m in maps if f"\nPPid:\t{os.getpid()}\n" in attribute(m.with_name("status")))
    return [path for path in mine if str(node.library) in path.read_text()]


def test_the_first_snapshot_is_whole_and_later_ones_differ_but_share_its_machine(node, watch):
    watched = watch(node)
    first = watched.until()
    assert (first.machine, first.warnings, first.rdma_cm) == (GB200, (), True)
    assert all_well(first)
    node.set_ecc(0, 2)
    node.set_remapping(0, pending=True)
    node.set_remapping(1, failed=True)
    node.set_recovery_action(1, RecoveryAction.DRAIN_AND_RESET)
    node.fail(2, standin.NOT_SUPPORTED, "nvmlDeviceGetGpuFabricInfoV")
    node.set_nvml({"3.recovery_action": None, "3.ecc": None, "3.remap_pending": None})
    action = RecoveryAction.DRAIN_AND_RESET
    expected = [
        structs.replace(WELL, uncorrected_ecc=2, remap_pending=True),
        structs.replace(WELL, remap_failed=True, recovery_action=action),
        WELL,
        Vitals(fabric_ready=True, nvlinks=18, most_nvlinks=18),
    ]
    assert watched.until(lambda s: [s.vitals[g] for g in GPU] == expected).machine is first.machine
    assert all(a != b for a, b in itertools.pairwise(watched.seen))


def test_a_gpu_has_a_clique_only_while_it_is_on_a_fabric_that_reaches_other_nodes(node, watch):
    def fabric(snapshot):
        return [(snapshot.vitals[g.id].fabric_ready, g.clique) for g in snapshot.machine.gpus]

    node.set_clique(0, None)
    node.set_clique(1, "00000000-0000-0000-0000-000000000000.0")
    node.set_fabric(2, False)
    node.set_fabric(3, True, status=standin.UNKNOWN_ERROR)
    node.fail(2, standin.NOT_SUPPORTED, "nvmlDeviceGetGpuFabricInfoV")
    watched = watch(node)
    assert fabric(watched.until()) == [(None, None), (True, None), (False, None), (False, None)]
    clique = "0123abcd-0000-4000-8000-00000000ff01.4294967294"
    for index in range(4):
        node.set_clique(index, clique)
    watched.until(lambda s: fabric(s) == [(True, clique)] * 4)


def test_shared_nvidia_nodes_are_followed_under_both_roots(node, watch):
    watched = watch(node)
    assert watched.until().nvidia_nodes == {"nvidiactl"}
    node.add_dev_node(IMEX_CHANNEL)
    node.add_dev_node("nvidia-other")
    standin.write(node.roots.driver / "dev", **{"nvidia-uvm": ""})
    watched.until(lambda s: s.nvidia_nodes == {"nvidiactl", "nvidia-uvm", IMEX_CHANNEL})
    (node.roots.dev / IMEX_CHANNEL).unlink()
    watched.until(lambda s: s.nvidia_nodes == {"nvidiactl", "nvidia-uvm"})


def test_lost_nvlinks_change_the_machine_until_they_return(node, watch):
    watched = watch(node)
    watched.until()
    node.set_link(0, 7, False)
    snapshot = watched.until(lambda s: s.machine.nvlinks(GPU[0], GPU[1]) == 17)
    assert snapshot.vitals[GPU[0]] == structs.replace(WELL, nvlinks=17)
    assert snapshot.machine.nvlinks(GPU[1], GPU[2]) == 18
    node.set_link(0, 7, True)
    watched.until(lambda s: s.machine == GB200)


def test_xids_name_their_gpu_and_a_storm_does_not_bury_a_rare_one(node, watch):
    node.set_nvml(
        {"0.events": standin.DOUBLE_BIT_ECC_EVENT, "1.events": standin.XID_EVENT, "3.events": None}
    )
    watched = watch(node)
    assert "Xids of GPU0, GPU3 go unheard" in watched.until().warnings[0]
    node.xid(1, 79)
    for _ in range(600):
        node.xid(2, 13)
    node.xid(None, 62)
    snapshot = watched.until(lambda s: "Xid 62 named no GPU" in s.warnings[-1])
    heard = [(xid.gpu, xid.number) for xid in snapshot.xids]
    assert heard == [(GPU[1], 79)] + [(GPU[2], 13)] * 255
    assert all(a.serial < b.serial for a, b in itertools.pairwise(snapshot.xids))
    assert all_well(snapshot)


def test_a_failing_event_wait_is_told_and_tried_again(node, watch):
    node.fail("nvml", standin.UNKNOWN_ERROR, "nvmlEventSetWait_v2")
    watched = watch(node)
    assert all_well(watched.until(lambda s: s.warnings and "go unheard" in s.warnings[0]))
    node.fail("nvml", None, "nvmlEventSetWait_v2")
    node.xid(0, 48)
    watched.until(lambda s: s.xids and not s.warnings)


def test_gpus_that_fail_hang_or_are_lost_cost_only_themselves_and_recover(node, watch, spawns):
    watched = watch(node, call_s=0.6)
    watched.until(all_well)
    started = len(spawns)
    for index, outcome in enumerate((standin.UNKNOWN_ERROR, HANG, standin.GPU_IS_LOST)):
        node.fail(index, outcome)
    snapshot = watched.until(lambda s: unwell(s) == set(GPU[:3]))
    assert (snapshot.machine, snapshot.nvml) == (GB200, NvmlState.RUNNING)
    assert "Unknown Error" in snapshot.vitals[GPU[0]].error
    assert "no answer" in snapshot.vitals[GPU[1]].error
    assert snapshot.vitals[GPU[2]] == structs.replace(WELL, lost=True)
    for index in range(3):
        node.fail(index, None)
    watched.until(all_well)
    assert len(spawns) == started


OPTIONAL = {
    "RemappedRows": "row remapping",
    "TotalEccErrors": "ECC count",
    "FieldValues": "recovery action",
    "GpuFabricInfoV": "fabric state",
    "MigMode": "MIG mode",
    "PciInfo_v3": "PCI address",
    "MinorNumber": "minor number",
    "Name": "product name",
    "MemoryInfo": "memory size",
}


def test_a_reading_that_fails_from_the_start_costs_only_itself_until_it_works(tmp_path, watch):
    node = StandInNode(tmp_path, MACHINES["dgx-2"]())
    for index, call in enumerate(OPTIONAL):
        node.fail(index, standin.UNKNOWN_ERROR, f"nvmlDeviceGet{call}")
    watched = watch(node)
    first = watched.until()
    assert (len(first.machine.gpus), unwell(first)) == (16, set())
    for index, what in enumerate(OPTIONAL.values()):
        assert f"The {what} of GPU{index} cannot be read (Unknown Error)" in str(first.warnings)
    node.set_ecc(0, 1)
    watched.until(lambda s: s.vitals[node.machine.gpus[0].id].uncorrected_ecc)
    node.set_nvml(dict.fromkeys(key for key in node.nvml if key.startswith("fault")))
    watched.until(lambda s: s.machine == node.machine and not s.warnings)


def test_a_reading_that_fails_ends_no_fault(node, watch):
    node.set_remapping(0, failed=True)
    node.set_recovery_action(1, RecoveryAction.RESET)
    watched = watch(node)
    before = watched.until()
    node.fail(0, standin.UNKNOWN_ERROR, "nvmlDeviceGetRemappedRows")
    node.set_nvml({"1.field_error": standin.UNKNOWN_ERROR})
    assert watched.until(lambda s: len(s.warnings) == 2).vitals == before.vitals


def test_a_gpu_is_unwell_if_one_reading_finds_it_lost_or_several_fail(node, watch):
    node.fail(0, standin.GPU_IS_LOST, "nvmlDeviceGetRemappedRows")
    for index in 1, 2:
        for call in list(OPTIONAL)[: index + 1]:
            node.fail(index, standin.UNKNOWN_ERROR, f"nvmlDeviceGet{call}")
    for call in "Name", "MemoryInfo":  # these tell nothing of its state
        node.fail(1, standin.UNKNOWN_ERROR, f"nvmlDeviceGet{call}")
    snapshot = watch(node, GB200).until()
    assert unwell(snapshot) == {GPU[0], GPU[2]}
    assert "ECC count, recovery action, row remapping" in snapshot.vitals[GPU[2]].error


def test_what_seldom_changes_is_read_only_after_an_event_a_change_or_a_failure(node, watch):
    watched = watch(node, full_poll_s=600)
    watched.until(all_well)
    node.set_nvml({"trace": 1} | {f"{index}.link0.active": 0 for index in range(4)})
    watched.until(lambda _: node.calls(3)["nvmlDeviceGetUUID"] > 3)
    calls = node.calls(3)
    assert calls.total() <= 6 * (calls["nvmlDeviceGetUUID"] + 2)
    node.xid(0, 74)
    node.set_nvml({"1.fabric_health": 0xA9})
    node.fail(2, standin.GPU_IS_LOST)
    watched.until(unwell)
    node.fail(2, None)
    snapshot = watched.until(lambda s: [s.vitals[g].nvlinks for g in GPU] == [17, 17, 17, 18])
    assert snapshot.vitals[GPU[1]].fabric_health == 0xA9


@pytest.mark.parametrize("known", [GB200, None], ids=["known", "unknown"])
def test_gpus_that_are_sick_at_start_are_carried_or_warned_of_until_they_answer(node, watch, known):
    node.fail(0, standin.GPU_IS_LOST)
    node.fail(2, HANG)
    watched = watch(node, known, straggler_s=0.3)
    first = watched.until()
    if known:
        assert (first.machine, unwell(first), first.absent) == (GB200, {GPU[0], GPU[2]}, {})
        assert first.vitals[GPU[0]].lost
    else:
        assert [gpu.id for gpu in first.machine.gpus] == [GPU[1], GPU[3]]
        assert [warning[:16] for warning in first.warnings] == [f"GPU{i} is left out" for i in "02"]
    node.fail(0, None)
    node.fail(2, None)
    assert watched.until(all_well).machine == GB200


def test_a_start_that_hangs_does_not_hold_back_the_nics(node, watch):
    node.fail("nvml", HANG)
    watched = watch(node, Machine.build(GB200.gpus), first_s=0.2)
    first = watched.until(lambda s: s.machine.nics)
    assert (first.nvml, first.machine.gpus, unwell(first)) == (NvmlState.STALLED, GB200.gpus, set())
    node.fail("nvml", None)
    watched.until(all_well)


@pytest.mark.parametrize("outcome", [HANG, standin.CRASH])
def test_a_stall_blames_no_gpu_until_it_has_lasted_too_long(node, watch, spawns, outcome):
    watched = watch(node, call_s=0.6, stall_s=0.3, skip_s=1)
    watched.until(all_well)
    watched.seen.clear()
    node.set_nvml({f"fault.{index}.*": outcome for index in range(4)})
    watched.until(lambda s: unwell(s) == set(GPU) and len(spawns) > 1)
    stalled = watched.seen[0]
    assert (stalled.nvml, stalled.machine, unwell(stalled)) == (NvmlState.STALLED, GB200, set())
    assert "as they last were" in stalled.warnings[0]
    node.set_nvml({f"fault.{index}.*": None for index in range(4)})
    assert not watched.until(all_well).warnings


def test_a_gpu_whose_calls_crash_nvml_is_left_alone_so_that_the_rest_are_read(node, watch):
    node.fail(0, standin.CRASH)
    snapshot = watch(node, GB200).until(lambda s: s.nvml is NvmlState.RUNNING)
    assert unwell(snapshot) == {GPU[0]}
    assert snapshot.vitals[GPU[0]].error == "calls on it crash NVML"


def test_the_only_gpu_is_blamed_for_its_hang_and_nvml_is_restarted(tmp_path, watch, spawns):
    node = StandInNode(tmp_path, Machine.build(GB200.gpus[:1]))
    watched = watch(node, call_s=0.5)
    watched.until(lambda s: s.nvml is NvmlState.RUNNING)
    node.fail(0, HANG)
    assert watched.until(unwell).nvml is NvmlState.RUNNING
    watched.until(lambda s: len(spawns) > 1)
    node.fail(0, None)
    watched.until(lambda s: not unwell(s))


def test_release_lets_go_of_nvml_even_when_it_hangs_and_resume_takes_it_up(node, watch):
    watched = watch(node)
    before = watched.until()
    assert holders(node)
    node.fail(1, HANG)
    watched.run(watched.monitor.release())
    assert not holders(node)
    released = watched.until(lambda s: s.nvml is NvmlState.RELEASED)
    assert released == structs.replace(before, nvml=NvmlState.RELEASED)
    node.fail(1, None)
    node.remove_nic(NIC)
    watched.until(lambda s: s.absent)
    assert not holders(node)
    watched.monitor.resume()
    watched.until(lambda s: s.nvml is NvmlState.RUNNING)


def test_a_node_without_a_driver_is_left_alone_until_one_is_installed(node, watch, spawns):
    aside = node.library.rename(node.library.with_name("aside"))
    for path in list(node.roots.dev.glob("nvidia*")):
        path.unlink()
    watched = watch(node)
    assert watched.until().nvml is NvmlState.UNAVAILABLE
    for nic in GB200.nics:  # time for many retries
        node.hide_nic(nic)
        watched.until(lambda s, nic=nic: nic.id in s.absent)
    assert len(spawns) == 1
    aside.rename(node.library)
    watched.until(lambda s: s.machine.gpus == GB200.gpus)
    shutil.copy(node.library, aside)
    aside.rename(node.library)
    watched.until(lambda s: len(spawns) == 3)


def test_gpus_may_come_late_go_and_change_index(node, watch):
    node.list_gpus([])
    watched = watch(node, GB200)
    assert watched.until().absent == dict.fromkeys(GPU, Absence.MISSING)
    node.list_gpus([3, 2, 1])
    snapshot = watched.until(lambda s: list(s.absent) == [GPU[0]])
    assert [gpu.name for gpu in snapshot.machine.gpus] == [GPU[0], "GPU2", "GPU1", "GPU0"]
    watched.monitor.forget(GPU[0])
    watched.monitor.forget(GPU[1])
    assert set(watched.until(lambda s: not s.absent).vitals) == set(GPU[1:])
    node.set_nvml({"0.uuid": "GPU-spare"})
    snapshot = watched.until(lambda s: "GPU-spare" in s.vitals)
    assert (set(snapshot.vitals), snapshot.absent) == ({GPU[1], GPU[2], "GPU-spare"}, {})


def test_a_gpu_that_is_added_behind_the_others_is_found(node, watch):
    node.set_nvml({"count": 3})
    watched = watch(node)
    assert len(watched.until().machine.gpus) == 3
    node.set_nvml({"count": 4})
    watched.until(all_well)


def test_a_port_that_is_down_keeps_its_rate_and_only_new_devices_cost_slow_reads(
    nics_only, watch, monkeypatch
):
    asked = []

    async def ask(timeouts):
        asked.append("verbs")
        return verbs.NoVerbs("not here")

    monkeypatch.setattr(verbs, "usable", lambda dev: True)
    monkeypatch.setattr(verbs, "ask", ask)
    watched = watch(nics_only)
    assert "sysfs alone" in watched.until().warnings[-1]
    # Were its VPD read again, the NIC would be dropped for managing NVSwitches.
    (nics_only.function(NIC.id) / "vpd").write_bytes(standin.vpd(VA=b"SMDL=SW_MNG"))
    [port] = NIC.ports
    for state, rate, kept in ("DOWN", 10, port.rate_gbps), ("ACTIVE", 50, 50), ("INIT", 10, 50):
        nics_only.set_port(NIC.name, replace(port, state=state, rate_gbps=rate))
        expected = (replace(port, state=state, rate_gbps=kept),)
        watched.until(lambda s, expected=expected: s.machine.devices[NIC.id].ports == expected)
    assert len(asked) == 1
    nics_only.add_nic(plugged_in("mlx5_9", "uverbs9"))
    snapshot = watched.until(lambda s: len(asked) == 2 and "0000:77:00.0" in s.machine.devices)
    assert NIC.id in snapshot.machine.devices


def test_verbs_that_hang_delay_the_first_snapshot_briefly_and_are_not_asked_again(
    nics_only, watch, monkeypatch
):
    asked = []

    async def hang(timeouts):
        asked.append("verbs")
        await asyncio.Future()

    monkeypatch.setattr(verbs, "usable", lambda dev: True)
    monkeypatch.setattr(verbs, "ask", hang)
    watched = watch(nics_only, first_s=0.5)
    watched.until(lambda s: s.machine.nics)
    assert watched.seen[0].machine.nics or "hangs" in watched.seen[0].warnings[-1]
    nics_only.hide_nic(NIC)
    watched.until(lambda s: s.absent)
    assert len(asked) == 1


def test_a_nic_is_not_remembered_half_gone(nics_only, watch, monkeypatch):
    (nics_only.roots.sysfs / "class/infiniband_verbs" / NIC.uverbs).unlink()
    scan = rdma.scan

    def scan_while_it_goes(*arguments):
        monkeypatch.setattr(rdma, "scan", scan)
        found = scan(*arguments)
        nics_only.hide_nic(NIC)
        shutil.rmtree(nics_only.function(NIC.id))
        return found

    monkeypatch.setattr(rdma, "scan", scan_while_it_goes)
    snapshot = watch(nics_only, nics_only.machine).until(lambda s: s.absent)
    assert snapshot.machine.devices[NIC.id] == NIC


def plugged_in(name, uverbs):
    address = "0000:77:00.0"
    fields = {"netdevs": (), "umad": (), "issm": ()}
    return replace(NIC, id=address, pci_address=address, name=name, uverbs=uverbs, **fields)


def test_a_nic_in_a_pod_is_hidden_across_a_restart_with_its_present_nodes(nics_only, watch):
    known = Machine.build(nics=[replace(NIC, uverbs="uverbs40"), *GB200.nics[1:]])
    nics_only.hide_nic(NIC)
    watched = watch(nics_only, known)
    first = watched.until()
    assert (first.machine, first.absent) == (nics_only.machine, {NIC.id: Absence.HIDDEN})
    nics_only.remove_nic(NIC)
    assert watched.until(lambda s: s.absent == {NIC.id: Absence.MISSING}).machine is first.machine
    nics_only.add_nic(NIC)
    assert watched.until(lambda s: not s.absent).machine is first.machine


def test_a_missing_nic_gives_up_the_name_and_node_that_a_new_one_takes(nics_only, watch):
    watched = watch(nics_only)
    watched.until()
    nics_only.remove_nic(NIC)
    new = plugged_in(NIC.name, NIC.uverbs)
    nics_only.add_nic(new)
    machine = watched.until(lambda s: new.id in s.machine.devices).machine
    assert machine.find(NIC.name) == new
    assert machine.devices[NIC.id] == replace(NIC, name=NIC.id, uverbs=None)
    watched.monitor.forget(NIC.id)
    watched.until(lambda s: NIC.id not in s.machine.devices)


def test_renamed_nics_leave_nothing_behind(nics_only, watch):
    soft = Nic(id="rxe0", name="rxe0", uverbs="uverbs30", ports=NIC.ports)
    nics_only.add_nic(soft)
    known = watch(nics_only).until().machine
    renamed = {nics_only.rename_nic(soft, "rxe7"), nics_only.rename_nic(NIC, "ibp1s0")}
    snapshot = watch(nics_only, known).until()
    assert (set(snapshot.machine.nics), snapshot.absent) == ({*renamed, *GB200.nics[1:]}, {})


def test_missing_devices_are_bounded_and_yield_their_slots(nics_only, watch):
    gone = [Nic(id=f"rxe{n}", name=f"rxe{n}") for n in range(70)]
    known = Machine.build([replace(GB200.gpus[0], pci_address=NIC.pci_address)], gone)
    assert set(watch(nics_only, known).until().absent) == {nic.id for nic in gone[-64:]}


@pytest.mark.parametrize(
    "file",
    [
        f"class/infiniband/{NIC.name}/ports/1/state",
        f"bus/pci/devices/{GB200.gpus[0].pci_address}/vendor",
        "devices/system/node/node0/cpulist",
        "module/nvidia/version",
    ],
)
def test_a_read_that_hangs_is_told_and_stops_neither_the_start_nor_news_of_gpus(node, watch, file):
    standin.write(node.roots.sysfs / "module/nvidia", version="580.65")
    with standin.hanging(node.roots.sysfs / file):
        watched = watch(node, GB200, first_s=0.2, call_s=0.5)
        snapshot = watched.until(lambda s: all_well(s) and s.warnings)
        assert (snapshot.machine, snapshot.rdma_cm) == (GB200, True)
        assert (snapshot.nvidia_nodes, snapshot.gpus_on_bus) == ({"nvidiactl"}, True)
        assert all("hangs" in warning for warning in snapshot.warnings)
        assert not (snapshot.blind_to_gpus or snapshot.blind_to_nics)
        node.set_link(2, 0, False)
        watched.until(lambda s: s.machine.nvlinks(GPU[2], GPU[3]) == 17)
        node.xid(0, 79)
        node.fail(1, standin.GPU_IS_LOST)
        watched.until(lambda s: s.xids and s.vitals[GPU[1]].lost)
    watched.until(lambda s: not s.warnings)


def test_gpus_are_watched_without_a_place_until_a_read_of_the_bus_returns(node, watch):
    with standin.hanging(node.function(GB200.gpus[0].pci_address) / "numa_node"):
        watched = watch(node, first_s=0.2)
        assert [gpu.pci_bridges for gpu in watched.until(all_well).machine.gpus] == [()] * 4
    watched.until(lambda s: s.machine == GB200 and not s.warnings)


def test_a_look_for_pyverbs_that_hangs_does_not_stop_the_loop(nics_only, watch, monkeypatch):
    file = nics_only.roots.dev / "infiniband/rdma_cm"
    monkeypatch.setattr(verbs, "usable", lambda dev: attribute(file))
    with standin.hanging(file):
        assert "hangs" in watch(nics_only, first_s=0.1).until().warnings[-1]


def test_a_double_bit_event_is_polled_at_once(node, watch):
    watched = watch(node, poll_s=5, call_s=30)
    watched.until()
    node.set_nvml({"0.ecc": 1})  # no event, so this waits for its poll
    node.set_ecc(1, 1)
    assert watched.until(lambda s: s.vitals[GPU[1]].uncorrected_ecc).vitals[GPU[0]] == WELL


@in_loop
async def test_neither_events_nor_a_failing_wait_for_them_make_the_child_spin(tmp_path):
    node = StandInNode(tmp_path, Machine.build(GB200.gpus[:1]))
    plan = PollPlan(poll_s=600, full_poll_s=0, one_by_one_s=None, skip_s={})
    arguments, codec = (
        (str(node.roots.driver), msgspec.json.encode(plan).decode()),
        json_codec(NvmlReport),
    )
    async with Child("devplugin.hardware.nvml_child", *arguments, codec=codec) as child:

        async def news(within_s=None):
            while isinstance(report := await child.receive(within_s), GpuCount):
                pass
            return report

        assert isinstance(await news(), GpuReading)
        node.xid(0, 13)
        assert isinstance(await news(), XidEvent)
        assert await news(0.1) is None  # no poll follows at once
        node.fail("nvml", standin.UNKNOWN_ERROR, "nvmlEventSetWait_v2")
        assert isinstance(await news(), EventsFail)
        node.fail("nvml", None, "nvmlEventSetWait_v2")
        node.xid(0, 13)
        assert await news(0.1) is None
