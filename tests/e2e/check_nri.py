"""Locked memory and near CPUs, through a real containerd's NRI.

The lab's NUMA node 0 has the even CPUs, and node 1 the odd. Its runtime may lack CAP_SYS_RESOURCE,
so the configured limit is below the runtime's own.
"""

import contextlib
import os
import resource
import signal

import pytest
import yaml

from devplugin.model.numa import parse_cpu_list
from tests.e2e.cluster import Refused, until
from tests.e2e.lab import restart_containerd
from tests.e2e.plugin import DEPLOY
from tests.e2e.pods import container

pytestmark = pytest.mark.lab

LIMIT = 3 << 20
INHERITED = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
ALL = os.sched_getaffinity(0)
EVEN, ODD = ({cpu for cpu in ALL if cpu % 2 == rest} for rest in (0, 1))
CONFIG = {"version": 1, "nics": {"include": ["rails"]}, "nri": {"memlockMiB": 3, "cpus": "near"}}


@pytest.fixture(scope="module")
def values():
    return {"topology": "hgx-h100", "nri": {"enabled": True}, "configs": {"default": CONFIG}}


def seen(plugin, pod, name="main"):
    """The limit on locked memory and the CPUs of a running container's first process."""
    files = "/proc/1/limits", "/proc/1/status"
    text = plugin.cluster.kubectl("exec", pod, f"--container={name}", "--", "cat", *files)
    limit = text.partition("Max locked memory")[2].split()[0]
    cpus = text.partition("Cpus_allowed_list:")[2].split()[0]
    return int(limit.replace("unlimited", str(resource.RLIM_INFINITY))), parse_cpu_list(cpus)


def run_annotated(pods, annotations, *containers):
    manifest = pods.manifest(*containers)
    manifest["metadata"]["annotations"] = annotations
    [name] = pods.submit(manifest)
    pods.wait_until_running(name)
    return name


def events(plugin, pod):
    selector = f"--field-selector=reason=NotAdjusted,involvedObject.name={pod}"
    return [event["message"] for event in plugin.cluster.get("events", selector)["items"]]


def test_only_a_container_with_a_nic_gets_the_limit_and_only_one_with_gpus_their_cpus(plugin, pods):
    nobody = {"runAsUser": 1000, "capabilities": {"drop": ["ALL"]}}
    pod = pods.run(
        container(gpus=2, nics=2, securityContext=nobody),
        container("gpus", gpus=4),
        container("plain"),
        strategy="first-fit",
    )
    assert seen(plugin, pod) == (LIMIT, EVEN)
    assert seen(plugin, pod, "gpus") == (INHERITED, ALL)  # they are on both nodes
    assert seen(plugin, pod, "plain") == (INHERITED, ALL)
    other = pods.run(container(gpus=1))
    assert seen(plugin, other) == (INHERITED, ODD)
    env = pods.env(other)
    assert (env["DEVPLUGIN_NUMA_NODES"], parse_cpu_list(env["DEVPLUGIN_CPUS"])) == ("1", ODD)
    assert plugin.status().nri.runtime.startswith("containerd")
    assert plugin.metric("devplugin_nri_connected") == 1


def test_a_pod_cannot_forge_a_grant_but_can_opt_out(plugin, pods):
    gpu, nic = plugin.machine.gpus[0].id, plugin.machine.nics[0].id
    variables = {"DEVPLUGIN_GPUS": gpu, "DEVPLUGIN_RDMA_DEVICES": "mlx5_0", "DEVPLUGIN_CPUS": "0"}
    forger = container(env=[{"name": name, "value": value} for name, value in variables.items()])
    with pytest.raises(Refused, match=r"metadata\.annotations: Invalid value"):
        run_annotated(pods, {"devplugin/nics:rdma/hca": nic}, forger)
    # The lab's runtime copies these to the container, as CRI-O would.
    nearly = {"devplugin/nics": nic, "devplugin/nics.rdma": nic, "devplugin/gpus": gpu}
    assert seen(plugin, run_annotated(pods, nearly, forger)) == (INHERITED, ALL)
    opted_out = run_annotated(pods, {"devplugin/cpus": "any"}, container(gpus=1, nics=1))
    assert seen(plugin, opted_out) == (LIMIT, ALL)


def test_a_container_that_requests_more_cpus_than_are_near_keeps_them_all(plugin, pods):
    greedy = container(gpus=1)
    greedy["resources"]["requests"] = {"cpu": f"{len(EVEN)}001m"}
    pod = pods.run(greedy)
    assert seen(plugin, pod)[1] == ALL
    pods.delete(pod)
    as_a_pod = {"requests": greedy["resources"]["requests"]}
    assert seen(plugin, pods.run(container(gpus=1), resources=as_a_pod))[1] == ALL


def test_the_example_runs_under_pod_security_restricted(cluster, plugin, pods):
    pod = yaml.safe_load((DEPLOY / "examples/nri/pod.yaml").read_text())
    [main] = pod["spec"].pop("containers")
    manifest = pods.manifest(main | {"image": cluster.image}, **pod["spec"])
    label = "label", "--overwrite", "namespace", cluster.namespace
    cluster.kubectl(*label, "pod-security.kubernetes.io/enforce=restricted")
    try:
        [name] = pods.submit(manifest)
    finally:
        cluster.kubectl(*label, "pod-security.kubernetes.io/enforce=privileged")
    assert f"locked memory, KiB: {LIMIT >> 10}" in pods.output(name)


def test_an_unlimited_limit_goes_only_as_high_as_the_runtime_can(plugin, pods):
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    try:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (INHERITED, resource.RLIM_INFINITY))
        hard = resource.RLIM_INFINITY
    except ValueError:
        pass  # the runtime, which has our limits and capabilities, cannot either
    plugin.configure(CONFIG | {"nri": {}}, {})
    try:
        status = until(lambda: (s := plugin.status().nri).memlock_bytes != LIMIT and s, "the edit")
        assert ("CAP_SYS_RESOURCE" in (status.trouble or "")) == (hard != resource.RLIM_INFINITY)
        assert seen(plugin, pods.run(container(gpus=1, nics=1))) == (hard, ALL)
    finally:
        plugin.configure(CONFIG, {})
        until(lambda: plugin.status().nri.memlock_bytes == LIMIT, "the config to be back")


def test_pods_start_adjusted_after_a_restart_of_containerd(plugin, pods):
    before = pods.run(container(gpus=1, nics=1))
    restart_containerd()
    until(lambda: plugin.log().count("NRI: connected") > 1, "the plugin to reconnect")
    assert seen(plugin, pods.run(container(gpus=1, nics=1))) == (LIMIT, EVEN)
    pods.assert_undisturbed(before)
    assert not events(plugin, before)


def test_a_container_that_starts_while_the_plugin_is_dead_runs_and_gets_an_event(
    plugin, pods, tmp_path
):
    gate = {"volumeMounts": [{"name": "gate", "mountPath": "/gate"}]}
    waiting = container("first", script="until [ -e /gate/open ]; do sleep 0.1; done", **gate)
    volumes = [{"name": "gate", "hostPath": {"path": str(tmp_path)}}]
    [pod] = pods.submit(pods.manifest(container(gpus=1, nics=1), before=[waiting], volumes=volumes))
    until(lambda: pods.status(pod).get("startTime"), "its admission")
    pid = plugin.pid()
    os.kill(pid, signal.SIGSTOP)  # the runtime gives up on it, and it cannot come back too soon
    (tmp_path / "open").touch()
    try:
        pods.wait_until_running(pod)
    finally:
        os.kill(pid, signal.SIGKILL)
    assert seen(plugin, pods.run(container())) == seen(plugin, pod) == (INHERITED, ALL)
    [message] = until(lambda: events(plugin, pod), "the Event")
    assert "did not get 3 MiB of locked memory and the CPUs 0" in message
    until(plugin.sole_pod, "the plugin to be ready")
    plugin.wait_until_offered()
    assert seen(plugin, pods.run(container(gpus=1, nics=1))) == (LIMIT, EVEN)


def test_every_pod_is_adjusted_through_a_rolling_update(cluster, plugin, pods):
    first, overlapped = plugin.name, 0
    cluster.kubectl("rollout", "restart", "daemonset/devplugin")
    for _ in range(100):
        both_before = connected(plugin) == 2
        pod = pods.run(container(gpus=1, nics=1))
        overlapped += both_before and connected(plugin) == 2
        assert seen(plugin, pod) == (LIMIT, EVEN)
        pods.delete(pod)
        if plugin.sole_pod() not in (None, first):
            break
    assert plugin.name != first
    assert overlapped
    assert not cluster.get("events", "--field-selector=reason=Failed")["items"]


def connected(plugin):
    """How many of the plugin's pods are connected to NRI."""
    count = 0
    for pod in plugin.all_pods():
        with contextlib.suppress(Refused):
            log = plugin.cluster.kubectl("logs", pod["metadata"]["name"])
            count += "NRI: connected" in log and "Stopped" not in log
    return count


def test_near_cpus_yield_to_the_static_cpu_policy(plugin, kubelet, pods):
    kubelet.use(cpus="static")
    pod = pods.run(container(gpus=1, nics=1))
    assert seen(plugin, pod) == (LIMIT, ALL)
    exclusive = container(gpus=1, nics=1)
    exclusive["resources"]["limits"] |= {"cpu": "1", "memory": "64Mi"}
    limit, own = seen(plugin, pods.run(exclusive))
    assert (limit, len(own), 0 in own) == (LIMIT, 1, False)  # the kubelet reserves CPU 0
    until(lambda: seen(plugin, pod)[1] == ALL - own, "the kubelet to take that CPU from the others")
