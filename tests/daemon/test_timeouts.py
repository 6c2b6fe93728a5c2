"""Sources that are slow are waited for. Those that time out are skipped until they are well."""

import asyncio
import json
import logging
import math

import pytest

from tests.support.daemon import bench, node
from tests.support.plugin import GPU, NIC, eventually, in_loop


@pytest.fixture(autouse=True)
def log_recoveries(caplog):
    caplog.set_level(logging.INFO)


async def last_decision(n):
    return json.loads(await n.command("status", "-o", "json"))["decisions"][-1]


async def has_the_facts(n):
    await n.admit(gpus=1, name="probe")
    decision = await last_decision(n)
    return (decision["pod"], decision["fallbacks"]) == ("default/probe", [])


@in_loop
async def test_a_slow_kubelet_and_a_slow_api_server_are_waited_for():
    async with node() as n:
        n.api.hold_watches()
        n.kubelet.list_delay_seconds = n.api.delay_seconds = 0.3
        assert n.quality(await n.admit(4, 2, order=(NIC, GPU))).gpudirect_pairs == 2
        decision = await last_decision(n)
        assert (decision["fallbacks"], decision["optimal"]) == ([], True)


@pytest.mark.parametrize(
    ("switch", "cause"), [("list_delay_seconds", "timeout"), ("throttled_lists", "throttled")]
)
@in_loop
async def test_a_list_that_times_out_is_skipped_until_it_is_well(switch, cause, caplog):
    async with node() as n:
        setattr(n.kubelet, switch, math.inf)
        await n.admit(gpus=1)
        await n.admit(gpus=1)
        await n.status()  # which reports the answers at once
        assert caplog.text.count(f"no_pod_resources: {cause}") == 1
        assert caplog.text.count("no_pod_resources: skipped") == 1
        setattr(n.kubelet, switch, 0)
        await eventually(lambda: "PodResources answers in time again" in caplog.text)
        assert await has_the_facts(n)


@in_loop
async def test_an_api_server_that_times_out_is_skipped_until_it_is_well(caplog):
    async with node() as n:
        await eventually(lambda: "Watching the pods" in caplog.text)
        n.api.hold_watches()
        n.api.delay_seconds = 30
        await n.admit(gpus=1)
        await n.admit(gpus=1)
        await n.status()
        assert caplog.text.count("no_pod_spec: the API server timed out") == 1
        assert caplog.text.count("no_pod_spec: the API server is skipped") == 1
        n.api.delay_seconds = 0
        await eventually(lambda: "The API server answers in time again" in caplog.text)
        assert await has_the_facts(n)


@in_loop
async def test_sigterm_lets_a_call_finish_that_waits_for_the_kubelet():
    async with bench() as n, n.process("--topology=gb200") as process:
        await n.offered()
        n.kubelet.list_delay_seconds = 30
        [gpu, *_] = n.kubelet.free(GPU)
        client = n.kubelet.registry.clients[GPU]
        call = asyncio.create_task(client.prefer([gpu], [], 1))
        await eventually(lambda: n.kubelet.delayed_lists)
        process.terminate()
        assert await call == [gpu]
