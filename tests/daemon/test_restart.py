"""A restart offers what was saved at once, and hears the hardware and the API server afterwards."""

import asyncio
import contextlib
import json

import pytest
from msgspec.structs import replace

from devplugin.node.timeouts import NodeTimeouts
from tests.daemon.test_field_reports import HGX, QUICK, sick, started, until_sick
from tests.node.test_config_origin import ALL, ONE, RAILS, mount, nics_become, publish
from tests.support.daemon import bench
from tests.support.node import BRISK, HANG, StandInNode
from tests.support.plugin import GPU, NIC, eventually, foreign_plugin, in_loop

PATIENT = replace(BRISK, first_s=600, start_s=600)
"""Nothing is published while NVML hangs."""


@pytest.fixture
def host(tmp_path):
    return StandInNode(tmp_path, HGX)


@contextlib.asynccontextmanager
async def restarted(n, host, **timeouts):
    await n.kubelet.restart()
    async with n.serving(host.roots, hardware_timeouts=PATIENT, timeouts=NodeTimeouts(**timeouts)):
        yield


@in_loop
async def test_the_saved_machine_and_faults_are_served_while_all_else_hangs(host):
    async with bench(HGX, QUICK) as n:
        async with started(n, host):
            first = await n.allocate({GPU: 1, NIC: 1}, name="first")
            host.list_gpus(range(7))
            host.set_ecc(4, 1)
            await until_sick(n, GPU, ["GPU4", "GPU7"])
        host.fail("nvml", HANG)
        n.api.delay_seconds = 600
        async with restarted(n, host, source_seconds=0.05):
            await n.offered()
            assert sick(n, GPU) == ["GPU4", "GPU7"]
            second = await n.allocate({GPU: 1, NIC: 1})
            assert first.ids[GPU] != second.ids[GPU]
            assert second.device_nodes[-1].host_path == "/dev/infiniband/rdma_cm"


@in_loop
async def test_the_first_call_waits_for_a_fault_that_came_meanwhile(host):
    async with bench(HGX, QUICK) as n:
        async with started(n, host):
            pass
        host.set_ecc(0, 1)
        async with restarted(n, host, source_seconds=30):
            await n.kubelet.wait_for(GPU)
            assert sick(n, GPU) == []
            assert await n.admit(gpus=7) == {gpu.id for gpu in HGX.gpus[1:]}


@in_loop
async def test_nothing_is_offered_from_before_a_reboot(host):
    async with bench(HGX, QUICK) as n:
        async with started(n, host):
            pass
        file = n.root / "state/faults.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"bootId": "earlier"}))
        host.set_ecc(0, 1)
        async with restarted(n, host):
            await n.kubelet.wait_for(GPU)
            assert sick(n, GPU) == ["GPU0"]


@in_loop
async def test_the_last_good_config_stands_until_the_api_server_answers():
    async with bench("hgx-h100") as n:
        options = {"config": n.root / "mount", "config_map": ("ns", "devplugin")}
        mount(n, default=ALL)
        publish(n, default=RAILS)
        n.api.label_node({})
        async with n.serving(**options):
            await nics_become(n, 8)
            await eventually((n.root / "state/last-good-config.json").exists)
        publish(n, default=ONE)
        await n.kubelet.restart()
        n.api.delay_seconds = 0.1
        async with n.serving(**options):
            assert len(await n.kubelet.wait_for(NIC)) == 8
            await nics_become(n, 1)


@in_loop
async def test_a_plugin_that_only_remembers_its_machine_is_not_ready(host, caplog):
    caplog.set_level("INFO")
    async with bench(HGX, QUICK) as n:
        async with started(n, host):
            pass
        host.fail("nvml", HANG)
        await n.kubelet.restart()
        async with n.serving(host.roots, hardware_timeouts=PATIENT, listen=("127.0.0.1", 0)):
            await n.offered()
            port = next(r.args[1] for r in caplog.records if r.msg.startswith("Listening"))
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                writer.write(b"GET /readyz HTTP/1.0\r\n\r\n")
                assert (await reader.read()).endswith(b"the hardware has not been read yet\n")


@in_loop
async def test_an_outdated_config_takes_no_resource_from_another_plugin():
    async with bench("hgx-h100") as n:
        options = {"config": n.root / "mount", "config_map": ("ns", "devplugin")}
        mount(n, default=ALL)
        publish(n, default=ALL, nics="gpus: {enabled: false}")
        n.api.label_node({})
        async with n.serving(**options):
            await n.offered()
            await eventually((n.root / "state/last-good-config.json").exists)
        n.api.label_node({"devplugin/config": "nics"})
        await n.kubelet.restart()
        async with foreign_plugin(n.root, GPU, "theirs") as socket, n.serving(**options):
            await n.kubelet.wait_for(NIC)
            await n.status()
            assert n.kubelet.registry.clients[GPU].socket == socket
            assert n.kubelet.registry.registrations[GPU] == 2


@in_loop
async def test_the_hardware_is_read_without_waiting_for_the_api_server(host):
    async with bench(HGX, QUICK) as n:
        async with started(n, host):
            pass
        host.set_ecc(0, 1)
        n.api.delay_seconds = 600
        async with restarted(n, host, first_list_seconds=600):
            await n.kubelet.wait_for(GPU)
            await until_sick(n, GPU, ["GPU0"])
