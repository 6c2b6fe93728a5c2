"""A change from one API to the other, under running pods."""

import contextlib
import shutil

import pytest

from devplugin.kube.objects import NODES
from devplugin.node.holders import possibly_held, read_allocations
from tests.support.daemon import TRUSTING
from tests.support.dra import Refusal, dra_bench
from tests.support.plugin import GPU, eventually, in_loop


async def refusal_to_allocate(n, device):
    """As from a kubelet that has yet to hear our latest list."""
    with pytest.raises(Exception) as refusal:
        await n.kubelet.registry.clients[GPU].allocate([device])
    return str(refusal.value)


@in_loop
async def test_dra_waits_for_the_device_plugins_end_and_then_serves_its_pods_ids_alone(caplog):
    async with dra_bench() as n, contextlib.AsyncExitStack() as new:
        async with n.serving():
            await n.offered()
            await new.enter_async_context(n.serving(dra=True))
            await eventually(lambda: "Standing by" in caplog.text)
            held = await n.admit(gpus=3, name="limits")
            assert not n.sockets()
        await eventually(n.sockets)
        await n.register(*n.sockets())
        await n.until_slots(5, 8)
        await n.kubelet.wait_for(GPU, lambda listed: {d.id for d in listed if d.healthy} == held)
        assert "through DRA" in await refusal_to_allocate(n, min(held))
        assert held.isdisjoint(await n.run("claim", gpus=5))
        n.api.patch(NODES, {"status": {"allocatable": {GPU: "3"}}})  # and it lags behind from here
        await n.delete("limits")
        await n.until_slots(8, 8)
        await eventually(lambda: GPU not in n.kubelet.registry.clients)


@in_loop
async def test_the_device_plugin_withholds_claimed_devices_and_sees_their_claims_out():
    async with dra_bench() as n:
        async with n.driver():
            await n.until_slots(8, 8)
            held = await n.run("old", gpus=3)
            n.pod("late", main=[n.claim("late", gpus=1)])
        async with n.driver(dra=False):
            await n.until_slots(0, 0)
            await n.offered()
            assert "another pod still holds" in await refusal_to_allocate(n, min(held))
            assert (await n.status())["resources"][0]["free"] == 5
            assert held.isdisjoint(await n.admit(gpus=5))
            with pytest.raises(Refusal, match="gone back to the device plugin"):
                await n.prepare("late")
            assert {device.device_name for device in (await n.prepare("old"))["old"]} == held
            shutil.move(n.registry, n.root / "unmounted")
            assert "dra.finishClaims" in (await n.status())["not_ready"]
            shutil.move(n.root / "unmounted", n.registry)
            await eventually(n.sockets)
            await n.end("old")
            await n.kubelet.wait_for(GPU, lambda listed: all(d.healthy for d in listed))
            assert await n.admit(gpus=3) == held


@in_loop
async def test_a_driver_lingers_for_a_claim_that_was_refused_and_so_has_no_record():
    async with dra_bench() as n:
        async with n.driver():
            await n.until_slots(8, 8)
        async with n.driver(dra=False):
            await n.unprepare("refused")
            await n.until_slots(0, 0)


@in_loop
async def test_a_program_beside_the_plugin_sees_another_drivers_claim():
    async with dra_bench() as n:
        n.kubelet.driver, n.kubelet.prepared = "gpu.nvidia.com", {"pod": {"claim": ["gpu-3"]}}
        allocations, _ = await read_allocations(n.root, n.root / "state", TRUSTING)
        [(device, record)] = possibly_held(allocations, n.machine).items()
        assert (device, str(record.pod)) == ("GPU3", "default/pod")
