"""Settings inside Helm values, releases and the Operators' policies, and other programs' files."""

import json

import pytest
import yaml

from devplugin.model import InputError
from tests.tools.migrate.test_import import (
    FOUR,
    SAMPLES,
    check,
    config_map,
    imported,
    pod,
    rdma,
    sliced,
)

RELEASE, POLICIES = ((SAMPLES / name).read_text() for name in ("release.yaml", "policies.yaml"))
SLICED = yaml.safe_dump({"version": "v1", **json.loads(json.dumps(sliced(FOUR)))})
VALUES = {"compatWithCPUManager": True, "config": {"map": {"default": SLICED}}}
MIG_PARTED = {"version": "v1", "mig-configs": {"off": [{"devices": "all", "mig-enabled": False}]}}


def tree(*inputs):
    """What the import prints, which must pass `config check`."""
    text = imported(*inputs).yaml
    check(text)
    return yaml.safe_load(text)


def notes(*inputs):
    return "\n".join(imported(*inputs).notes)


def manifest(kind, api="v1", **spec):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": "x"}, "spec": spec}


def policy(**spec):
    usual = {"driver": {"enabled": False}, "cdi": {"enabled": False}}
    return manifest("ClusterPolicy", "nvidia.com/v1", **usual | spec)


def nic_policy(**section):
    return manifest(
        "NicClusterPolicy", rdmaSharedDevicePlugin={"config": json.dumps(rdma())} | section
    )


def daemon_set(image, **env):
    container = {"name": "p", "image": image, "env": pod(**env)["spec"]["containers"][0]["env"]}
    return manifest("DaemonSet", template={"spec": {"containers": [container]}})


def sriov(name="vf", **selectors):
    return {"resourceName": name, "selectors": {"isRdma": True, **selectors}}


@pytest.mark.parametrize(
    "wrapped",
    [
        VALUES,
        "USER-SUPPLIED VALUES:\n" + yaml.safe_dump(VALUES),
        {"nvidia-device-plugin": VALUES, "prometheus": {"enabled": True}},
        manifest("HelmRelease", values=VALUES),
        {"kind": "List", "items": [manifest("HelmRelease", values=VALUES)]},
        manifest("Application", source={"helm": {"valuesObject": VALUES}}),
        manifest("Application", sources=[{"helm": {"values": yaml.safe_dump(VALUES)}}]),
        manifest("HelmChart", valuesContent=yaml.safe_dump(VALUES)),
        config_map(**{"values.yaml": yaml.safe_dump(VALUES)}),
    ],
)
def test_the_charts_values_read_the_same_in_any_wrapper(wrapped):
    assert tree(wrapped)["gpus"] == {
        "timeSlicing": [{"replicas": 4}],
        "handover": {"deviceSpecs": True},
    }


def test_the_charts_values_hold_for_each_of_its_named_configs():
    config = {"default": "shared", "map": {"shared": SLICED, "whole": "version: v1"}}
    configs = tree({"deviceIDStrategy": "index", "config": config})["configs"]
    by_index = {"handover": {"ids": "index"}}
    shared = {"timeSlicing": [{"replicas": 4}], **by_index}
    assert {name: each["gpus"] for name, each in configs.items()} == {
        "default": shared,
        "shared": shared,
        "whole": by_index,
    }


def test_a_flux_release_is_read_and_what_it_refers_to_is_not_taken_for_a_manifest():
    assert tree(RELEASE)["gpus"] == {"timeSlicing": [{"replicas": 2}], "handover": {"ids": "index"}}
    assert "HelmRepository" not in notes(RELEASE)


def test_the_operators_values_get_the_operators_defaults():
    config = {"name": "c", "create": True, "default": "any", "data": {"any": SLICED}}
    values = {"driver": {"enabled": False}, "devicePlugin": {"config": config}}
    assert tree(values)["gpus"] == {
        "mig": "single",
        "timeSlicing": [{"replicas": 4}],
        "handover": {"via": ["cdi-annotations", "cdi-cri"], "deviceSpecs": True},
    }


def test_a_policys_variables_beat_its_other_settings():
    env = [{"name": "MIG_STRATEGY", "value": "mixed"}, {"name": "PASS_DEVICE_SPECS", "value": "0"}]
    given = policy(mig={"strategy": "single"}, cdi={"enabled": True}, devicePlugin={"env": env})
    assert tree(given)["gpus"] == {
        "mig": "mixed",
        "handover": {"via": ["cdi-annotations", "cdi-cri"]},
    }


def test_a_policy_holds_for_each_config_of_its_config_map_and_the_nic_policy_too():
    gpus = policy(mig={"strategy": "mixed"}, devicePlugin={"config": {"name": "c", "default": "a"}})
    everything = {"kind": "List", "items": [config_map(a=SLICED, b=""), gpus, nic_policy()]}
    configs = tree(everything)["configs"]
    assert {name: "timeSlicing" in each["gpus"] for name, each in configs.items()} == {
        "default": True,
        "a": True,
        "b": False,
    }
    for each in configs.values():
        assert (each["gpus"]["mig"], each["nics"]["pools"][0]["resource"]) == ("mixed", "rdma/a")


def test_the_network_operators_policy_gives_pools():
    nics = tree(nic_policy(useCdi=True))["nics"]
    pool = {"resource": "rdma/a", "mode": "pool", "shares": 2, "include": [{"netdev": ["ib0"]}]}
    assert (nics["pools"], nics["via"]) == ([pool], "cdi-annotations")


def test_both_operators_policies_are_read_from_one_file():
    config = tree(POLICIES)
    assert config["gpus"]["include"] == [{"name": ["GPU1", "GPU3"]}]
    assert config["nics"]["pools"] == [
        {
            "resource": "example.com/vf",
            "include": [{"pf": ["eth1"], "vf": ["0,2-4"]}],
            "multus": True,
        }
    ]


@pytest.mark.parametrize("wrap", [lambda file: file, lambda file: config_map(c=json.dumps(file))])
def test_the_sriov_plugins_rdma_resources_become_exclusive_pools(wrap):
    resources = [
        sriov("a", vendors=["15b3"], pfNames=["eth1#0-3", "eth2"]),
        sriov("b", rootDevices=["0000:3b:00.0"]),
        sriov("dpdk", isRdma=False),
    ]
    given = wrap({"resourceList": resources})
    first = [
        {"vendor": ["15b3"], "pf": ["eth1"], "vf": ["0-3"]},
        {"vendor": ["15b3"], "pf": ["eth2"]},
    ]
    assert tree(given)["nics"]["pools"] == [
        {"resource": "intel.com/a", "include": first, "multus": True},
        {"resource": "intel.com/b", "include": [{"pf": ["0000:3b:00.0"]}], "multus": True},
    ]
    assert "intel.com/dpdk has devices without RDMA" in notes(given)


def test_the_sriov_plugins_flag_names_its_resources():
    daemon = pod("--resource-prefix", "example.com", name="/usr/bin/sriovdp")
    (pool,) = tree({"resourceList": [sriov(pfNames="eth1")]}, daemon)["nics"]["pools"]
    assert pool["resource"] == "example.com/vf"


@pytest.mark.parametrize(
    ("devices", "include"),
    [
        ("0,1, 2", [{"name": ["GPU0", "GPU1", "GPU2"]}]),
        (uuid := "GPU-0badc0de-1111-2222-3333-444455556666", [{"uuid": [uuid]}]),
        ("nvidia.com/gpu=3,GPU-0bad", [{"name": ["GPU3"]}, {"uuid": ["GPU-0bad*"]}]),
        ("all", None),
        ("void", None),
    ],
)
def test_only_the_gpus_that_the_plugin_could_see_are_offered(devices, include):
    assert tree(pod(NVIDIA_VISIBLE_DEVICES=devices)).get("gpus", {}).get("include") == include


@pytest.mark.parametrize(
    "image",
    [
        "nvcr.io/nvidia/k8s-device-plugin:v0.17.0",
        "mirror.example/k8s-device-plugin:v0.17.0",
        "mirror.example/nvidia-k8s-device-plugin@sha256:ab",
    ],
)
def test_nvidias_image_is_known_in_a_mirror(image):
    assert tree(daemon_set(image, MIG_STRATEGY="mixed"))["gpus"] == {"mig": "mixed"}


@pytest.mark.parametrize(
    "foreign",
    [
        MIG_PARTED,
        config_map(c=yaml.safe_dump(MIG_PARTED)),
        daemon_set("registry.example/eks/aws-efa-k8s-device-plugin:v0.5.4"),
        daemon_set("rocm/k8s-device-plugin:1.31"),
        manifest("ClusterPolicy", "kyverno.io/v1", rules=[]),
        manifest("HelmRelease", values={"image": {"tag": "1"}, "replicas": 2}),
        {"resources": {"limits": {"cpu": 1}}},
    ],
)
def test_another_programs_file_is_refused_alone_and_named_beside_ours(foreign):
    with pytest.raises(InputError, match="holds no settings of either plugin"):
        imported(foreign)
    both = f"{SLICED}---\n{json.dumps(foreign)}"
    assert tree(both) == tree(SLICED)
    assert "Left out, as holding no settings" in notes(both)


def test_kubectls_copy_of_a_manifest_is_not_read_again():
    stale = {
        "kubectl.kubernetes.io/last-applied-configuration": json.dumps(pod(MIG_STRATEGY="none"))
    }
    given = pod(MIG_STRATEGY="mixed") | {"metadata": {"annotations": stale}}
    assert tree(given)["gpus"] == {"mig": "mixed"}


@pytest.mark.parametrize(
    ("given", "note"),
    [
        (VALUES | {"tolerations": [{}]}, "our chart's values: tolerations"),
        ({"config": {"name": "mine"}}, "ConfigMap was not given"),
        (manifest("HelmRelease", values=VALUES, valuesFrom=[{}]), "valuesFrom: not followed"),
        (config_map(a=SLICED, b=json.dumps(MIG_PARTED)), "either plugin: file0/b"),
        (policy(), "import the running plugin's DaemonSet or environment too"),
        ({"resourceList": [sriov(pKeys=["0x1"])]}, "selects by pKeys"),
        ({"resourceList": [sriov(needVhostNet=True)]}, "needVhostNet: has no counterpart"),
        ({"resourceList": [sriov(vendors=["15b3"])]}, "default route is no longer kept out"),
    ],
)
def test_what_a_wrapper_says_and_we_leave_is_named(given, note):
    assert note in notes(given)


def nested(levels):
    return {"a": json.dumps(nested(levels - 1)) if levels else 1}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([policy(devicePlugin={"enabled": False})], "not in force"),
        ([policy(), VALUES], "deploys NVIDIA's plugin too"),
        ([{"migStrategy": "none"}, {"migStrategy": "mixed"}], "file0 gives it another value"),
        ([{"config": {"map": {"a": "version: v1\nflags: ["}}}], "file0/a: line"),
        ([pod(NVIDIA_VISIBLE_DEVICES="first")], "'first' is no GPU's index or UUID"),
        ([{"resourceList": [sriov(pfNames=["eth1#4-2"])]}], "pfNames[0]"),
        ([nested(5)], "limit of 4 levels"),
    ],
)
def test_a_wrapper_that_cannot_be_read_is_refused_with_the_cause(inputs, message):
    with pytest.raises(InputError) as refused:
        imported(*inputs)
    assert message in str(refused.value)


VARIABLES = {
    "kind": "ConfigMap",
    "metadata": {"name": "env"},
    "data": {"NVIDIA_VISIBLE_DEVICES": "0"},
}


def plugin_with(**container):
    return manifest("Pod", containers=[{"name": "nvidia-device-plugin", **container}])


@pytest.mark.parametrize("plugin", [plugin_with(), policy(), VALUES])
def test_a_config_map_of_variables_that_the_plugin_does_not_use_hides_no_gpu(plugin):
    assert tree(VARIABLES, plugin) == tree(plugin)
    assert "no settings of either plugin: ConfigMap env" in notes(plugin, VARIABLES)


def test_a_config_map_of_variables_counts_if_the_plugin_names_it_or_is_not_given():
    plugin = plugin_with(envFrom=[{"configMapRef": {"name": "env"}}])
    assert (
        tree(VARIABLES, plugin)["gpus"]
        == tree(VARIABLES)["gpus"]
        == {"include": [{"name": ["GPU0"]}]}
    )
    assert "ConfigMap env is taken as the plugin's" in notes(VARIABLES)


def test_the_policys_arguments_beat_its_variables_and_mig_names_the_charts_switch():
    env = [{"name": "MIG_STRATEGY", "value": "single"}]
    given = policy(devicePlugin={"env": env, "args": ["--mig-strategy=mixed"]})
    assert tree(given)["gpus"]["mig"] == "mixed"
    assert "migMonitor: true" in notes(given)
    assert "migMonitor" not in notes(policy())
