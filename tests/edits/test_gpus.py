import json
import re

from devplugin.config import loads
from devplugin.edits import ContainerEdits, Grant, Mount
from devplugin.edits.gpus import edits_for
from devplugin.model import Snapshot
from devplugin.model.snapshot import IMEX_CHANNEL
from devplugin.resources import build_resources
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name, with_mig

HGX = by_name(MACHINES["hgx-h100"]())
VENDOR = "k8s.device-plugin.nvidia.com"


def edits_with(settings, machine=HGX, resolvable=(), nodes=(), **gpus):
    """For the first two IDs on offer."""
    config = loads(json.dumps({"gpus": {"handover": settings, **gpus}}), "config")
    snapshot = Snapshot(machine=machine, nvidia_nodes=frozenset(nodes))
    resource, offered = next(iter(build_resources(snapshot, config).placeable.items()))
    entries = list(offered.entries.values())[:2]
    grant = Grant(resource=resource, gpus=entries, all_gpus=entries)
    return edits_for(grant, snapshot, config.gpus.handover, frozenset(resolvable))


def paths(answer):
    return [node.container_path for node in answer.device_nodes]


def test_cdi_sets_no_variable_and_lists_no_node():
    answer = edits_with({"via": "cdi-cri", "ids": "index", "deviceSpecs": True})
    assert answer == ContainerEdits(cdi_devices=(f"{VENDOR}/gpu=0", f"{VENDOR}/gpu=1"))


def test_the_ways_add_up():
    answer = edits_with(
        {"via": ["volume-mounts", "cdi-annotations"], "cdiAnnotationPrefix": "a.b/"}
    )
    assert answer.env == {"NVIDIA_VISIBLE_DEVICES": "/var/run/nvidia-container-devices"}
    assert answer.mounts[1] == Mount(
        container_path="/var/run/nvidia-container-devices/GPU1", host_path="/dev/null"
    )
    [(key, names)] = answer.annotations.items()
    assert re.fullmatch(r"a\.b/devplugin_\w+", key)
    assert names == f"{VENDOR}/gpu=GPU0,{VENDOR}/gpu=GPU1"


def test_device_specs_have_the_control_nodes_that_exist():
    answer = edits_with({"deviceSpecs": True, "deviceRoot": "/driver/"}, nodes=["nvidiactl"])
    assert paths(answer) == ["/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia1"]
    assert answer.device_nodes[0].host_path == "/driver/dev/nvidiactl"


def test_a_mig_instance_goes_by_two_indexes_and_has_its_capabilities():
    machine = with_mig(HGX, {"GPU3": ["3g.40gb", None, "3g.40gb"]})
    answer = edits_with({"deviceSpecs": True, "ids": "index"}, machine, mig="single")
    assert answer.env == {"NVIDIA_VISIBLE_DEVICES": "3:0,3:2"}
    caps = [f"/dev/{node}" for each in machine.gpus[3].mig for node in each.capabilities]
    assert paths(answer) == ["/dev/nvidia3", *caps]


def test_the_imex_channel_comes_in_every_way_but_only_if_it_exists():
    every = {"imex": True, "via": ["envvar", "volume-mounts", "cdi-cri"], "deviceSpecs": True}
    channel = f"{VENDOR}/imex-channel=0"
    answer = edits_with(every, nodes=[IMEX_CHANNEL], resolvable=[channel])
    assert answer.env["NVIDIA_IMEX_CHANNELS"] == "0"
    assert answer.mounts[-1].container_path == "/var/run/nvidia-container-devices/imex/0"
    assert (answer.cdi_devices[-1], paths(answer)[-1]) == (channel, f"/dev/{IMEX_CHANNEL}")
    assert edits_with(every, resolvable=[channel]) == edits_with(every | {"imex": False})


def test_an_extra_without_a_cdi_spec_is_not_named():
    settings = {"via": "cdi-cri", "imex": True, "gds": True, "gdrcopy": True}
    answer = edits_with(settings, nodes=[IMEX_CHANNEL], resolvable=[f"{VENDOR}/gds=all"])
    assert answer.cdi_devices[2:] == (f"{VENDOR}/gds=all",)
    assert paths(answer) == [f"/dev/{IMEX_CHANNEL}"]
