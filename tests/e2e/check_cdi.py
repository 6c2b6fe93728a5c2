"""CDI under the GPU Operator's preset. The runtime is real; the Operator and nvidia-ctk are not."""

import contextlib

import pytest
import yaml

from devplugin.topology.builtin import MACHINES
from tests.e2e.cluster import until
from tests.e2e.gpu_operator import CDI, TOOLKIT, GpuOperator
from tests.e2e.grading import Free
from tests.e2e.plugin import DEPLOY
from tests.e2e.pods import container

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def operator(cluster):
    assert not list(CDI.iterdir())
    with contextlib.closing(GpuOperator(cluster, MACHINES["hgx-h100"]())) as operator:
        operator.install_driver("570", nodes=["nvidia-fs0"])
        operator.label("true")
        yield operator


@pytest.fixture(scope="module")
def values(operator):
    values = yaml.safe_load((DEPLOY / "presets/gpu-operator.yaml").read_text())
    values["gpuOperator"]["toolkitDir"] = str(TOOLKIT)
    config = values["configs"]["default"]
    config["gpus"]["handover"] |= {"gds": True, "gdrcopy": True}
    config["nics"] = {"via": "cdi-cri"}
    return values | {"topology": "hgx-h100", "cdi": {"dirs": [str(CDI)]}}  # /etc is not private


def injected(plugin, pods, pod):
    """The names of the devices, and of the other classes, that the runtime took from specs."""
    paths = plugin.cluster.kubectl("exec", pod, "--", "find", "/cdi", "-type", "f").split()
    mounted = [path.split("/")[2:] for path in paths]
    names = {plugin.machine.find(name).name if kind == "gpu" else kind for kind, name in mounted}
    ours = "DEVPLUGIN_CDI_"  # what our spec sets for a described NIC, which has no nodes
    return names | {key.removeprefix(ours).lower() for key in pods.env(pod) if key.startswith(ours)}


def test_the_runtime_injects_gpus_and_their_nics(plugin, pods):
    pod = pods.run(container(gpus=2, nics=2))
    got = injected(plugin, pods, pod)
    assert "NVIDIA_VISIBLE_DEVICES" not in pods.env(pod)
    assert got & {"gds", "gdrcopy"} == {"gds"}  # the driver has no gdrdrv
    everything = frozenset(device.name for device in plugin.machine.devices.values())
    Free(plugin.machine, everything).assert_paired(got - {"gds"}, 2)
    assert not [device.name for device in plugin.status().devices if device.condition]


def test_the_plugin_leaves_for_a_driver_upgrade_and_returns_with_new_specs(operator, plugin, pods):
    def init_log():
        names = [pod["metadata"]["name"] for pod in plugin.all_pods()]
        return "".join(plugin.cluster.kubectl("logs", n, "--container=gpu-specs") for n in names)

    operator.label("paused-for-driver-upgrade")
    until(lambda: not plugin.all_pods(), "the plugin to leave")
    operator.remove_driver()
    operator.label("true")  # as the Operator does, before the new driver is there
    until(lambda: "Waiting" in init_log(), "the new pod to wait for the toolkit")
    assert not plugin.sole_pod()

    operator.install_driver("580", nodes=["gdrdrv"])
    plugin.wait_until_serving()
    pod = pods.run(container(gpus=1))
    assert pods.env(pod)["DRIVER"] == "580"
    assert injected(plugin, pods, pod) & {"gds", "gdrcopy"} == {"gdrcopy"}
