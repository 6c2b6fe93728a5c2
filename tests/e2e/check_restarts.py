"""The kubelet and the plugin are killed together, and started together.

The plugin runs on the host, as a systemd unit would. In a pod it could not take part in this race,
for a kubelet admits its pods again before it starts any container.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from devplugin.model import Machine
from devplugin.topology.builtin import MACHINES
from tests.e2e.cluster import until
from tests.e2e.lab import kubelet_log, start_kubelet
from tests.e2e.pods import GPU, Pods, container, init
from tests.support.node import HANG, StandInNode

pytestmark = pytest.mark.lab

ROUNDS = 20


def test_a_pod_with_an_init_container_survives(cluster, install, tmp_path):
    install(None)
    host = StandInNode(tmp_path, Machine.build(MACHINES["hgx-h100"]().gpus))
    command = [
        *(sys.executable, "-m", "devplugin", "serve", *host.flags, f"--state-dir={tmp_path}/state"),
        *(f"--kubeconfig={cluster.kubeconfig}", f"--node-name={cluster.node}"),
    ]
    anywhere = {"spec": {"nodeSelector": {}}}
    pods = Pods(SimpleNamespace(cluster=cluster, machine=host.machine, pod=anywhere))
    plugin = subprocess.Popen(command)
    try:
        until(lambda: cluster.node_status()["allocatable"].get(GPU) == "8", "the GPUs")
        job = pods.run(container(gpus=2), before=[init("first", gpus=4)])
        host.fail("nvml", HANG)  # without persistence mode, a real one takes seconds to start
        for number in range(ROUNDS):
            os.kill(int(Path("/run/kubelet.pid").read_text()), signal.SIGKILL)
            plugin.kill()
            plugin.wait()
            seen = len(kubelet_log())
            plugin = subprocess.Popen(command)
            start_kubelet()
            assert not denials(seen), f"in round {number}"
        pods.assert_undisturbed(job)
    finally:
        pods.close()
        plugin.terminate()
        plugin.wait()
        until(lambda: cluster.node_status()["allocatable"].get(GPU) == "0", "the GPUs to go")


def denials(seen):
    """The new kubelet's refusals of running pods, in its log after the first `seen` characters."""
    # It takes up the pods' volumes only once it has judged them all.
    until(lambda: "Finished populating initial" in kubelet_log()[seen:], "the kubelet's verdicts")
    log = kubelet_log()[seen:]
    assert 'SyncLoop ADD" source="api"' in log
    return [line for line in log.splitlines() if "admission denied" in line]
