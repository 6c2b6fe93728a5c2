"""What the chart renders for publishing, scheduling and the doctor. It needs helm too."""

import pytest
import yaml

from devplugin.cli import doctor, scheduler, serve
from devplugin.publish import labels, report
from tests.deploy.rendered import ON, OPERATOR, ROOT, env, helm, host_paths, pod, render

EVERYTHING = {
    "publish": {"labels": True, "topology": True, "condition": True},
    "extender": ON,
    "scheduler": ON,
    "doctor": ON,
}
LABELS = *labels._OWN, labels.CLIQUE
POLICY = "ValidatingAdmissionPolicy", "devplugin"


def writes(objects, role="devplugin"):
    return {
        resource
        for rule in objects["ClusterRole", role]["rules"]
        for resource in rule["resources"]
        if set(rule["verbs"]) - {"get", "list", "watch"}
    }


def only_container(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container


@pytest.mark.parametrize(
    ("values", "parts", "resources"),
    [
        ({}, set(), set()),
        ({"doctor": ON}, set(), set()),
        ({"publish": {"report": True}}, {"REPORT"}, {"nodes"}),
        ({"publish": {"labels": True}}, {"LABELS"}, {"nodes"}),
        ({"publish": {"topology": True}}, {"TOPOLOGY"}, {"noderesourcetopologies"}),
        ({"publish": {"condition": True}}, {"CONDITION"}, {"nodes/status"}),
        ({"extender": ON}, {"REPORT"}, {"nodes"}),
        ({"scheduler": ON}, {"REPORT"}, {"nodes"}),
        (EVERYTHING | {"shadow": True}, set(), set()),
    ],
)
def test_a_right_to_write_comes_only_with_its_part_and_the_policy(values, parts, resources):
    objects = render(**values)
    variables = env(only_container(objects["DaemonSet", "devplugin"]))
    assert {name.split("_")[-1] for name in variables if "_PUBLISH_" in name} == parts
    assert writes(objects) == {"events", *resources}
    assert (POLICY in objects) == bool(parts)
    rules = str(objects.get(POLICY))
    assert (f'"{report.ANNOTATION}"' in rules) == ("REPORT" in parts)
    assert {f'"{key}"' in rules for key in LABELS} == {"LABELS" in parts}


def test_a_cluster_that_cannot_confine_the_writes_is_refused():
    assert helm({"doctor": ON}, "--kube-version=1.29.4").returncode == 0
    assert helm(EVERYTHING, "--kube-version=1.30.0-eks-1").returncode == 0
    assert "need Kubernetes 1.30" in helm({"extender": ON}, "--kube-version=1.29.4").stderr


@pytest.mark.parametrize(
    ("publish", "added"),
    [
        ({"labels": True}, set()),
        ({"condition": True}, set()),
        ({"report": True}, {"/var/lib/kubelet/config.yaml"}),
        ({"topology": True, "kubeletConfig": "/etc/kubelet.json"}, {"/etc/kubelet.json"}),
        ({"report": True, "topologyManager": {"policy": "restricted", "scope": "pod"}}, set()),
    ],
)
def test_the_kubelets_config_is_mounted_only_if_it_is_read(publish, added):
    spec, container = pod(publish=publish)
    assert host_paths(spec) - host_paths(pod()[0]) == added
    assert {n for n in env(container) if "NVIDIA" not in n} <= {
        f.envvar for f in serve.command.params
    }


def test_each_scheduler_has_one_extender_that_only_reads():
    objects = render(**EVERYTHING)
    for name in "devplugin-extender", "devplugin-scheduler-extender":
        deployment, service = objects["Deployment", name], objects["Service", name]["spec"]
        variables = env(only_container(deployment))
        assert (deployment["spec"]["replicas"], writes(objects, name)) == (1, set())
        assert set(variables) <= {flag.envvar for flag in scheduler.command.params}
        assert variables["DEVPLUGIN_LISTEN"] == f":{service['ports'][0]['port']}"
        selected = [
            other
            for (_, other), each in objects.items()
            if each.get("spec", {}).get("template", {}).get("metadata", {}).get("labels")
            == service["selector"]
        ]
        assert selected == [name]


def test_the_second_scheduler_runs_alone_without_a_lease_at_the_clusters_version():
    done = helm({"scheduler": ON}, "--kube-version=v1.33.4-eks-1", "--namespace=ns")
    objects = {
        o["kind"]: o
        for o in yaml.safe_load_all(done.stdout)
        if o and o["metadata"]["name"] == "devplugin-scheduler"
    }
    config = yaml.safe_load(objects["ConfigMap"]["data"]["config.yaml"])
    assert config["leaderElection"] == {"leaderElect": False}
    assert "Role" not in objects
    deployment = objects["Deployment"]["spec"]
    assert (deployment["replicas"], deployment["strategy"]["rollingUpdate"]["maxSurge"]) == (1, 0)
    assert config["extenders"][0]["urlPrefix"] == "http://devplugin-scheduler-extender.ns.svc:9412"
    assert only_container(objects["Deployment"])["image"].endswith(":v1.33.4")


@pytest.mark.parametrize("served", [["v1alpha1"], ["v1beta1", "v1"]])
def test_pods_are_given_to_the_second_scheduler_by_the_newest_api_served(served):
    group, kind = "admissionregistration.k8s.io", "MutatingAdmissionPolicy"
    flags = [f"--api-versions={group}/{version}/{kind}" for version in served]
    scheduler = ON | {"forResources": ["rdma/"]}
    policy = render(*flags, scheduler=scheduler)[kind, "devplugin-scheduler"]
    assert policy["apiVersion"] == f"{group}/{served[-1]}"
    assert f"needs {kind}" in helm({"scheduler": scheduler}).stderr


def test_the_second_scheduler_may_not_take_the_first_ones_pods():
    done = helm({"scheduler": ON | {"schedulerName": "default-scheduler"}})
    assert "choose another" in done.stderr


def test_a_network_policy_is_made_only_where_the_callers_are_known():
    def callers(**values):
        policies = {n: o for (kind, n), o in render(**values).items() if kind == "NetworkPolicy"}
        return {name: each["spec"]["ingress"][0]["from"] for name, each in policies.items()}

    own = render(scheduler=ON)["Deployment", "devplugin-scheduler"]["spec"]["selector"]
    peers = [{"ipBlock": {"cidr": "192.0.2.0/24"}}]
    assert callers(**EVERYTHING) == {"devplugin-scheduler-extender": [{"podSelector": own}]}
    assert callers(extender=ON | {"allowFrom": peers}) == {"devplugin-extender": peers}
    assert callers(**EVERYTHING, controlPods={"hostNetwork": True}) == {}


@pytest.mark.parametrize("values", [{}, OPERATOR, {"topology": "gb200"}])
def test_the_doctor_runs_where_the_plugin_does_and_leaves_its_pod_as_it_was(values):
    objects = render(**values, doctor=ON)
    assert objects["DaemonSet", "devplugin"] == render(**values)["DaemonSet", "devplugin"]
    ours, plugins = (
        objects["DaemonSet", n]["spec"]["template"]["spec"]
        for n in ("devplugin-doctor", "devplugin")
    )
    for key in "nodeSelector", "affinity", "tolerations", "runtimeClassName":
        assert ours.get(key) == plugins.get(key)
    (container,) = ours["containers"]
    assert {m["name"] for m in container["volumeMounts"]} == {v["name"] for v in ours["volumes"]}
    assert {n for n in env(container) if "NVIDIA" not in n} <= {
        f.envvar for f in doctor.command.params
    }
    flags = doctor.command.make_context("doctor", container["args"][1:]).params
    assert (flags["cuda"], flags["once_per_boot"], flags["stay"]) == ("free", True, True)


def test_the_security_page_explains_every_optional_permission():
    page = (ROOT / "docs/security.md").read_text()
    for (kind, _), each in render(**EVERYTHING).items():
        for rule in each.get("rules", ()):
            assert f"| `{rule['resources'][0]}` | {', '.join(rule['verbs'])} |" in page
        if kind == "ClusterRoleBinding" and (role := each["roleRef"]["name"]).startswith("system:"):
            assert f"`{role}`" in page
