"""The slots that the scheduler is shown, and the driver's readiness."""

import random
import re
import socket
from dataclasses import replace
from http import HTTPStatus

from devplugin.config import Config, NicPool, Nics
from devplugin.frontends.dra.slots import attributes, slots_to_publish
from devplugin.kube.objects import NODES
from devplugin.model import Condition, Machine, Nic, Snapshot
from devplugin.model.claims import ClaimedSlot, ClaimName
from devplugin.node.allocations import Allocation, Allocations
from devplugin.publish import report
from devplugin.publish.options import PublishOptions
from devplugin.resources import build_resources
from devplugin.topology.builtin import MACHINES
from tests.support.dra import dra_bench, dra_node
from tests.support.plugin import GPU, eventually, in_loop

HGX = MACHINES["hgx-h100"]()
SICK = Condition(healthy=False, reason="xid", detail="", since=0)


def gpus(machine=HGX, sick=()):
    conditions = dict.fromkeys(sick, SICK)
    return build_resources(Snapshot(machine=machine), Config(), conditions).placeable[GPU]


def test_the_schedulers_free_slots_are_always_the_free_healthy_devices():
    rng, published, held, sick = random.Random(1), [], {}, set()
    for number in range(400):
        free = sorted({gpu.id for gpu in HGX.gpus} - sick - set(held.values()))
        open_slots = [slot for slot in published if slot not in held]
        assert len(open_slots) == len(free) or not number
        match rng.choice(["claim", "claim", "end", "fault"]):
            case "claim" if open_slots:
                held[rng.choice(open_slots)] = rng.choice(free)
            case "end" if held:
                del held[rng.choice(list(held))]
            case "fault":
                sick ^= {rng.choice([*sick, rng.choice(HGX.gpus).id])}
        claim = ClaimName("", "", "")
        records = (
            Allocation(GPU, frozenset([d]), claimed=ClaimedSlot(claim, "", s))
            for s, d in held.items()
        )
        allocations, before = Allocations(records=frozenset(records)), set(published)
        published = slots_to_publish("n", gpus(sick=sick), allocations, published)
        assert not sick & {held.get(slot) for slot in published}
        assert before <= set(published) or before >= set(published)  # no slot gives way to another


def test_any_resource_and_any_number_of_devices_make_valid_slices():
    machine = Machine.build(nics=[Nic(id=f"n{n}", name=f"n{n}") for n in range(130)])
    pools = []
    for resource in "rdma/Hca_a", "rdma/hca.a", f"{'a' * 60}.io/{'b' * 63}":
        config = Config(nics=Nics(pools=(NicPool(resource=resource),)))
        advertised = build_resources(Snapshot(machine=machine), config).placeable[resource]
        pools += (slot.pool for slot in slots_to_publish("n", advertised, Allocations(), ()))
    assert sorted(map(pools.count, set(pools))) == [2, 2, 2, 128, 128, 128]
    assert all(re.fullmatch("n/[a-z0-9][-a-z0-9]{,61}[a-z0-9]", pool) for pool in pools)


def test_a_slot_has_only_the_attributes_that_all_its_devices_share():
    first, second, *_ = HGX.gpus
    mixed = Machine.build([first, replace(second, product="Another")])
    assert attributes(gpus())["product"] == first.product
    assert attributes(gpus(mixed)) == {"resource": GPU, "memoryMiB": first.memory_mib}


@in_loop
async def test_slices_come_back_when_wiped_and_shrink_for_a_cordon_which_is_no_fault():
    async with dra_node() as n:
        n.api.wipe_slices()
        await n.until_slots(8, 8)
        [held] = await n.run("a", gpus=1)
        n.cordon(held, "repair")
        await n.until_slots(7, 8)
        assert all((await n.health()).values())
        assert {each["spec"]["pool"]["generation"] for each in n.api.slices.values()} == {1, 2}
        status = await n.status()
        assert (status["not_ready"], status["resources"][0]["free"]) == (None, 7)
        await n.end("a")
        assert held not in await n.run("b", gpus=7)


@in_loop
async def test_no_slot_is_offered_beside_a_device_plugin_for_the_same_resource():
    async with dra_node() as n:
        n.api.patch(NODES, {"status": {"allocatable": {GPU: "8"}}})
        await n.until_slots(0, 8)
        assert f"a device plugin offers {GPU}" in (await n.status())["not_ready"]
        n.api.patch(NODES, {"status": {"allocatable": {GPU: "0"}}})
        await n.until_slots(8, 8)


@in_loop
async def test_a_driver_that_cannot_serve_says_why_and_clears_a_dead_ones_socket(caplog):
    async with dra_bench() as n:
        n.api.write_refusal = HTTPStatus.FORBIDDEN
        with socket.socket(socket.AF_UNIX) as killed:
            killed.bind(str(dead := n.registry / "devplugin-00000000.sock"))
        async with n.driver() as own:
            await eventually(lambda: "Cannot write the ResourceSlices" in caplog.text)
            assert "ResourceSlices: status 403" in (await n.status())["not_ready"]
            await n.register(own, error="no such version")
            assert "refused the DRA driver: no such" in (await n.status())["not_ready"]
            own.unlink()
            await eventually(lambda: n.sockets() and not dead.exists())


@in_loop
async def test_the_slots_of_a_pod_that_has_yet_to_start_are_the_last_to_go():
    async with dra_node() as n:
        await n.run("first", gpus=4)
        n.pod("slow", main=[n.claim("slow", gpus=4)])
        await n.end("first")
        n.cordon("GPU0", "repair")
        await n.until_slots(7, 8)
        assert {f"slot-{i}" for i in range(4, 8)} < {slot for _, slot in n.api.slots(GPU)}


@in_loop
async def test_the_nodes_report_counts_claimed_devices_as_held():
    async with dra_node(publish=PublishOptions(report=True)) as n:
        await n.run("a", gpus=3)

        def held():
            text = n.api.objects[NODES]["metadata"].get("annotations", {}).get(report.ANNOTATION)
            return text and report.read(text).held.get("")

        await eventually(held)
        assert sum(held()[GPU].values()) == 3
