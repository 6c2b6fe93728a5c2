import asyncio
import json
from http import HTTPStatus
from unittest.mock import AsyncMock, Mock

from msgspec.structs import replace

from devplugin.daemon import reports
from devplugin.daemon.metrics import Metrics
from devplugin.kube.objects import NODES
from devplugin.model import Machine, Nic, PodName, Snapshot
from devplugin.node.idle_gate import IdleGate
from devplugin.publish import report
from devplugin.publish.options import PublishOptions
from devplugin.publish.publisher import Plan, Publisher
from devplugin.publish.report.format import MAX_DEVICES
from tests.support.plugin import GPU, NIC, eventually, in_loop, running
from tests.support.publishing import (
    HURRIED,
    cluster,
    configure_kubelet,
    metadata,
    publishing,
    rounds,
    warnings,
)


def published(n):
    return json.loads(metadata(n, "annotations").get(report.ANNOTATION, "{}"))


def reporting(n, **wanted):
    return publishing(n, report=True, kubelet_config=n.root / "kubelet.yaml", **wanted)


def policy(n):
    return published(n).get("shape", {}).get("topologyManager", {}).get("policy")


def undo(n):
    n.api.patch(NODES, {"metadata": {"annotations": {report.ANNOTATION: None}}})


@in_loop
async def test_a_pod_costs_two_writes_and_a_restart_none():
    async with cluster() as n:
        async with reporting(n):
            await eventually(lambda: published(n))
            await n.admit(gpus=2, nics=2, name="job")
            await eventually(lambda: "held" in published(n))
            assert published(n)["held"]["job"].keys() == {GPU, NIC}
        async with reporting(n):
            await rounds()
            n.kubelet.delete(PodName("default", "job"))
            await eventually(lambda: "held" not in published(n))
            await rounds()
        assert len(n.api.writes) == 3


@in_loop
async def test_a_blind_node_says_so_in_its_report():
    async with cluster() as n:
        blind = Snapshot(machine=n.machine, described=True, blind_to_nics="a read hangs")
        async with reporting(n, hardware=blind):
            await eventually(lambda: published(n))
            assert published(n)["warnings"] == ["a read hangs"]


@in_loop
async def test_half_a_pod_is_never_published_however_slow_its_admission():
    async with cluster() as n, reporting(n, timeouts=replace(HURRIED, quiet_seconds=0.2)):
        await eventually(lambda: published(n))
        n.kubelet.list_delay_seconds = 0.1
        await asyncio.gather(n.admit(gpus=1, nics=1), n.admit(gpus=1, nics=1))
        await eventually(lambda: "held" in published(n))
        assert [len(held) for held in published(n)["held"].values()] == [2, 2]
        assert len(n.api.writes) == 2


@in_loop
async def test_a_refusal_is_one_warning_and_a_deleted_report_comes_back(caplog, monkeypatch):
    counts = Metrics()
    monkeypatch.setattr(reports, "Metrics", lambda: counts)

    def counted(result):
        labels = {"kind": "report", "result": result}
        return counts.registry.get_sample_value("devplugin_publish_writes_total", labels)

    async with cluster() as n:
        n.api.write_refusal = HTTPStatus.FORBIDDEN
        async with reporting(n):
            await eventually(lambda: len(n.api.writes) >= 3)
            assert len(await n.admit(gpus=1)) == 1
            assert ["403" in warning for warning in await warnings(n)] == [True]
            assert caplog.text.count("--publish-report: cannot write") == 1
            n.api.write_refusal = None
            await eventually(lambda: published(n))
            undo(n)
            await eventually(lambda: published(n))
            await eventually(lambda: counted("ok") == 2)
            assert counted("forbidden") == len(n.api.writes) - 2
            assert not await warnings(n)


@in_loop
async def test_the_policy_is_read_again_only_when_the_kubelet_restarts():
    async with cluster() as n, reporting(n):
        await eventually(lambda: policy(n) == "none")
        configure_kubelet(n, "restricted")
        await rounds()
        assert policy(n) == "none"
        await n.kubelet.restart()
        await eventually(lambda: policy(n) == "restricted")
        (n.root / "kubelet.yaml").unlink()
        await n.kubelet.restart()
        await eventually(lambda: policy(n) == "none")
        assert "policy is unknown" in (await warnings(n))[0]


@in_loop
async def test_the_younger_of_two_instances_publishes_until_it_goes():
    async with cluster() as n, reporting(n):
        await eventually(lambda: policy(n) == "none")
        async with reporting(n, policy="restricted"):
            await eventually(lambda: policy(n) == "restricted")
            await rounds(30)
            assert len(n.api.writes) == 2
        await eventually(lambda: policy(n) == "none")


@in_loop
async def test_an_instance_that_is_overtaken_while_it_plans_does_not_write():
    answers, write = [True], AsyncMock()
    part = Mock(kind="report", plan=AsyncMock(return_value=Plan(write)))
    is_newest = Mock(side_effect=lambda: bool(answers and answers.pop()))
    async with running(Publisher(part, None, IdleGate(), Mock(), HURRIED).run(is_newest)):
        await eventually(lambda: is_newest.call_count > 2)
    assert (part.plan.call_count, write.send.call_count) == (1, 0)


@in_loop
async def test_a_report_that_outgrows_its_limit_is_removed():
    nics = [Nic(id=f"nic{n}", name=f"nic{n}") for n in range(MAX_DEVICES + 1)]
    async with cluster(Machine.build(nics=nics)) as n:
        n.api.patch(NODES, {"metadata": {"annotations": {report.ANNOTATION: '{"version": 1}'}}})
        async with n.serving(publish=PublishOptions(report=True, timeouts=HURRIED)):
            await eventually(lambda: not published(n))
            assert "over the limit" in (await warnings(n))[0]


@in_loop
async def test_nothing_is_written_in_shadow_mode_or_before_the_kubelet_has_listed_its_pods():
    async with cluster() as n:
        async with n.serving(shadow=True, publish=PublishOptions(report=True)):
            await eventually((n.root / "state/control.sock").exists)
            assert json.loads(await n.command("status", "-o", "json"))["shadow"] == []
        n.kubelet.list_gone = True
        async with n.serving(publish=PublishOptions(report=True, timeouts=HURRIED)):
            await rounds()
        assert not n.api.writes
