from dataclasses import replace

import pytest

from devplugin.config import Config
from devplugin.model import Machine, NvmlState, Snapshot, Vitals
from devplugin.publish.labels import CLIQUE, INTERCONNECT, NICS, changes, describe
from devplugin.resources import build_resources
from devplugin.topology.builtin import MACHINES

FABRIC = "7b968a6d-c8aa-45e1-9e07-e1e51be99c31.1"


def described(machine, **fields):
    snapshot = Snapshot(machine=machine, **{"nvml": NvmlState.RUNNING, **fields})
    return describe(snapshot, build_resources(snapshot, Config()))


def tray(*cliques, links=18):
    gpus = MACHINES["gb200"]().gpus
    gpus = [
        replace(gpu, id=str(n), clique=c)
        for n, (gpu, c) in enumerate(zip(gpus, cliques, strict=False))
    ]
    return Machine.build(gpus, nvlinks=lambda a, b: links)


@pytest.mark.parametrize(
    ("name", "interconnect", "gpudirect"),
    [
        ("dgx-2", "nvlink", "true"),
        ("dgx-1", "nvlink-partial", "true"),
        ("gb200", "nvlink", "false"),
    ],
)
def test_labels_describe_the_machine(name, interconnect, gpudirect):
    labels = described(MACHINES[name]())
    assert (labels[INTERCONNECT], labels["devplugin/gpudirect"]) == (interconnect, gpudirect)


def test_the_clique_is_given_only_if_all_gpus_agree_on_a_valid_value():
    assert described(tray(FABRIC, FABRIC))[CLIQUE] == FABRIC
    for cliques in (FABRIC, "other.2"), (FABRIC, None), ("a b", "a b"), ("a" * 64,), ("a\n",):
        assert CLIQUE not in described(tray(*cliques))


def test_a_fault_changes_no_label():
    present = described(tray(FABRIC, FABRIC))
    down, dropped = Vitals(fabric_ready=False), Vitals(nvlinks=0, most_nvlinks=18)
    for wanted in (
        described(tray(None, None, links=0), vitals={"0": down, "1": down}),
        described(tray(FABRIC, None), vitals={"1": down}),
        described(tray(FABRIC, FABRIC, links=0), vitals={"0": dropped}),
        described(tray(None, None, links=0), nvml=NvmlState.UNAVAILABLE),
    ):
        assert changes(wanted, present, present.keys(), set()) == {}
    recabled = described(tray(None, None, links=0))
    assert changes(recabled, present, present.keys(), set()) == {INTERCONNECT: "pcie", CLIQUE: None}


@pytest.mark.parametrize(
    ("ours", "present", "patch"),
    [
        (False, {}, {CLIQUE: FABRIC}),
        (False, {CLIQUE: "of-no-known-owner"}, {}),
        (True, {CLIQUE: "old"}, {CLIQUE: FABRIC}),
        (False, {"nvidia.com/gfd.timestamp": "1"}, {}),
        (False, {"nvidia.com/gpu.deploy.gpu-feature-discovery": "true"}, {}),
        (True, {"nvidia.com/gfd.timestamp": "1", CLIQUE: FABRIC}, {}),
        (True, {"nvidia.com/gfd.timestamp": "1", CLIQUE: "old"}, {CLIQUE: None}),
    ],
)
def test_the_clique_is_left_to_gpu_feature_discovery(ours, present, patch):
    assert changes({CLIQUE: FABRIC}, present, {CLIQUE} if ours else set(), set()) == patch


def test_the_operators_config_label_stays_whoever_is_on_record():
    present = {"devplugin/config": "big", NICS: "4"}
    assert changes({}, present, {"devplugin/config"}, set()) == {NICS: None}
