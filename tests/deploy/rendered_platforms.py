"""The values that docs/platforms.md gives for each platform. It needs helm too."""

import json
import re

import pytest
from click.testing import CliRunner

from devplugin.cli import main, serve
from devplugin.topology.builtin import MACHINES
from tests.deploy.rendered import ROOT, env, render
from tests.support import daemon
from tests.support.node import StandInNode
from tests.support.plugin import in_loop

PRESET = "deploy/presets/gpu-operator.yaml"
_, *SECTIONS = (ROOT / "docs/platforms.md").read_text().split("\n## ")
PLATFORMS = {text.partition("\n")[0]: text for text in SECTIONS if "```yaml" in text}


def installed(platform, folder):
    """What the chart renders with the files that the platform's section names."""
    section, values = PLATFORMS[platform], folder / "platform.yaml"
    (snippet,) = re.findall(r"```yaml\n(.*?)```", section, re.DOTALL)
    values.write_text(snippet)
    files = [ROOT / PRESET, values] if f"-f {PRESET}" in section else [values]
    return render("--set=publish.report=true", *(f"--values={file}" for file in files))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_values_render_and_the_plugin_accepts_them(platform, tmp_path):
    objects, config_map = installed(platform, tmp_path), tmp_path / "configmap.json"
    config_map.write_text(json.dumps(objects["ConfigMap", "devplugin"]))
    checked = CliRunner().invoke(main, ["config", "check", str(config_map)])
    assert (checked.exit_code, checked.output) == (0, f"{config_map}/default.yaml: ok\n")
    (container,) = objects["DaemonSet", "devplugin"]["spec"]["template"]["spec"]["containers"]
    ours = {name for name in env(container) if not name.startswith("NVIDIA_")}
    assert ours <= {flag.envvar for flag in serve.command.params}


@in_loop
async def test_on_eks_a_gpu_gets_its_own_efa_devices_without_netdevs_or_rdma_cm(tmp_path):
    config = installed("EKS", tmp_path)["ConfigMap", "devplugin"]["data"]["default.yaml"]
    machine = MACHINES["aws-p5"]()
    assert not any(nic.netdevs for nic in machine.nics)
    host = StandInNode(tmp_path, machine)
    (host.roots.dev / "infiniband/rdma_cm").unlink()
    async with daemon.bench(machine, config) as node, node.serving(host.roots):
        got = await node.allocate({"nvidia.com/gpu": 1, "vpc.amazonaws.com/efa": 4})
    (gpu,), nics = got.ids["nvidia.com/gpu"], got.ids["vpc.amazonaws.com/efa"]
    by_distance = sorted(machine.nics, key=lambda nic: machine.distance(gpu, nic.id))
    assert set(nics) == {nic.id for nic in by_distance[:4]}
    nodes = {node.container_path for node in got.device_nodes}
    assert nodes == {f"/dev/infiniband/{nic.uverbs}" for nic in by_distance[:4]}
