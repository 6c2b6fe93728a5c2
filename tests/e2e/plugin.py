"""The chart, installed on the one node under test."""

import contextlib
import json
from pathlib import Path

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from devplugin.daemon.protocol import PluginStatus
from devplugin.topology.builtin import MACHINES
from tests.e2e.claims import wait_for_slots
from tests.e2e.cluster import condition, until
from tests.e2e.pods import GPU, NIC

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm" / "devplugin"
_RELEASE = "devplugin"
_PODS = "--selector=app.kubernetes.io/name=devplugin"


@contextlib.contextmanager
def installed(cluster, values):
    """`values` name a built-in `topology`. One installation at a time can serve the node."""
    repository, _, tag = cluster.image.rpartition(":")
    labels = cluster.get("node", cluster.node)["metadata"]["labels"]
    values = {
        "image": {"repository": repository, "tag": tag},
        "nodeSelector": {"kubernetes.io/hostname": labels["kubernetes.io/hostname"]},
        **values,
    }
    plugin = Plugin(cluster, MACHINES[values["topology"]]())
    try:
        cluster.helm("install", _RELEASE, CHART, "--values=-", stdin=json.dumps(values))
        plugin.wait_until_serving()
        yield plugin
    finally:
        cluster.helm("uninstall", _RELEASE, "--ignore-not-found")
        until(lambda: not plugin.all_pods(), "the plugin to go")
    until(lambda: not offers_devices(cluster.node_status()), "the node to stop offering")


def offers_devices(node_status):
    return any(node_status["allocatable"].get(resource, "0") != "0" for resource in (GPU, NIC))


def _is_ready(pod):
    return condition(pod["status"], "Ready").get("status") == "True"


class Plugin:
    def __init__(self, cluster, machine):
        self.cluster, self.machine = cluster, machine
        self.pod = None

    def all_pods(self):
        return self.cluster.get("pods", _PODS)["items"]

    def ready_pods(self):
        return {pod["metadata"]["name"] for pod in self.all_pods() if _is_ready(pod)}

    def sole_pod(self):
        """Its pod's name, provided that it has just one and that is ready."""
        match self.all_pods():
            case [pod] if _is_ready(pod):
                self.pod = pod
                return self.name
        return None

    @property
    def name(self):
        return self.pod["metadata"]["name"]

    def status(self):
        text = self.cluster.kubectl("exec", self.name, "--", "devplugin", "status", "-o", "json")
        return msgspec.json.decode(text, type=PluginStatus)

    def pid(self):
        """Inside the lab, where one instance runs."""
        named = Path("/proc").glob("[0-9]*/comm")
        [pid] = (p.parent.name for p in named if p.exists() and p.read_text() == "devplugin\n")
        return int(pid)

    def log(self):
        return self.cluster.kubectl("logs", self.name)

    def _get(self, path):
        port = self.pod["spec"]["containers"][0]["readinessProbe"]["httpGet"]["port"]
        proxy = f"/api/v1/namespaces/{self.cluster.namespace}/pods/{self.name}:{port}/proxy"
        return self.cluster.kubectl("get", "--raw", proxy + path)

    def metric(self, name, /, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self._get("/metrics"))
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"there is no metric {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def wait_until_serving(self):
        """For a node with no older pod. It asks the plugin, whose pod turns Ready only later."""
        [self.pod] = until(self.all_pods, "the plugin's pod")
        until(lambda: self._get("/readyz"), "the plugin to serve")
        self.wait_until_offered()

    def wait_until_offered(self):
        """Until the scheduler sees what the plugin offers."""
        counts = {resource.name: resource.healthy for resource in self.status().resources}
        if {"name": "DEVPLUGIN_API", "value": "dra"} in self.pod["spec"]["containers"][0]["env"]:
            wait_for_slots(self.cluster, counts)
        else:
            self.wait_for(counts)

    def upgrade(self, values, *flags):
        """Returns as the rollout begins."""
        arguments = "upgrade", _RELEASE, CHART, "--reuse-values", "--values=-", *flags
        self.cluster.helm(*arguments, stdin=json.dumps(values))

    def edit_config(self, text):
        self.cluster.patch("configmap", _RELEASE, {"data": {"default.yaml": text}})

    def configure(self, config, offering):
        """Edits the config, and waits until the node has these counts of healthy IDs."""
        self.edit_config(json.dumps(config))
        self.wait_for(offering)

    def wait_for(self, offering):
        counts = {resource: str(count) for resource, count in offering.items()}
        until(
            lambda: counts.items() <= self.cluster.node_status()["allocatable"].items(),
            f"the node to offer {offering}",
        )

    def config(self):
        return self.cluster.get("configmap", _RELEASE)["data"]["default.yaml"]
