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
        "3 nodes, 8 nvidia.com/gpu free, 16 rdma/hca free, fits on 1",
        "zone east: 2 nodes, 8 nvidia.com/gpu free, 16 rdma/hca free, fits on 1",
        "rack 2: 1 node, 4 nvidia.com/gpu free, 8 rdma/hca free, fits on 1",
        "whole  4/8 nvidia.com/gpu, 8/8 rdma/hca, whole group of 4",
        "fits as on an idle node, score 10",
        "rack [red]1: 1 node, 4 nvidia.com/gpu free, 8 rdma/hca free, fits on 0",
        "split  4/8 nvidia.com/gpu, 8/8 rdma/hca, whole group of 2",
        "does not fit: the pod requires same-numa, "
        "and its devices would not all be on one NUMA node",
        "no zone: 1 node, fits on 0",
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
async def test_a_whole_group_has_all_its_gpus_nics():
    one_of_each_socket = [nic.name for nic in MACHINES["aws-p5"]().nics[::16]]
    async with cluster(a=Plugin("aws-p5", held={"": {NIC: one_of_each_socket}})) as made:
        [node] = json.loads((await nodes(made, "-o", "json")).output)["nodes"]
    assert node["largest_whole_group"] == 6
