import asyncio
import json

from click.testing import CliRunner

from devplugin.cli import main
from devplugin.topology.builtin import MACHINES
from tests.support.cluster import Plugin, busy, cluster, node_manifest, pod_manifest
from tests.support.plugin import GPU, NIC, in_loop

ZONE = "topology.kubernetes.io/zone"


async def nodes(made, *flags):
    arguments = ["nodes", "--kubeconfig", str(made.kubeconfig), *flags]
    return await asyncio.to_thread(CliRunner().invoke, main, arguments, env={"COLUMNS": "120"})


@in_loop
async def test_the_tree_shows_what_is_free_and_why_a_request_does_not_fit():
    async with cluster(other=None) as made:
        made.put(node_manifest("split", busy(0, 1, 4, 5), {ZONE: "east", "rack": "[red]1"}))
        made.put(node_manifest("whole", busy(0, 1, 2, 3), {ZONE: "east", "rack": "2"}))
        made.put({"metadata": {"name": "cpu-only"}})
        result = await nodes(made, "--by", f"{ZONE},rack,unused", "--gpus=4", "--require=same-numa")
    assert [line.strip("│├└─ ") for line in result.output.splitlines()] == [
        "3 nodes, 8 nvidia.com/gpu free, 16 rdma/hca free, fits on 1, cannot tell on 1",
        "zone east: 2 nodes, 8 nvidia.com/gpu free, 16 rdma/hca free, fits on 1",
        "rack 2: 1 node, 4 nvidia.com/gpu free, 8 rdma/hca free, fits on 1",
        "whole  4/8 nvidia.com/gpu, 8/8 rdma/hca, whole group of 4",
        "fits as on an idle node, score 10",
        "rack [red]1: 1 node, 4 nvidia.com/gpu free, 8 rdma/hca free, fits on 0",
        "split  4/8 nvidia.com/gpu, 8/8 rdma/hca, whole group of 2",
        "does not fit: the pod requires same-numa, "
        "and its devices would not all be on one NUMA node",
        "no zone: 1 node, cannot tell on 1",
        "other  it publishes no report",
    ]


@in_loop
async def test_a_running_pod_fits_where_it_is():
    mine = Plugin(held={"p": {GPU: [f"GPU{n}" for n in range(8)]}})
    async with cluster(a=mine, b=busy(0), c=Plugin(config="nics: {enabled: false}")) as made:
        made.page_size = 2
        made.put(pod_manifest("p", 8, 1, node="a"))
        summary = json.loads((await nodes(made, "--pod=p", "-o", "json")).output)
        missing = await nodes(made, "--pod=default/q")
    assert [(node["answer"]["fits"], node["answer"]["reason"]) for node in summary["nodes"]] == [
        (True, None),
        (False, "too little nvidia.com/gpu is free"),
        (False, "it has no rdma/hca"),
    ]
    assert (missing.exit_code, "cannot get the pod default/q" in missing.stderr) == (2, True)


@in_loop
async def test_a_request_may_name_and_require_rails():
    async with cluster(a=busy(0), b=busy(7), c=Plugin("gb200")) as made:
        asked = "--gpus=2", "--rails=6-7", "--require=rails", "--output=json"
        summary = json.loads((await nodes(made, *asked)).output)
    assert [node["answer"]["fits"] for node in summary["nodes"]] == [True, False, False]
    assert "has only rails 0-3" in summary["nodes"][2]["answer"]["reason"]


@in_loop
async def test_a_whole_group_has_all_its_gpus_nics():
    one_of_each_socket = [nic.name for nic in MACHINES["aws-p5"]().nics[::16]]
    async with cluster(a=Plugin("aws-p5", held={"": {NIC: one_of_each_socket}})) as made:
        [node] = json.loads((await nodes(made, "-o", "json")).output)["nodes"]
    assert node["largest_whole_group"] == 6


@in_loop
async def test_unhealthy_lists_each_sick_device_with_its_reason_age_and_holder():
    sick = Plugin(sick=("GPU0", "GPU7", "mlx5_4"), held={"job": {GPU: ["GPU7"]}})
    older = json.loads(Plugin(sick=("GPU1",)).report())
    del older["conditions"]
    async with cluster(sick=sick, well=busy(0), older=json.dumps(older), silent=None) as made:
        made.put(pod_manifest("job", 1, node="sick"))
        text = (await nodes(made, "--unhealthy")).output
        summary = json.loads((await nodes(made, "--unhealthy", "-o", "json")).output)
    assert [line.strip("│├└─ ") for line in text.splitlines()][1:] == [
        "older  7/8 nvidia.com/gpu, 8/8 rdma/hca, whole group of 7",
        "GPU1 unhealthy (unknown): its plugin is too old to say",
        "sick  6/8 nvidia.com/gpu, 8/8 rdma/hca, whole group of 6",
        "GPU0 unhealthy (xid) for 3h: Xid 79",
        "GPU7 unhealthy (xid) for 3h, held by default/job: Xid 79",
        "silent  it publishes no report",
    ]
    assert summary["nodes"][1]["conditions"][1]["holders"] == ["default/job"]


@in_loop
async def test_unhealthy_says_so_when_every_node_is_well():
    async with cluster(a=busy(0)) as made:
        assert (await nodes(made, "--unhealthy")).output == "Every node is well.\n"


@in_loop
async def test_nothing_is_free_or_fits_that_the_scheduler_does_not_count():
    async with cluster() as made:
        node = node_manifest("a", Plugin(held={"job": {GPU: ["GPU4", "GPU5", "GPU6", "GPU7"]}}))
        made.put(node | {"status": {"allocatable": {GPU: "7"}}})
        made.put(pod_manifest("job", 4, node="a"))
        [found] = json.loads((await nodes(made, "--gpus=4", "--unhealthy", "-ojson")).output)[
            "nodes"
        ]
    assert (found["resources"][GPU]["free"], found["largest_whole_group"]) == (3, 3)
    assert found["answer"]["reason"] == "the scheduler counts 3 nvidia.com/gpu free"
    assert "has 8 healthy nvidia.com/gpu, and its allocatable 7" in found["warnings"][0]


@in_loop
async def test_a_cluster_without_reports_does_not_fit_on_0():
    async with cluster(a=None) as made:
        assert "1 node, cannot tell on 1\n" in (await nodes(made, "--gpus=1")).output


@in_loop
async def test_the_kubeconfig_is_found_as_kubectl_finds_it(tmp_path):
    async def run(*flags):
        env = {"KUBECONFIG": f"{tmp_path / 'missing'}:{made.kubeconfig}", "HOME": str(tmp_path)}
        return (
            await asyncio.to_thread(CliRunner().invoke, main, ["nodes", *flags], env=env)
        ).output

    async with cluster(a=busy(0)) as made:
        assert "7/8 nvidia.com/gpu" in await run()
        assert "unknown context 'prod'" in await run("--context=prod")


@in_loop
async def test_a_full_node_whose_plugin_is_down_is_not_well():
    async with cluster() as made:
        node = node_manifest("a", Plugin(held={"job": {GPU: [f"GPU{n}" for n in range(8)]}}))
        made.put(node | {"status": {"allocatable": {GPU: "0"}}})
        made.put(pod_manifest("job", 8, node="a"))
        assert "and its allocatable 0" in (await nodes(made, "--unhealthy")).output


@in_loop
async def test_a_pod_is_looked_for_in_the_contexts_namespace():
    async with cluster(a=busy(0)) as made:
        config = json.loads(made.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = "team"
        made.kubeconfig.write_text(json.dumps(config))
        assert "cannot get the pod team/p" in (await nodes(made, "--pod=p")).stderr


def test_a_misspelled_requirement_is_refused_before_the_cluster_is_asked(tmp_path):
    flags = "--gpus=1", "--require=nvlnk", f"--kubeconfig={tmp_path}/missing"
    assert "did you mean 'nvlink'" in CliRunner().invoke(main, ["nodes", *flags]).stderr
