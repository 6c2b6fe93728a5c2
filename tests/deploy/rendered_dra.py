"""What the chart renders for DRA."""

import pytest

from tests.deploy.rendered import OPERATOR, env, helm, host_paths, other, pod, render

DRA = {"api": "dra"}
REGISTRY = "/var/lib/kubelet/plugins_registry"
POLICY = "ValidatingAdmissionPolicy", "devplugin-dra"


def classes(**values):
    found = (each for (kind, _), each in render(**values).items() if kind == "DeviceClass")
    return {each["metadata"]["name"]: each["spec"]["extendedResourceName"] for each in found}


def may_write_slices(**values):
    return "resourceslices" in str(render(**values)["ClusterRole", "devplugin"])


@pytest.mark.parametrize(
    ("config", "added"),
    [
        ({"gpus": {"enabled": "No"}, "nics": {"pools": []}}, {}),
        ({"GPUs": {"Resource": "a.io/H100"}}, {"devplugin-a-io-h100": "a.io/H100"}),
        ({"nics": {"pools": {"resource": "rdma/hca_a"}}}, {"devplugin-rdma-hca-a": "rdma/hca_a"}),
        (
            {"gpus": {"pools": [{"resource": "a.io/x"}, {"resource": "a.io/y"}]}},
            {"devplugin-a-io-x": "a.io/x", "devplugin-a-io-y": "a.io/y"},
        ),
    ],
)
def test_each_resource_of_each_config_has_a_class(config, added):
    usual = {"devplugin-nvidia-com-gpu": "nvidia.com/gpu", "devplugin-rdma-hca": "rdma/hca"}
    assert classes(**DRA, **other(**config)) == usual | added


def test_a_kind_that_is_switched_off_has_no_class():
    configs = {"default": {"gpus": {"enabled": False}, "nics": {"pools": []}}}
    assert not classes(**DRA, configs=configs)


@pytest.mark.parametrize(
    ("values", "serves", "has_driver"),
    [
        ({}, False, False),
        (DRA, True, True),
        (OPERATOR | DRA | {"configs": {"default": {}}}, True, True),
        ({"dra": {"finishClaims": True}}, False, True),
        (DRA | {"shadow": True}, False, False),
    ],
)
def test_only_a_driver_gets_its_mounts_and_rights_and_the_policy(values, serves, has_driver):
    spec, container = pod(**values)
    assert (env(container).get("DEVPLUGIN_API") == "dra") == bool(classes(**values)) == serves
    assert ({REGISTRY, "/var/run/cdi"} <= host_paths(spec)) == has_driver
    assert may_write_slices(**values) == (POLICY in render(**values)) == has_driver


def test_two_resources_cannot_share_a_class():
    pools = [{"resource": "rdma/hca_a"}, {"resource": "rdma/hca-a"}]
    assert "would both have the DeviceClass" in helm(DRA | other(nics={"pools": pools})).stderr


def test_an_upgrade_checks_the_configs_for_dra():
    job = render("--is-upgrade", **DRA)["Job", "devplugin-config-check"]
    assert "--api=dra" in job["spec"]["template"]["spec"]["containers"][0]["args"]


def test_dra_is_refused_with_the_extender_and_on_an_older_cluster():
    assert "does not see claims" in helm(DRA | {"extender": {"enabled": True}}).stderr
    assert "DRA needs Kubernetes 1.34" in helm(DRA, "--kube-version=1.33.4").stderr
