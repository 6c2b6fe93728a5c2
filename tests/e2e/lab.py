"""The kubelet of cluster.sh, controlled from inside its namespaces."""

import contextlib
import json
import os
import re
import signal
import ssl
from collections import Counter
from pathlib import Path

import httpx2
import yaml

from tests.e2e.cluster import PATIENCE_SECONDS, condition, run, until

_SCRIPT = Path(__file__).with_name("cluster.sh")
_STATIC_PODS = Path("/run/static-pods")


def api_client(cluster, token=None):
    """For what kubectl is too slow for, or adds requests to. By default as the administrator."""
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    server, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    return httpx2.Client(
        base_url=server["server"],
        verify=ssl.create_default_context(cafile=server["certificate-authority"]),
        headers={"Authorization": f"Bearer {token or user['token']}"},
        timeout=PATIENCE_SECONDS,
        trust_env=False,
    )


@contextlib.contextmanager
def writer(cluster, *binding):
    """Tries writes as the plugin's service account. Admission judges a dry run like any other."""
    with api_client(
        cluster, cluster.kubectl("create", "token", "devplugin", *binding).strip()
    ) as api:

        def refusal(method, path, body=None):
            headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
            answer = api.request(method, path, params={"dryRun": "All"}, json=body, headers=headers)
            return "" if answer.is_success else answer.json()["message"]

        yield refusal


def resolve_locally(name):
    """The lab has no DNS and no kube-proxy. Call this before the pod that needs the name starts."""
    with Path("/etc/hosts").open("a") as hosts:
        hosts.write(f"127.0.0.1 {name}\n")


@contextlib.contextmanager
def _api_server_paused():
    """A kubelet that starts admits its pods again as soon as it has them, and fails some if a
    plugin has yet to register. On a busy machine any plugin can lose that race.
    """
    pid = int(Path("/run/kube-apiserver.pid").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def kubelet_log():
    return Path(os.environ["LAB"], "logs/kubelet.log").read_text(errors="replace")


def restart_containerd():
    run(_SCRIPT, "restart-containerd")


def start_kubelet(policy="none", scope="container", cpus="none"):
    """In the place of the last one, whether that still runs or not."""
    run(_SCRIPT, "restart-kubelet", policy, scope, cpus)


def wait_for_kubelets_pods(cluster):
    own_list = "get", "--raw", f"/api/v1/nodes/{cluster.node}/proxy/pods"
    until(lambda: json.loads(cluster.kubectl(*own_list))["items"], "the kubelet's list of pods")


def _lists_heard():
    log = kubelet_log()
    return Counter(re.findall(r'Processed device updates for resource" resourceName="(.*?)"', log))


def _devices(node_status):
    return {name: count for name, count in node_status["allocatable"].items() if "/" in name}


class Kubelet:
    def __init__(self, cluster):
        self._cluster = cluster
        self._policies = "none", "container", "none"

    def use(self, policy="none", scope="container", cpus="none"):
        """These policies of the topology manager and the CPU manager."""
        if self._policies != (policy, scope, cpus):
            self.restart(policy, scope, cpus)

    def restart(self, policy="none", scope="container", cpus="none"):
        """Returns once the new kubelet itself has reported all that the old one offered."""
        offered = _devices(self._cluster.node_status())
        with _api_server_paused():
            heard = _lists_heard()
            start_kubelet(policy, scope, cpus)
            served = {name for name, count in offered.items() if count != "0"}
            until(lambda: served <= (_lists_heard() - heard).keys(), "the plugin to register")
        self._policies = policy, scope, cpus
        last_word = condition(self._cluster.node_status(), "Ready")["lastHeartbeatTime"]

        def back():
            status = self._cluster.node_status()
            ready = condition(status, "Ready")
            fresh = ready["status"] == "True" and ready["lastHeartbeatTime"] != last_word
            return fresh and _devices(status) == offered

        until(back, "the kubelet to offer the devices again")
        # For a pod in its very first list, the kubelet still counts deleted pods' devices as held.
        wait_for_kubelets_pods(self._cluster)

    @contextlib.contextmanager
    def static_pod(self, manifest):
        """Yields the name of its mirror pod."""
        name = manifest["metadata"]["name"]
        mirror, path = f"{name}-{self._cluster.node}", _STATIC_PODS / f"{name}.json"
        hidden = path.with_name(f".{name}")  # the kubelet must not read half a file
        hidden.write_text(json.dumps(manifest))
        hidden.rename(path)
        try:
            yield mirror
        finally:
            path.unlink()
            get = "get", "pod", mirror, "--ignore-not-found"
            until(lambda: not self._cluster.kubectl(*get), "the static pod to go")
