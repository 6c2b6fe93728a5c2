"""The extender's filter against the kubelet's topology manager, on the node's own report."""

# ruff: noqa: F811  # fixtures are imported by name

import json
import random
from collections import Counter

import msgspec
import pytest

from devplugin.kube.manifests import PodManifest
from devplugin.model.pods import peak
from tests.e2e.cluster import until
from tests.e2e.lab import api_client
from tests.e2e.pods import GPU, NIC, container, init, sidecar
from tests.e2e.whole_cluster import extender, values  # noqa: F401

pytestmark = pytest.mark.lab


class Node:
    """Binds pods to the real node, and keeps the count that a stock scheduler would."""

    def __init__(self, cluster, api):
        self._api, self._name = api, cluster.node
        self._pods = f"/api/v1/namespaces/{cluster.namespace}/pods"
        self.holders = []

    @property
    def free(self):
        return Counter({GPU: 8, NIC: 4}) - sum(map(needs, self.holders), Counter())

    def create(self, manifest):
        return self._call("POST", self._pods, manifest)

    def admits(self, pod):
        name = pod["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"name": self._name}}
        self._call("POST", f"{self._pods}/{name}/binding", binding)

        def judged():
            status = self._call("GET", f"{self._pods}/{name}")["status"]
            return "startTime" in status and status

        # Not the phase: a kubelet that has just started leaves a rejected pod Pending for a while.
        if admitted := "containerStatuses" in until(judged, f"a verdict on {name}"):
            self.holders.append(pod)
        else:
            self._call("DELETE", f"{self._pods}/{name}")
        return admitted

    def end(self, pod):
        self._call("DELETE", f"{self._pods}/{pod['metadata']['name']}")
        self.holders.remove(pod)

    def report(self):
        metadata = self._call("GET", f"/api/v1/nodes/{self._name}")["metadata"]
        return json.loads(metadata["annotations"]["devplugin/report"])

    def wait_for_report(self, policy, scope):
        def is_current():
            report = self.report()
            manager = {"scope": "container"} | report["shape"]["topologyManager"]
            uids = {pod["metadata"]["uid"] for pod in self.holders}
            return (
                manager == {"policy": policy, "scope": scope}
                and set(report.get("held", ())) == uids
            )

        until(is_current, "the node's report")

    def _call(self, method, path, body=None):
        return self._api.request(method, path, json=body).raise_for_status().json()


@pytest.fixture
def node(cluster, plugin):
    with api_client(cluster) as api:
        yield Node(cluster, api)
    cluster.kubectl("delete", "pods", "--selector=e2e/seeded", "--wait=false")


def needs(manifest):
    return Counter(peak(msgspec.convert(manifest, PodManifest).to_model()))


def seeded(pods, rng, free):
    """A pod that fits by count, so that only NUMA nodes can be the cause of a refusal."""

    def wants():
        return {
            "gpus": rng.choice([1, 1, 2, 2, 3, 3, 4, 5]),
            "nics": rng.choice([0, 0, 1, 1, 2, 3]),
        }

    while True:
        kinds = rng.choices([init, init, sidecar], k=rng.choice([0, 1, 1, 2]))
        before = [kind(f"before-{n}", **wants()) for n, kind in enumerate(kinds)]
        apps = [container(f"app-{n}", **wants()) for n in range(rng.choice([1, 2, 2]))]
        # The missing volume keeps an admitted pod from starting, which would only take time.
        apps[0]["volumeMounts"] = [{"name": "never", "mountPath": "/never"}]
        volumes = [{"name": "never", "configMap": {"name": "missing"}}]
        pod = pods.manifest(
            *apps, before=before, volumes=volumes, nodeSelector={}, schedulerName="none"
        )
        pod["metadata"]["labels"] = {"e2e/seeded": "true"}
        if needs(pod) <= free:
            return pod


def test_the_filter_refuses_just_the_pods_that_the_kubelet_rejects(
    compared_manager, cluster, kubelet, pods, extender, node
):
    manager = compared_manager.split("/")
    kubelet.use(*manager)
    node.wait_for_report(*manager)
    rng, seen = random.Random(3), Counter()
    for _ in range(50):
        # Otherwise the report may still lack the last pods, and the extender must allow for them.
        if node.free[GPU] < 3:
            while node.free[GPU] < 6:
                node.end(rng.choice(node.holders))
            node.wait_for_report(*manager)
        pod = node.create(seeded(pods, rng, node.free))
        refusal = extender.refusals(pod, cluster.node)
        admitted = node.admits(pod)
        assert admitted != bool(refusal), (refusal, node.report().get("held"), pod["spec"])
        verdict = "admitted" if admitted else "rejected"
        seen[f"{verdict} with several containers"] += len(pod["spec"]["containers"]) > 1
        seen[f"{verdict} with init containers"] += "initContainers" in pod["spec"]
        seen[verdict] += 1
    print(dict(seen))
    assert min(seen["admitted"], seen["rejected"]) >= 12, f"a weak mix: {seen}"
    assert min(seen.values()) >= 3, f"a weak mix: {seen}"
