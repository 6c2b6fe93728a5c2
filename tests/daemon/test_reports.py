import asyncio
import json
import logging
import re
import signal
import urllib.error
import urllib.request
from http import HTTPStatus

from click.testing import CliRunner
from msgspec.structs import replace

from devplugin.cli import main
from devplugin.edits.nics import nccl_selection
from devplugin.system import logs
from tests.support.daemon import bench, node
from tests.support.plugin import GPU, NIC, container, eventually, in_loop, pod


@in_loop
async def test_status_shows_holders_and_why_a_pod_got_less_than_on_an_idle_node():
    async with node(config={"nics": {"include": "rails"}}) as n:
        await n.admit(gpus=3, nics=3, name="left")
        await n.admit(gpus=3, nics=3, name="right")
        await n.admit(gpus=2, nics=2, name="split")
        status = json.loads(await n.command("status", "-o", "json"))
        assert status["devices"][0]["holders"] == ["default/left"]
        assert [d["shortfall"] for d in status["decisions"]] == [
            [],
            [],
            ["NUMA nodes: 2, against 1"],
        ]
        assert status["decisions"][0]["runner_up"]["lost_on"] == "order"
        text = await n.command("status")
        assert "GPU3 GPU7 mlx5_3 mlx5_8, by topology, the best that was free" in text
        assert "mlx5_4: not a rail" in text
        await eventually(n.events)
        assert n.events() == [("PlacementDegraded", "split")]


@in_loop
async def test_a_pod_is_told_when_its_own_nccl_ib_hca_selects_others_nics():
    async with node() as n:
        for name, value in ("right", "=mlx5_0:1"), ("wrong", "mlx5"):
            await n.kubelet.admit(pod(name, replace(container(nics=1), nccl_ib_hca=value)))
        await eventually(n.events)
        assert n.events() == [("UngrantedNICs", "wrong")]


def test_nccl_ib_hca_is_read_as_nccl_reads_it():
    names = ["mlx5_1", "mlx5_10", "irdma0"]
    assert nccl_selection("mlx5_1:1", names) == ["mlx5_1", "mlx5_10"]
    assert nccl_selection("=mlx5_1,irdma0", names) == ["mlx5_1", "irdma0"]
    assert nccl_selection("^=mlx5_1", names) == ["mlx5_10", "irdma0"]
    assert nccl_selection("", names) == names


@in_loop
async def test_refused_events_are_one_warning(caplog):
    async with node() as n:
        n.api.refusal = HTTPStatus.FORBIDDEN
        n.configure({"health": {"cordon": ["GPU0", "GPU1"]}})
        await eventually(lambda: "Cannot post Events" in caplog.text)
        assert len(await n.admit(gpus=6)) == 6
        assert caplog.text.count("Cannot post Events") == 1


async def get(n, path):
    port = re.findall(r"Listening on 127.0.0.1:(\d+)", n.log)[-1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = await asyncio.to_thread(opener.open, f"http://127.0.0.1:{port}{path}")
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


@in_loop
async def test_metrics_probes_and_json_logs():
    flags = "--topology=gb200", "--listen=127.0.0.1:0", "--log-format=json"
    async with bench(config={"health": {"cordon": "GPU3"}}) as n:
        async with n.process(*flags) as process:
            await n.offered()
            await n.admit(gpus=1, name="secret")
            n.configure("nics: 3")
            process.send_signal(signal.SIGHUP)
            await eventually(lambda: "last good config" in n.log)
            _, metrics = await get(n, "/metrics")
            for line in (
                f'devplugin_devices{{resource="{GPU}",state="held"}} 1.0',
                'name="GPU3",reason="cordoned",resource="nvidia.com/gpu"} 0.0',
                'devplugin_placements_total{quality="as_on_idle_node",strategy="topology"} 1.0',
                'devplugin_call_seconds_count{call="Allocate"} 1.0',
                f'devplugin_kubelet_watching{{resource="{NIC}"}} 1.0',
                "devplugin_config_ok 0.0",
                "devplugin_ready 1.0",
            ):
                assert line in metrics
            assert "secret" not in metrics
            assert [(await get(n, p))[0] for p in ("/healthz", "/readyz", "/x")] == [200, 200, 404]
            await n.kubelet.stop()
            await eventually(lambda: "waiting for" in n.log)
            # That is logged when the kubelet's socket goes, which can be before its streams end.
            while f'watching{{resource="{NIC}"}} 0.0' not in (await get(n, "/metrics"))[1]:
                pass
            assert [(await get(n, p))[0] for p in ("/healthz", "/readyz")] == [200, 503]
            assert "devplugin_ready 0.0" in (await get(n, "/metrics"))[1]
        assert all(json.loads(line)["message"] for line in n.log.splitlines())
        await n.kubelet.start()
        async with n.process(*flags, "--expose-pod-names"):
            await n.offered()
            assert 'namespace="default",pod="secret"' in (await get(n, "/metrics"))[1]


def test_text_from_outside_cannot_forge_a_log_line():
    record = logging.makeLogRecord({"msg": "%s", "args": ("a\nb\x1b[2J",), "levelname": "INFO"})
    assert logs._Formatter(as_json=False).format(record).endswith(r"a\nb\x1b[2J")


def test_status_without_a_plugin_says_where_it_looked(tmp_path):
    result = CliRunner().invoke(main, ["status", "--state-dir", str(tmp_path)])
    assert (result.exit_code, f"{tmp_path}: no plugin answers" in result.stderr) == (2, True)
