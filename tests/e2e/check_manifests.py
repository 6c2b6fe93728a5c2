"""The manifests that users apply by hand."""

import json

import pytest
import yaml

from tests.e2e.plugin import DEPLOY


@pytest.mark.parametrize("path", ["devplugin.yaml", "examples"])
def test_the_api_server_accepts(cluster, path):
    dry_run = "apply", "--dry-run=server", "--validate=strict", "--filename", DEPLOY / path
    assert "(server dry run)" in cluster.kubectl(*dry_run, namespaced=False)


def test_the_readmes_pod_runs_as_written_but_for_its_image(plugin, pods):
    text = (DEPLOY.parent / "README.md").read_text()
    pod = yaml.safe_load(text.partition("```yaml")[2].partition("```")[0])
    pod["metadata"]["namespace"] = plugin.cluster.namespace
    pod["spec"]["containers"][0]["image"] = plugin.cluster.image
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc"}
    plugin.cluster.create(runtime | {"metadata": {"name": "nvidia"}})
    [name] = pods.submit(pod)
    assert pods.output(name).count("mlx5_") == 4


def test_the_api_server_accepts_the_mps_daemon(cluster):
    pool = {"resource": "nvidia.com/gpu", "mode": "mps", "replicas": 2}
    values = {"mps": {"daemon": "chart"}, "configs": {"mps": {"gpus": {"pools": [pool]}}}}
    template = "template", "trial", DEPLOY / "helm/devplugin", "--no-hooks", "--values=-"
    manifests = cluster.helm(*template, stdin=json.dumps(values))
    dry_run = "apply", "--dry-run=server", "--validate=strict", "--filename=-"
    assert "trial-devplugin-mps-" in cluster.kubectl(*dry_run, stdin=manifests, namespaced=False)


@pytest.mark.parametrize(
    ("example", "gpus", "nics"),
    [("gpus-and-nics", 4, 4), ("two-containers", 2, 1), ("spread", 2, 0)],
)
def test_an_example_prints_its_devices(plugin, pods, example, gpus, nics):
    pod = yaml.safe_load((DEPLOY / "examples" / f"{example}.yaml").read_text())
    containers = [each | {"image": plugin.cluster.image} for each in pod["spec"]["containers"]]
    manifest = pods.manifest(*containers)
    manifest["metadata"] |= pod["metadata"]
    [name] = pods.submit(manifest)
    printed = pods.output(name)
    assert sum(gpu.id in printed for gpu in plugin.machine.gpus) == gpus
    assert sum(nic.name in printed for nic in plugin.machine.nics) == nics
