"""What the plugin writes about its node, what it may not write, and the doctor beside it."""

# ruff: noqa: F811  # fixtures are imported by name

import json

import pytest

from devplugin.kube.objects import NODES, TOPOLOGIES
from tests.e2e.cluster import until
from tests.e2e.lab import writer
from tests.e2e.pods import GPU, container
from tests.e2e.whole_cluster import add_node, values  # noqa: F401

pytestmark = pytest.mark.lab

TOPOLOGY = "noderesourcetopologies"
NOT_ITS_NODE = "devplugin may write only about its own node"
OWN_LABEL = {"metadata": {"labels": {"devplugin/nics": "99"}}}
OWN_CONDITION = {"type": "DeviceUnhealthy", "status": "True", "reason": "Tried"}


def test_the_labels_land(cluster, plugin):
    ours = {
        "devplugin/interconnect": "nvlink-partial",
        "devplugin/gpudirect": "true",
        "devplugin/nics": "4",
        "devplugin/link-layer": "ethernet",
    }
    until(
        lambda: ours.items() <= cluster.get("node", cluster.node)["metadata"]["labels"].items(),
        "the labels",
    )


def test_the_topology_is_accepted_and_follows_a_pod(cluster, pods):
    def free_gpus():
        zones = cluster.get(TOPOLOGY, cluster.node)["zones"]
        return [int(r["available"]) for z in zones for r in z["resources"] if r["name"] == GPU]

    until(lambda: free_gpus() == [4, 4], "an idle topology")
    pods.run(container(gpus=3), strategy="first-fit")
    until(lambda: free_gpus() == [1, 4], "the topology to show the pod")


def test_the_doctor_reports_on_this_boot(cluster, plugin):
    read = "exec", plugin.name, "--", "cat", "/var/lib/devplugin/doctor.json"
    report = json.loads(until(lambda: cluster.kubectl(*read), "the doctor's report"))["report"]
    passed = {check["id"] for check in report["checks"] if check["status"] == "pass"}
    assert passed >= {"kube.socket", "kube.pod-resources", "kube.permissions"}, report


@pytest.fixture(scope="module")
def refusal(cluster, plugin):
    """With a token that is bound to the plugin's pod, as its own is."""
    with writer(cluster, "--bound-object-kind=Pod", f"--bound-object-name={plugin.name}") as tried:
        yield tried


def test_the_plugin_may_write_its_own_keys_on_its_own_node_only(cluster, refusal, add_node):
    add_node("other")
    removal = {"metadata": {"labels": {"devplugin/nics": None}}}
    for change in OWN_LABEL, removal, {"metadata": {"annotations": {"devplugin/report": "{}"}}}:
        assert not refusal("PATCH", f"{NODES}/{cluster.node}", change)
        assert NOT_ITS_NODE in refusal("PATCH", f"{NODES}/other", change)


@pytest.mark.parametrize(
    "change",
    [
        {"metadata": {"labels": {"devplugin/config": "other"}}},
        {"metadata": {"labels": {"devplugin/enabled": "false"}}},
        {"metadata": {"labels": {"kubernetes.io/os": "other"}}},
        {"metadata": {"labels": {"kubernetes.io/os": None}}},
        {"metadata": {"labels": None}},
        {"metadata": {"annotations": {"example.com/note": ""}}},
        {"metadata": {"finalizers": ["example.com/stay"]}},
        {
            "metadata": {
                "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "u"}]
            }
        },
        {"spec": {"taints": [{"key": "k", "effect": "NoExecute"}]}},
        {"spec": {"unschedulable": True}},
    ],
    ids=json.dumps,
)
def test_the_plugin_may_change_nothing_else_of_its_node(cluster, refusal, change):
    assert "denied request: devplugin may" in refusal("PATCH", f"{NODES}/{cluster.node}", change)


def test_the_plugin_may_neither_set_nor_lift_a_cordon(cluster, refusal):
    def cordon(device, reason):
        return {"metadata": {"annotations": {f"cordon.devplugin/{device}": reason}}}

    cluster.patch("node", cluster.node, cordon("GPU99", "ECC errors"))
    try:
        for change in cordon("GPU0", "mine"), cordon("GPU99", "other"), cordon("GPU99", None):
            assert "its own annotations" in refusal("PATCH", f"{NODES}/{cluster.node}", change)
    finally:
        cluster.patch("node", cluster.node, cordon("GPU99", None))


@pytest.fixture
def status_refusal(cluster, refusal):
    """Tries a patch of a node's status. `edit` turns the others' conditions into the new list."""

    def tried(edit, status=(), metadata=(), node=cluster.node):
        def attempt():
            found = cluster.get("node", node)
            conditions = found["status"].get("conditions", ())
            others = [c for c in conditions if c["type"] != OWN_CONDITION["type"]]
            patch = {
                "metadata": dict(metadata, resourceVersion=found["metadata"]["resourceVersion"]),
                "status": dict(status, conditions=edit(others)),
            }
            answer = refusal("PATCH", f"{NODES}/{node}/status", patch)
            return None if "has been modified" in answer else [answer]

        [answer] = until(attempt, "a patch that does not cross another write")
        return answer

    return tried


def with_own(others):
    return [*others, OWN_CONDITION]


def test_the_plugin_may_write_its_condition_on_its_own_node_only(status_refusal, add_node):
    add_node("other")
    assert not status_refusal(with_own)
    assert not status_refusal(lambda others: [OWN_CONDITION | {"status": "False"}, *others])
    assert NOT_ITS_NODE in status_refusal(with_own, node="other")


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda others: [c | {"status": "Unknown"} for c in others], id="change"),
        pytest.param(lambda others: [*others, OWN_CONDITION | {"type": "Other"}], id="add"),
        pytest.param(lambda others: with_own(others[1:]), id="drop one"),
        pytest.param(lambda others: None, id="drop all"),
    ],
)
def test_the_plugin_may_touch_no_other_condition(status_refusal, edit):
    assert "may change only its own condition" in status_refusal(edit)


@pytest.mark.parametrize(
    "change",
    [
        {"status": {"allocatable": {GPU: "99"}}},
        {"status": {"addresses": None}},
        {"status": {"nodeInfo": {"kubeletVersion": "v0"}}},
        {"status": {"volumesInUse": ["example.com/volume"]}},
        OWN_LABEL,
        {"metadata": {"labels": {"devplugin/config": "other"}}},
        {"metadata": {"annotations": {"devplugin/report": "{}"}}},
        {"metadata": {"annotations": {"cordon.devplugin/GPU0": "mine"}}},
        {"metadata": {"finalizers": ["example.com/stay"]}},
    ],
    ids=json.dumps,
)
def test_nothing_else_passes_along_with_the_condition(status_refusal, change):
    assert "denied request: devplugin may" in status_refusal(with_own, **change)


def test_a_token_that_names_no_node_may_write_nothing(cluster, plugin):
    with writer(cluster) as refusal:
        assert NOT_ITS_NODE in refusal("PATCH", f"{NODES}/{cluster.node}", OWN_LABEL)


def test_the_plugin_may_write_its_own_topology_only(cluster, refusal):
    own = until(lambda: cluster.get(TOPOLOGY, cluster.node), "the topology")
    other = own | {"metadata": {"name": "other"}}
    assert NOT_ITS_NODE in refusal("POST", TOPOLOGIES, other)
    assert NOT_ITS_NODE in refusal("POST", TOPOLOGIES, own | {"metadata": {"generateName": "x"}})
    cluster.create(other)
    try:
        assert NOT_ITS_NODE in refusal("PATCH", f"{TOPOLOGIES}/other", {"zones": []})
        assert NOT_ITS_NODE in refusal("DELETE", f"{TOPOLOGIES}/other")
    finally:
        cluster.kubectl("delete", TOPOLOGY, "other")
    assert not refusal("DELETE", f"{TOPOLOGIES}/{cluster.node}")
