"""Gangs, preemption and rails under the real kube-scheduler, on made-up nodes."""

# ruff: noqa: F811  # fixtures are imported by name

import asyncio
import json

import pytest

from tests.e2e import gang
from tests.e2e.check_cluster_scheduling import manifest, node_of
from tests.e2e.cluster import until
from tests.e2e.plugin import CHART
from tests.e2e.pods import GPU, NIC, container
from tests.e2e.whole_cluster import SCHEDULER, add_node, extender, values  # noqa: F401
from tests.support.cluster import RAILS, Plugin, node_manifest
from tests.support.daemon import node as simulated_node

pytestmark = pytest.mark.lab

NICS = "mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3", "mlx5_5", "mlx5_6", "mlx5_7", "mlx5_8"


def on_rails(*positions):
    return {GPU: [f"GPU{n}" for n in positions], NIC: [NICS[n] for n in positions]}


def member(pods, gpus, rails=None, labels=()):
    pod = manifest(pods, gpus)
    pod["spec"]["schedulerName"] = gang.SCHEDULER
    pod["spec"]["containers"][0]["resources"]["limits"][NIC] = gpus
    pod["metadata"]["annotations"] |= {"devplugin/rails": rails} if rails else {}
    pod["metadata"]["labels"] = dict(labels)
    return pod


@pytest.fixture
def gate(cluster, extender, tmp_path):
    with gang.gang_scheduler(cluster, tmp_path) as gate:
        yield gate


def placed(gate, pods, members):
    """The nodes that a gang gets, once all its members have one. It is then deleted."""
    names = pods.submit(*members)
    until(lambda: len(gate.waiting) == len(names), "every member to be given a node")
    nodes = sorted(gate.waiting.values())
    gate.release()
    pods.delete(*names)
    return nodes


def test_a_gang_that_exactly_fills_the_cluster_is_placed_every_time(add_node, extender, gate, pods):
    nodes = [f"gang-{n:02}" for n in range(12)]
    for node in nodes:
        add_node(node, Plugin())
    extender.wait_until_it_knows(*nodes)
    for _ in range(20):
        assert placed(gate, pods, [member(pods, 8) for _ in nodes]) == nodes


def test_the_members_of_a_job_get_the_same_rails_on_part_used_nodes(add_node, extender, gate, pods):
    """By count, the emptiest nodes are best, and the idle one has room for two members."""
    used = {"a": (4, 5, 6, 7), "b": (0,), "c": (5, 6), "d": (3,), "e": (4, 7), "f": (), "g": (1, 2)}
    for node, positions in used.items():
        add_node(node, Plugin(held={"": on_rails(*positions)}))
    extender.wait_until_it_knows(*used)
    group = {"scheduling.x-k8s.io/pod-group": "job"}
    nodes = placed(gate, pods, [member(pods, 4, "0-3", labels=group) for _ in range(4)])
    assert nodes == ["a", "c", "e", "f"]

    async def granted(positions):
        async with simulated_node(config=RAILS) as n:
            for position in positions:
                await n.admit(gpus=1, nics=1, rails=str(position))
            return await n.admit(gpus=4, nics=4, rails="0-3")

    for node in nodes:
        assert asyncio.run(granted(used[node])) == {"GPU0", "GPU1", "GPU2", "GPU3", *NICS[:4]}


def test_the_real_node_grants_the_rails_that_a_pod_names(plugin, pods):
    pod = pods.manifest(container(gpus=1, nics=1))
    pod["metadata"]["annotations"]["devplugin/rails"] = "2"
    [name] = pods.submit(pod)
    pods.wait_until_running(name)
    assert pods.devices(name) in ({"GPU4", "mlx5_2"}, {"GPU5", "mlx5_2"})


@pytest.fixture
def priorities(cluster):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    cluster.create(*(kind | {"metadata": {"name": f"p{n}"}, "value": n} for n in (1, 2, 3, 4)))
    yield
    cluster.kubectl("delete", "priorityclass", "p1", "p2", "p3", "p4")


def test_a_pod_evicts_only_where_it_then_runs(cluster, add_node, extender, pods, priorities):
    """The scheduler prefers the victims of lowest priority, which free two GPUs on each socket."""
    victims = {f"split-{n}": ("p1", (0, 1, 4, 5)) for n in range(3)}
    victims["whole"] = "p2", (4, 5, 6, 7)
    tenants = {}
    for node, (priority, held) in victims.items():
        add_node(node, Plugin())
        rest = "p4", [n for n in range(8) if n not in held]
        plugin = Plugin()
        for priority_class, gpus in (priority, held), rest:
            pod = manifest(pods, 4)
            pod["spec"] |= {"nodeName": node, "priorityClassName": priority_class}
            [name] = pods.submit(pod)
            tenants[name] = node, priority_class
            uid = cluster.get("pod", name)["metadata"]["uid"]
            plugin.held[uid] = {GPU: on_rails(*gpus)[GPU]}
        annotations = node_manifest(node, plugin)["metadata"]["annotations"]
        cluster.patch("node", node, {"metadata": {"annotations": annotations}})
    add_node("last", Plugin(), labels={"e2e/made-up": "no"})
    extender.wait_until_it_knows("last")  # and so all that came before

    urgent = manifest(pods, 4, require="same-numa")
    urgent["spec"]["priorityClassName"] = "p3"
    assert node_of(cluster, *pods.submit(urgent)) == "whole"
    left = {pod["metadata"]["name"] for pod in cluster.get("pods")["items"]}
    assert [tenants[name] for name in tenants.keys() - left] == [("whole", "p2")]


def test_every_pod_that_asks_for_devices_gets_the_second_scheduler(cluster, extender, pods):
    chart = "template", "devplugin", CHART, "--show-only=templates/scheduler-policy.yaml"
    flags = "--dry-run=server", "--set=scheduler.enabled=true,scheduler.forResources={rdma/,a.b/c}"
    policy = cluster.helm(*chart, *flags)

    def scheduler_of(*containers, **spec):
        create = "create", "--dry-run=server", "--filename=-", "--output=json"
        pod = cluster.kubectl(*create, stdin=json.dumps(pods.manifest(*containers, **spec)))
        return json.loads(pod)["spec"]["schedulerName"]

    cluster.kubectl("create", "--filename=-", stdin=policy)
    try:
        until(lambda: scheduler_of(container(nics=1)) == SCHEDULER, "the policy to apply")
        assert scheduler_of(container(), before=[container("first", nics=1)]) == SCHEDULER
        assert scheduler_of(container(nics=1), schedulerName="volcano") == "volcano"
        assert scheduler_of(container(gpus=1)) == scheduler_of(container()) == "default-scheduler"
    finally:
        cluster.kubectl("delete", "--filename=-", stdin=policy)
