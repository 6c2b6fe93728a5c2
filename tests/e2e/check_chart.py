"""Upgrades: one that must fail before it changes anything, and two that follow each other."""

import pytest

from tests.e2e.cluster import Refused, until
from tests.e2e.pods import container

CHECK = "devplugin-config-check"
NEW_PODS = {"podAnnotations": {"e2e/replaced": "yes"}}
TENANTS = """
class LastFirst:
    def key(self, candidate, request):
        return -candidate.device.index
"""


def release(cluster):
    """What an upgrade would change."""
    daemon_set = cluster.get("daemonset", "devplugin")
    return daemon_set["metadata"]["generation"], cluster.get("configmap", "devplugin")["data"]


def left_by_the_check(cluster):
    found = cluster.get("configmaps,jobs", f"--selector=app.kubernetes.io/name={CHECK}")["items"]
    return {each["kind"]: each for each in found}


def test_a_typo_fails_the_upgrade_before_it_changes_anything(cluster, plugin):
    before = release(cluster)
    with pytest.raises(Refused, match=r"unknown strategy 'sprad' \(did you mean 'spread'"):
        plugin.upgrade(NEW_PODS | {"configs": {"default": {"strategy": "sprad"}}}, "--wait")
    assert release(cluster) == before

    left = left_by_the_check(cluster)
    assert set(left) == {"Job"}
    assert left["Job"]["spec"]["ttlSecondsAfterFinished"] <= 300
    [pod] = cluster.get("pods", f"--selector=job-name={CHECK}")["items"]
    of_dead_nodes = [t for t in pod["spec"]["tolerations"] if t["effect"] == "NoExecute"]
    assert {toleration.get("value") for toleration in of_dead_nodes} == {"never"}


def test_a_stage_from_the_values_places_a_pod_after_two_rollouts_in_a_row(cluster, plugin, pods):
    strategies = {"last": {"sorters": ["tenants:LastFirst"], "binder": "first-fit"}}
    first = plugin.name
    plugin.upgrade(
        {"stages": {"tenants": TENANTS}, "configs": {"default": {"strategies": strategies}}}
    )
    assert not left_by_the_check(cluster)
    [second] = until(lambda: plugin.ready_pods() - {first}, "the new plugin to be ready")
    cluster.kubectl("rollout", "restart", "daemonset/devplugin")
    until(lambda: plugin.sole_pod() not in (None, first, second), "the second rollout to end")
    plugin.wait_until_offered()
    assert pods.devices(pods.run(container(gpus=1), strategy="last")) == {"GPU7"}
