"""ResourceClaims under a real scheduler, kubelet and runtime.

Each container locks a file on the node for each of its devices, so a second holder cannot hide.
"""

import os
import signal
import socket
from pathlib import Path

import pytest
import yaml

from tests.e2e.claims import REPORT, asked_for, claim, of_pod, slots, user, wait_for_slots
from tests.e2e.cluster import PATIENCE_SECONDS, condition, until
from tests.e2e.grading import Free
from tests.e2e.lab import start_kubelet, wait_for_kubelets_pods, writer
from tests.e2e.plugin import DEPLOY
from tests.e2e.pods import GPU, NIC, container

pytestmark = pytest.mark.lab

ALL = {GPU: 8, NIC: 8}
API = "/apis/resource.k8s.io/v1"
HOLD = f"""
for each in $({REPORT} | tr , ' '); do
    (flock --nonblock /locks/$each sleep 86400 || touch /locks/twice-$each) &
done
{REPORT}; trap '' TERM; wait
"""


@pytest.fixture(scope="module")
def values():
    return {"topology": "hgx-h100", "api": "dra", "cdi": {"dirs": ["/var/run/cdi"]}}


@pytest.fixture
def holders(cluster, plugin, pods, tmp_path):
    """Submits a pod whose one container holds these claims, or these limits."""

    def submit(*claims, grace=0, **limits):
        main = container(script=HOLD, **limits) if limits else user(*claims, script=HOLD)
        manifest = pods.manifest(
            main | {"volumeMounts": [{"name": "locks", "mountPath": "/locks"}]},
            resourceClaims=of_pod(*claims),
            volumes=[{"name": "locks", "hostPath": {"path": str(tmp_path)}}],
            terminationGracePeriodSeconds=grace,
        )
        if claims:
            cluster.create(*claims)
        return pods.submit(manifest)[0]

    yield submit
    twice = [path.name for path in tmp_path.glob("twice-*")]
    pods.close()
    until(lambda: not asked_for(), "every claim to be unprepared")
    assert not twice
    assert not list(Path("/var/run/cdi").glob("devplugin-claim-*"))


def holds(plugin):
    """The names of each pod's devices, by the plugin's own account."""
    found = {}
    for device in plugin.status().devices:
        for holder in device.holders:
            found.setdefault(holder.partition("/")[2], set()).add(device.name)
    return found


def everything(plugin):
    offered = frozenset(device.name for device in plugin.status().devices if device.resources)
    return Free(plugin.machine, offered)


def is_unschedulable(pods, name):
    return condition(pods.status(name), "PodScheduled").get("reason") == "Unschedulable"


def claim_of(cluster, pods, name):
    [made] = pods.status(name)["resourceClaimStatuses"]
    return cluster.get("resourceclaim", made["resourceClaimName"])


def test_the_example_gets_pairs_which_its_claim_and_an_event_name(cluster, plugin, pods, holders):
    template, pod = yaml.safe_load_all((DEPLOY / "examples/dra/pod.yaml").read_text())
    [main] = pod["spec"].pop("containers")
    main |= {"image": cluster.image, "command": user()["command"]}
    cluster.create(template)
    [name] = pods.submit(pods.manifest(main, **pod["spec"]))
    got = pods.devices(name)
    everything(plugin).assert_paired(got, 2)
    assert {d["data"]["name"] for d in claim_of(cluster, pods, name)["status"]["devices"]} == got
    assert holds(plugin) == {name: got}
    selector = f"--field-selector=reason=DevicesPlaced,involvedObject.name={name}"
    [event] = until(lambda: cluster.get("events", selector)["items"], "the Event")
    assert "GPUDirect pairs 2/2" in event["message"]


@pytest.mark.placement
def test_several_claims_are_placed_as_one_on_a_fragmented_node(plugin, pods, holders):
    in_order = {"strategy": "first-fit"}
    first = holders(claim(gpus=1, nics=3, parameters=in_order))
    assert pods.devices(first) == {"GPU0", "mlx5_0", "mlx5_1", "mlx5_2"}
    pod = holders(claim(gpus=1), claim(nics=2), claim(gpus=1))
    everything(plugin).without(pods.devices(first)).assert_best(pods.devices(pod), 2, 2)


def test_a_successor_waits_for_a_pod_that_was_deleted_by_force(cluster, plugin, pods, holders):
    first = holders(claim(gpus=8, nics=8), grace=3)
    got = pods.devices(first)
    successor = holders(claim(gpus=8, nics=8))
    until(lambda: is_unschedulable(pods, successor), "the scheduler to find the node full")
    cluster.kubectl("delete", "pod", first, "--force", "--grace-period=0")
    assert pods.devices(successor) == got
    assert not cluster.get("events", "--field-selector=reason=FailedPrepareDynamicResources")[
        "items"
    ]


def test_a_shared_claim_is_held_until_its_last_pod_has_ended(cluster, plugin, pods, holders):
    shared = claim(gpus=4, shared=True)
    cluster.create(shared)
    one, other = pods.submit(
        *(pods.manifest(user(shared), resourceClaims=of_pod(shared)) for _ in range(2))
    )
    gpus = pods.devices(one)
    assert (pods.devices(other), len(gpus)) == (gpus, 4)
    nics = claim(nics=4)
    cluster.create(nics)
    # A kubelet of 1.34.3 skips the claims that follow one that it has prepared.
    last = pods.run(user(shared, nics), resourceClaims=of_pod(nics, shared))
    everything(plugin).assert_paired(pods.devices(last), 4)
    pods.delete(one, other)
    until(lambda: holds(plugin) == {last: pods.devices(last)}, "the last pod to be the holder")
    assert pods.devices(holders(claim(gpus=4))).isdisjoint(gpus)
    pods.delete(last)
    assert pods.devices(holders(claim(gpus=4))) == gpus


def test_a_kill_inside_prepare_loses_no_grant(cluster, plugin, pods, holders):
    """A webhook that never answers holds the call at its last step, the claim's status."""
    before = holders(claim(gpus=2, nics=2))
    pods.wait_until_running(before)
    with socket.create_server(("127.0.0.1", 0)) as trap:
        trap.settimeout(PATIENCE_SECONDS)
        cluster.create(webhook(trap.getsockname()[1]))
        try:
            pod = holders(claim(gpus=4, nics=4))
            with trap.accept()[0]:
                os.kill(plugin.pid(), signal.SIGKILL)
        finally:
            cluster.kubectl("delete", "validatingwebhookconfiguration", "trap")
    recorded = until(lambda: holds(plugin).get(pod), "the plugin to be back")
    assert pods.status(pod)["phase"] == "Pending"
    rest = pods.devices(holders(claim(gpus=2, nics=2)))
    cluster.kubectl("annotate", "pod", pod, "e2e/retry=now")  # else the kubelet waits a minute
    assert pods.devices(pod) == recorded
    assert len(recorded | rest | pods.devices(before)) == 16
    pods.assert_undisturbed(before)


def webhook(port):
    rule = {"apiGroups": ["resource.k8s.io"], "apiVersions": ["v1"], "operations": ["UPDATE"]}
    hook = {
        "name": "trap.e2e.invalid",
        "clientConfig": {"url": f"https://127.0.0.1:{port}"},
        "rules": [rule | {"resources": ["resourceclaims/status"]}],
        "matchConditions": [
            {"name": "ours", "expression": "request.userInfo.username.endsWith(':devplugin')"}
        ],
        "failurePolicy": "Ignore",
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kind = {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
    }
    return kind | {"metadata": {"name": "trap"}, "webhooks": [hook]}


def test_slices_come_back_after_a_kubelet_restart(cluster, plugin, pods, holders):
    def uids():
        return {each["metadata"]["uid"] for each in cluster.get("resourceslices")["items"]}

    before, old = holders(claim(gpus=5, nics=5)), uids()
    pods.wait_until_running(before)
    start_kubelet()
    until(lambda: uids().isdisjoint(old) and slots(cluster) == ALL, "new slices")
    wait_for_kubelets_pods(cluster)
    everything(plugin).without(pods.devices(before)).assert_paired(
        pods.devices(holders(claim(gpus=3, nics=3))), 3
    )
    pods.assert_undisturbed(before)


def test_pods_come_and_go_through_a_rolling_update(cluster, plugin, pods, holders):
    before, first, overlapped = holders(claim(gpus=3, nics=3)), plugin.name, False
    free = everything(plugin).without(pods.devices(before))
    cluster.kubectl("rollout", "restart", "daemonset/devplugin")
    while plugin.sole_pod() in (None, first):
        pair = [holders(claim(gpus=2, nics=2)) for _ in range(2)]
        free.assert_paired(set().union(*map(pods.devices, pair)), 4)
        overlapped |= len(list(Path("/var/lib/kubelet/plugins_registry").iterdir())) == 2
        pods.delete(*pair)
    assert overlapped
    pods.assert_undisturbed(before)
    until(lambda: holds(plugin) == {before: pods.devices(before)}, "the others to be released")


def test_a_cordon_takes_a_slot_and_the_schedulers_sum_stays_true(cluster, plugin, pods, holders):
    holder = holders(claim(gpus=2, parameters={"strategy": "first-fit"}))
    assert pods.devices(holder) == {"GPU0", "GPU1"}
    cordons = "cordon.devplugin/GPU0", "cordon.devplugin/GPU7"  # one that is held, and a free one
    cluster.kubectl("annotate", "node", cluster.node, *(f"{key}=e2e" for key in cordons))
    try:
        wait_for_slots(cluster, {GPU: 6, NIC: 8})
        assert pods.devices(holders(claim(gpus=5))) == {f"GPU{n}" for n in range(2, 7)}
        two, one = holders(claim(gpus=2)), holders(claim(gpus=1))
        until(lambda: is_unschedulable(pods, two) and is_unschedulable(pods, one), "a full node")
        pods.assert_undisturbed(holder)
        pods.delete(holder)
        assert pods.devices(one) == {"GPU1"}
        assert is_unschedulable(pods, two)
    finally:
        cluster.kubectl("annotate", "node", cluster.node, *(f"{key}-" for key in cordons))
    assert pods.devices(two) == {"GPU0", "GPU7"}


def test_the_plugin_may_write_only_its_own_slices_and_devices(cluster, plugin, pods, holders):
    pods.wait_until_running(pod := holders(claim(gpus=1)))
    own = cluster.get("resourceslices")["items"][0]
    elsewhere = {"nodeName": "other", "pool": own["spec"]["pool"] | {"name": "other/pool"}}
    others = own | {"metadata": {"name": "other"}, "spec": own["spec"] | elsewhere}
    unallocated = claim(gpus=1, shared=True)
    cluster.create(others, unallocated)
    slices, claims = f"{API}/resourceslices", f"{API}/namespaces/{cluster.namespace}/resourceclaims"
    status = f"{claims}/{claim_of(cluster, pods, pod)['metadata']['name']}/status"
    bound = "--bound-object-kind=Pod", f"--bound-object-name={plugin.name}"
    try:
        with writer(cluster, *bound) as refusal:
            for change in {}, {"driver": "other.invalid"}, elsewhere, {"pool": elsewhere["pool"]}:
                new = own | {"metadata": {"name": "new"}, "spec": own["spec"] | change}
                assert ("only its own node's" in refusal("POST", slices, new)) == bool(change)
            assert "only its own node's" in refusal("DELETE", f"{slices}/other")
            assert not refusal("PATCH", status, {"status": {"devices": None}})
            assert "but its own devices" in refusal(
                "PATCH", status, {"status": {"reservedFor": None}}
            )
            path = f"{claims}/{unallocated['metadata']['name']}/status"
            assert "claims on its own node" in refusal("PATCH", path, {"status": {}})
        with writer(cluster) as refusal:
            assert "only its own node's" in refusal("DELETE", f"{slices}/{own['metadata']['name']}")
    finally:
        cluster.kubectl("delete", "resourceslice", "other")


def test_the_node_changes_its_api_under_running_pods(cluster, plugin, pods, holders):
    def change(values):
        first = plugin.name
        plugin.upgrade(values | {"configCheck": {"enabled": False}})
        until(lambda: plugin.sole_pod() not in (None, first), "the rollout to end")

    claimant, other = holders(claim(gpus=3, nics=3)), holders(claim(gpus=1, nics=1))
    free = everything(plugin).without(pods.devices(claimant))
    pods.wait_until_running(other)
    change({"api": "device-plugin"})
    plugin.wait_for({GPU: 4, NIC: 4})
    assert not slots(cluster)
    pods.delete(other)  # which takes a DRA driver
    plugin.wait_for({GPU: 5, NIC: 5})
    limited = holders(gpus=3, nics=3)
    free.assert_paired(pods.devices(limited), 3)

    change({"api": "dra"})
    wait_for_slots(cluster, {GPU: 5, NIC: 5})
    start_kubelet()
    until(lambda: plugin.log().count("DRA: registered") == 2, "the new kubelet")
    wait_for_kubelets_pods(cluster)
    free.without(pods.devices(limited)).assert_paired(pods.devices(holders(claim(2, 2))), 2)
    pods.assert_undisturbed(limited)
    pods.assert_undisturbed(claimant)
    pods.delete(limited)
    wait_for_slots(cluster, ALL)


@pytest.mark.gated
@pytest.mark.placement
def test_plain_limits_are_placed_the_same_way(cluster, plugin, pods, holders):
    first = holders(claim(gpus=1, nics=3, parameters={"strategy": "first-fit"}))
    free = everything(plugin).without(pods.devices(first))
    pod = holders(gpus=2, nics=2)
    free.assert_best(pods.devices(pod), 2, 2)
    assert pods.status(pod)["extendedResourceClaimStatus"]
    two = pods.run(container(gpus=1, nics=1), container("other", gpus=2, nics=2))
    free = free.without(pods.devices(pod))
    free.assert_paired(pods.devices(two), 1)
    free.without(pods.devices(two)).assert_paired(pods.devices(two, "other"), 2)


@pytest.mark.gated
def test_the_pods_status_has_its_devices_health(pods, holders):
    def reported():
        [main] = pods.status(pod)["containerStatuses"]
        claims = main.get("allocatedResourcesStatus", ())
        return [device["health"] for each in claims for device in each["resources"]]

    # A kubelet of 1.34.3 reports none for a claim that is made from a template.
    pods.wait_until_running(pod := holders(claim(gpus=2, nics=1, shared=True)))
    until(lambda: reported() == ["Healthy"] * 3, "three healthy devices")
