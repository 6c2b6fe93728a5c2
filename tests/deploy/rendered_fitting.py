"""The values by which the chart fits a site's conventions, or a parent chart. It needs helm too."""

import json
import shutil
import subprocess

import pytest

from tests.deploy.rendered import CHART, EVERY_OBJECT, helm, pod, render

NODE_PODS = {"devplugin", "devplugin-doctor"}
CONTROL_PODS = {
    f"devplugin-{part}" for part in ("extender", "scheduler", "scheduler-extender", "config-check")
}


def everything(**values):
    """Every object that the chart can make. A section of `values` adds to that which enables it."""
    sections = {key: EVERY_OBJECT[key] | values[key] for key in values.keys() & EVERY_OBJECT.keys()}
    return render("--is-upgrade", **EVERY_OBJECT | values | sections)


def templates(objects):
    workloads = "DaemonSet", "Deployment", "Job"
    return {name: o["spec"]["template"] for (kind, name), o in objects.items() if kind in workloads}


def selectors(value):
    """Every set of labels by which something selects pods, at any depth."""
    if isinstance(value, list):
        return [found for each in value for found in selectors(each)]
    if not isinstance(value, dict):
        return []
    if value.get("kind") == "Service":
        return [value["spec"]["selector"]]
    return [value["matchLabels"]] if "matchLabels" in value else selectors(list(value.values()))


def selected(objects):
    """For each selector of each object, the workloads whose pods it matches."""
    labels = {name: each["metadata"]["labels"] for name, each in templates(objects).items()}
    return [
        [name for name in labels if selector.items() <= labels[name].items()]
        for selector in selectors(list(objects.values()))
    ]


def test_without_overrides_names_and_selectors_are_as_first_released():
    found = {
        name: each["spec"]["selector"]["matchLabels"]
        for (kind, name), each in everything().items()
        if kind in ("DaemonSet", "Deployment") and "-mps-" not in name
    }
    assert found == {
        name: {"app.kubernetes.io/name": name, "app.kubernetes.io/instance": "devplugin"}
        for name in NODE_PODS | CONTROL_PODS - {"devplugin-config-check"}
    }


def test_common_labels_are_on_every_object_and_pod_and_in_no_selector():
    common = {"team": "ml", "app.kubernetes.io/name": "other", "app.kubernetes.io/component": "x"}
    plain = everything()
    objects = everything(
        commonLabels=common, podLabels={"team": "pod"}, alerts={"labels": {"team": "rule"}}
    )
    assert selectors(list(objects.values())) == selectors(list(plain.values()))
    assert selected(objects) == selected(plain)
    teams = {key: each["metadata"]["labels"]["team"] for key, each in objects.items()}
    assert teams == dict.fromkeys(plain, "ml") | {("PrometheusRule", "devplugin"): "rule"}
    labels = {name: each["metadata"]["labels"] for name, each in templates(objects).items()}
    teams = {name: each["team"] for name, each in labels.items()}
    assert teams == dict.fromkeys(labels, "ml") | {"devplugin": "pod"}
    assert {each["app.kubernetes.io/component"] for each in labels.values()} == {"x", "mps"}


@pytest.mark.parametrize(
    ("values", "name", "app"),
    [
        ({"nameOverride": "gpus"}, "devplugin-gpus", "gpus"),
        ({"fullnameOverride": "rails"}, "rails", "devplugin"),
        ({"nameOverride": "g" * 44, "fullnameOverride": "r" * 70}, "r" * 63, "g" * 44),
    ],
)
def test_an_override_renames_every_object_and_every_reference_to_one(values, name, app):
    objects = everything(**values)
    assert len(objects) == len(everything())
    assert all(each.startswith(name[:44]) for _, each in objects)
    assert objects["DaemonSet", name]["metadata"]["labels"]["app.kubernetes.io/name"] == app
    assert {len(workloads) for workloads in selected(objects)} == {1}
    for template in templates(objects).values():
        assert max(map(len, template["metadata"]["labels"].values())) <= 63
        if account := template["spec"].get("serviceAccountName"):
            assert ("ServiceAccount", account) in objects
        for volume in template["spec"].get("volumes", ()):
            assert (
                "configMap" not in volume or ("ConfigMap", volume["configMap"]["name"]) in objects
            )
    assert f':{name}"' in str(objects["ValidatingAdmissionPolicy", name]["spec"]["matchConditions"])


def test_a_digest_takes_the_place_of_each_images_tag():
    image = {"image": {"tag": "1", "digest": (digest := "sha256:" + "a" * 64)}}
    objects = everything(**image, scheduler=image, mps=image)
    specs = [template["spec"] for template in templates(objects).values()]
    images = {c["image"] for s in specs for c in (*s["containers"], *s.get("initContainers", ()))}
    assert [each.partition("@")[2] for each in images] == [digest] * 3


@pytest.mark.parametrize(
    ("given", "rolling"),
    [
        ({}, {"maxSurge": 1, "maxUnavailable": 0}),
        ({"rollingUpdate": {"maxSurge": "10%"}}, {"maxSurge": "10%", "maxUnavailable": 0}),
        ({"rollingUpdate": {"maxUnavailable": 2}}, {"maxSurge": 0, "maxUnavailable": 2}),
        ({"rollingUpdate": {"maxUnavailable": "0%"}}, {"maxSurge": 1, "maxUnavailable": "0%"}),
        ({"type": "OnDelete", "rollingUpdate": {"maxSurge": 1}}, None),
    ],
)
def test_half_an_update_strategy_is_completed_to_one_that_the_api_server_takes(given, rolling):
    strategy = render(updateStrategy=given)["DaemonSet", "devplugin"]["spec"]["updateStrategy"]
    assert strategy["type"] == given.get("type", "RollingUpdate")
    assert strategy.get("rollingUpdate") == rolling


def test_node_pods_and_control_pods_each_take_their_own_affinity_and_security_contexts():
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    node = {
        "podSecurityContext": {"runAsGroup": 7},
        "securityContext": {"readOnlyRootFilesystem": False, "capabilities": {"add": ["CHOWN"]}},
    }
    control = {"podSecurityContext": {"fsGroup": 8}, "securityContext": {"runAsUser": None}}
    before = templates(everything())
    after = templates(everything(**node, controlPods=control | {"affinity": affinity}))

    def context(template):
        (container,) = template["spec"]["containers"]
        return container["securityContext"]

    for name in NODE_PODS:
        expected = context(before[name]) | node["securityContext"]
        expected["capabilities"] = {"drop": ["ALL"], "add": ["CHOWN"]}
        del expected["runAsGroup"]  # or it would outrank the pod's
        assert context(after[name]) == expected
        assert after[name]["spec"]["securityContext"] == node["podSecurityContext"]
        assert after[name]["spec"]["affinity"] == before[name]["spec"]["affinity"]
    for name in CONTROL_PODS:
        expected = {k: v for k, v in context(before[name]).items() if k != "runAsUser"}
        assert context(after[name]) == expected
        assert after[name]["spec"]["securityContext"] == control["podSecurityContext"]
        assert after[name]["spec"]["affinity"] == affinity


def test_a_privileged_security_context_does_not_also_forbid_escalation():
    _, container = pod(securityContext={"privileged": True})
    assert container["securityContext"]["privileged"]
    assert "allowPrivilegeEscalation" not in container["securityContext"]


def test_a_parent_chart_switches_it_by_a_condition_of_its_own_or_a_global_one(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/devplugin")
    condition = "devplugin.enabled,global.gpus"
    dependency = {"name": "devplugin", "version": "*", "condition": condition}
    parent = {"apiVersion": "v2", "name": "site", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))

    def has_plugin(settings):
        command = "helm", "template", "site", tmp_path, "--kubeconfig=/dev/null", "--set", settings
        return "name: site-devplugin\n" in subprocess.check_output(command, text=True)

    assert has_plugin("devplugin.enabled=true,global.gpus=false")
    assert not has_plugin("devplugin.enabled=false")
    assert not has_plugin("global.gpus=false")
    assert "condition: devplugin.enabled" in helm({"enabled": False}).stderr
