"""What the chart renders under other values. It needs helm, so only `make chart` collects it."""

import functools
import json
import subprocess
from pathlib import Path

import pytest
import yaml

from devplugin.cli import serve

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/devplugin"
OPERATOR = yaml.safe_load((ROOT / "deploy/presets/gpu-operator.yaml").read_text())
ROCE = yaml.safe_load((ROOT / "deploy/examples/roce/values.yaml").read_text())
NRI = yaml.safe_load((ROOT / "deploy/examples/nri/values.yaml").read_text())
DEVINFO = "/var/run/k8s.cni.cncf.io/devinfo/dp"
STAGES = {"stages": {"tenants": '\n  # {{ "é" }}\nclass A:\n\tpass\n\n', "empty": ""}}
ON = {"enabled": True}
EVERY_OBJECT = {
    **dict.fromkeys(("extender", "scheduler", "doctor", "podMonitor", "alerts", "dashboard"), ON),
    **STAGES,
    "mps": {"daemon": "chart"},
    "configs": {
        "mps": {"gpus": {"pools": [{"resource": "nvidia.com/gpu", "mode": "mps", "replicas": 2}]}}
    },
}


def helm(values, *flags):
    return _template(json.dumps(values), *flags)


@functools.cache
def _template(values, *flags):
    command = ["helm", "template", "devplugin", CHART, "--kubeconfig", "/dev/null", "-f", "-"]
    return subprocess.run([*command, *flags], input=values, capture_output=True, text=True)


def render(*flags, **values):
    done = helm(values, *flags)
    assert done.returncode == 0, done.stderr
    objects = yaml.load_all(done.stdout, yaml.CSafeLoader)
    return {(o["kind"], o["metadata"]["name"]): o for o in objects if o}


def pod(**values):
    spec = render(**values)["DaemonSet", "devplugin"]["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    mounts = [m for c in (container, *spec.get("initContainers", ())) for m in c["volumeMounts"]]
    assert {m["name"] for m in mounts} == {v["name"] for v in spec["volumes"]}
    return spec, container


def env(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def host_paths(spec):
    return {volume["hostPath"]["path"] for volume in spec["volumes"] if "hostPath" in volume}


def other(**config):
    return {"configs": {"other": config}}


def test_a_config_edit_leaves_the_daemon_set_as_it_was():
    before, after = render(), render(configs={"roce": {"nics": {"resource": "rdma/roce"}}})
    assert set(after["ConfigMap", "devplugin"]["data"]) == {"default.yaml", "roce.yaml"}
    assert after["DaemonSet", "devplugin"] == before["DaemonSet", "devplugin"]


def mounted(objects, workload, path):
    """The files that a workload's container finds at `path`, where a ConfigMap is mounted."""
    spec = objects[workload]["spec"]["template"]["spec"]
    (name,) = (m["name"] for m in spec["containers"][0]["volumeMounts"] if m["mountPath"] == path)
    (source,) = (volume["configMap"] for volume in spec["volumes"] if volume["name"] == name)
    data = objects["ConfigMap", source["name"]]["data"]
    return {item["path"]: data[item["key"]] for item in source.get("items", ())} or data


@pytest.mark.parametrize("name", ["devplugin", "devplugin-doctor"])
def test_stages_arrive_unchanged_ahead_of_the_users_own_python_path(name):
    own = [{"name": "PYTHONPATH", "value": "/own"}]
    objects = render(**STAGES, extraEnv=own, doctor={"enabled": True})
    (container,) = objects["DaemonSet", name]["spec"]["template"]["spec"]["containers"]
    (path,) = (each["value"] for each in container["env"] if each["name"] == "PYTHONPATH")
    ours, theirs = path.split(":")
    assert theirs == "/own"
    files = {f"{module}.py": source for module, source in STAGES["stages"].items()}
    assert mounted(objects, ("DaemonSet", name), ours) == files


def test_a_change_of_a_stage_replaces_the_pods():
    assert pod(stages={"tenants": "a = 1"}) != pod(stages={"tenants": "a = 2"})


def test_a_built_in_machine_needs_no_hardware_runtime_or_node_label():
    spec, container = pod(topology="dgx-a100", runtimeClassName="nvidia", driverRoot="/driver")
    assert not {"runtimeClassName", "affinity"} & set(spec)
    assert all(path.startswith("/var/lib/") for path in host_paths(spec))
    assert env(container)["DEVPLUGIN_TOPOLOGY"] == "dgx-a100"


def test_the_hosts_network_claims_no_port_so_that_two_pods_can_overlap():
    spec, container = pod(hostNetwork=True)
    assert spec["hostNetwork"]
    assert "ports" not in container


def test_only_where_the_old_pod_can_answer_its_probes_a_new_one_is_given_time_to_register():
    shared, own = (container["readinessProbe"] for _, container in (pod(hostNetwork=True), pod()))
    assert shared["initialDelaySeconds"] >= 5
    assert "initialDelaySeconds" not in own


def test_a_node_selector_replaces_the_default_affinity():
    spec, _ = pod(nodeSelector={"pool": "gpu"})
    assert spec["nodeSelector"]["pool"] == "gpu"
    assert "affinity" not in spec


def runs_on(spec, labels):
    def holds(key, operator, values=()):
        listed = labels.get(key) in values
        return {"In": listed, "NotIn": not listed, "DoesNotExist": key not in labels}[operator]

    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    terms = (term["matchExpressions"] for term in required["nodeSelectorTerms"])
    has_affinity = any(all(holds(**each) for each in term) for term in terms)
    return has_affinity and spec["nodeSelector"].items() <= labels.items()


@pytest.mark.parametrize("values", [{}, OPERATOR])
def test_nodes_that_the_operator_keeps_for_vms_get_no_pod(values):
    def node(*operands):
        names = "present", "deploy.client", *(f"deploy.{each}" for each in operands)
        ours = {"kubernetes.io/os": "linux", "feature.node.kubernetes.io/pci-10de.present": "true"}
        return ours | {f"nvidia.com/gpu.{name}": "true" for name in names}

    spec, _ = pod(**values)
    assert runs_on(spec, node("driver", "container-toolkit"))
    assert not runs_on(spec, node("vfio-manager", "sandbox-validator"))
    assert not runs_on(spec, node("vgpu-manager", "sandbox-validator"))


@pytest.mark.parametrize(("privileged", "asks_for"), [(False, "all"), (True, "void")])
def test_a_driver_root_replaces_the_runtime_only_in_a_privileged_pod(privileged, asks_for):
    spec, container = pod(driverRoot="/run/nvidia/driver", privileged=privileged)
    assert "/run/nvidia/driver" in host_paths(spec)
    assert env(container)["NVIDIA_VISIBLE_DEVICES"] == asks_for
    assert container["securityContext"].get("privileged", False) is privileged


@pytest.mark.parametrize(
    ("values", "writable"),
    [
        (other(gpus={"handover": {"via": "envvar"}}, nics={"pools": [{"multus": False}]}), {}),
        (
            other(gpus={"handover": {"via": ["envvar", "cdi-cri"]}}),
            {"/etc/cdi": 0, "/var/run/cdi": 0},
        ),
        (other(nics={"via": "CDI-Annotations"}), {"/etc/cdi": 0, "/var/run/cdi": 1}),
        ({"cdi": {"always": True, "dirs": ["/cdi"]}}, {"/cdi": 1}),
        (ROCE, {DEVINFO: 1}),
        (other(nics={"pools": {"multus": "yes"}}), {DEVINFO: 1}),
        ({"multus": {"always": True}}, {DEVINFO: 1}),
    ],
)
def test_a_folder_is_mounted_only_where_it_is_needed(values, writable):
    (spec, container), (plain, _) = pod(**values), pod()
    added = host_paths(spec) - host_paths(plain)
    mounts = {m["mountPath"]: not m.get("readOnly") for m in container["volumeMounts"]}
    assert {path: mounts[path] for path in added} == writable


def test_serve_finds_the_cdi_folders_and_multus_files_where_they_are_mounted(monkeypatch):
    _, container = pod(cdi={"always": True, "dirs": ["/a b", "/c"]}, multus={"always": True})
    monkeypatch.setenv("DEVPLUGIN_CDI_DIR", env(container)["DEVPLUGIN_CDI_DIR"])
    flags = serve.command.make_context("serve", []).params
    folders = [*map(str, flags["cdi_dir"]), str(flags["devinfo_dir"])]
    assert folders == [mount["mountPath"] for mount in container["volumeMounts"][-3:]]


@pytest.mark.parametrize(
    ("values", "monitors"),
    [
        ({}, False),
        ({"migMonitor": True}, True),
        ({"privileged": True, **other(gpus={"mig": "mixed"})}, True),
        ({"topology": "dgx-a100", **other(gpus={"mig": "mixed"})}, False),
    ],
)
def test_the_mig_variable_never_comes_without_its_capability(values, monitors):
    _, container = pod(**values)
    context = container["securityContext"]
    capable = context.get("privileged") or context["capabilities"].get("add") == ["SYS_ADMIN"]
    assert ("NVIDIA_MIG_MONITOR_DEVICES" in env(container), capable) == (monitors, monitors)


@pytest.mark.parametrize(
    ("api", "value", "read_only"),
    [
        ("v1", "auto", True),
        ("v1", False, False),
        ("security.openshift.io/v1", "auto", False),
        ("security.openshift.io/v1", None, False),
        ("security.openshift.io/v1", True, True),
    ],
)
def test_only_the_pods_that_nvidias_hooks_write_to_can_have_a_writable_root(api, value, read_only):
    on = {"enabled": True}
    objects = render(f"--api-versions={api}", readOnlyRootFilesystem=value, doctor=on, extender=on)
    found = {
        name: container["securityContext"]["readOnlyRootFilesystem"]
        for (kind, name), each in objects.items()
        if kind in ("DaemonSet", "Deployment")
        for container in each["spec"]["template"]["spec"]["containers"]
    }
    hooked = dict.fromkeys(("devplugin", "devplugin-doctor"), read_only)
    assert found == hooked | {"devplugin-extender": True}


def test_under_the_operator_only_the_init_container_is_privileged_and_sees_the_host():
    nics_only = {"nics-only": {"gpus": {"enabled": False}}}
    spec, container = pod(**OPERATOR | {"configs": OPERATOR["configs"] | nics_only})
    (init,) = spec["initContainers"]
    assert init["securityContext"]["privileged"]
    assert container["securityContext"] == pod()[1]["securityContext"]
    assert "host" not in {mount["name"] for mount in container["volumeMounts"]}


def test_a_shadow_leaves_nvidias_specs_alone():
    spec, container = pod(**OPERATOR, shadow=True)
    assert "initContainers" not in spec
    assert env(container)["DEVPLUGIN_SHADOW"] == "true"


def test_the_security_page_explains_every_optional_host_path():
    spec, _ = pod(**OPERATOR | {"driverRoot": "", "multus": {"always": True}})
    page = (ROOT / "docs/security.md").read_text()
    assert [path for path in host_paths(spec) if f"`{path}`" not in page] == []


@pytest.mark.parametrize("values", [OPERATOR | {"shadow": True}, {"topology": "gb200"}])
def test_serve_reads_every_variable_that_is_set_for_it(values):
    ours = {name for name in env(pod(**values)[1]) if not name.startswith("NVIDIA_")}
    assert ours <= {flag.envvar for flag in serve.command.params}


def test_extras_are_added_to_what_the_chart_sets():
    spec, container = pod(
        extraArgs=["--log-level=debug"],
        extraEnv=[{"name": "TZ", "value": "UTC"}],
        extraVolumes=[{"name": "more", "hostPath": {"path": "/more"}}],
        extraVolumeMounts=[{"name": "more", "mountPath": "/more"}],
    )
    assert container["args"] == ["serve", "--log-level=debug"]
    assert {"TZ", "DEVPLUGIN_CONFIG"} <= set(env(container))
    assert {"/more", "/dev"} <= host_paths(spec)


@pytest.mark.parametrize("host_network", [False, True])
def test_monitoring_carries_the_files_unchanged_and_finds_the_port(host_network):
    on = {"enabled": True, "labels": {"release": "prometheus"}}
    objects = render(podMonitor=on, alerts=on, dashboard=on, hostNetwork=host_network, port=9999)
    monitor, rules = objects["PodMonitor", "devplugin"], objects["PrometheusRule", "devplugin"]
    dashboard = objects["ConfigMap", "devplugin-dashboard"]
    assert all(o["metadata"]["labels"]["release"] for o in (monitor, rules, dashboard))
    assert rules["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert dashboard["data"]["devplugin.json"] == (CHART / "files/dashboard.json").read_text()
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert ("port" in endpoint) is not host_network
    assert (":9999" in str(endpoint)) is host_network


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"runtimeClass": "nvidia"}, "runtimeClass"),
        ({"image": {"name": "mine"}}, "name"),
        ({"image": {"digest": "abc123"}}, "digest"),
        ({"nameOverride": "GPUs"}, "nameOverride"),
        ({"updateStrategy": {"maxSurge": 2}}, "maxSurge"),
        ({"topology": "hgx-h10"}, "topology"),
        ({"kubeletDir": "kubelet"}, "kubeletDir"),
        ({"configs": {"no label": {"version": 1}}}, "no label"),
        ({"configs": {"roce": "version: 1"}}, "roce"),
        ({"port": 80}, "port"),
        ({"stages": {"tenants.py": ""}}, "tenants.py"),
        ({"stages": {"devplugin": ""}}, "devplugin"),
        (STAGES | {"extraEnv": [{"name": "PYTHONPATH", "valueFrom": {"a": 1}}]}, "PYTHONPATH"),
        ({"cdi": {"dirs": []}}, "dirs"),
        (other(gpus={"mig": "single"}), "migMonitor"),
        (other(gpus={"mig": "single"}), "1.18.0 to 1.20.0 privileged=true"),
        (OPERATOR | {"configs": OPERATOR["configs"] | {"old": {"version": 1}}}, "configs.old"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    done = helm(values)
    assert done.returncode != 0
    assert named in done.stderr


def mps(resource="nvidia.com/gpu", **handover):
    pool = {"resource": resource, "mode": "MPS", "replicas": "4"}
    return {"gpus": {"pools": pool, "handover": handover}}


def mps_daemons(**values):
    objects = render(**{"mps": {"daemon": "chart"}} | values)
    templates = (each["spec"]["template"] for (_, name), each in objects.items() if "-mps-" in name)
    return {each["metadata"]["labels"]["devplugin/config"]: each for each in templates}


def test_mps_needs_a_daemon_and_shows_the_plugin_its_sockets():
    configs = {"a": mps(), "b": mps(mps_root="/var/MPS/"), "c": mps()}
    assert "set mps.daemon=chart" in helm({"configs": configs}).stderr
    external = {"configs": configs, "mps": {"daemon": "external"}}
    spec, _ = pod(**external)
    assert {"/run/nvidia/mps/nvidia.com", "/var/MPS/nvidia.com"} < host_paths(spec)
    assert not mps_daemons(**external)
    assert not mps_daemons(configs=configs, shadow=True)


def test_the_mps_daemon_has_its_configs_replicas_name_and_root():
    [daemon] = mps_daemons(configs={"a": mps("nvidia.com/gpu.shared", mpsRoot="/m")}).values()
    shared = {"renameByDefault": True, "resources": [{"name": "nvidia.com/gpu", "replicas": 4}]}
    written = json.loads(daemon["metadata"]["annotations"]["devplugin/mps-config"])
    assert written == {"version": "v1", "sharing": {"mps": shared}}
    assert host_paths(daemon["spec"]) == {"/m", "/m/shm"}


@pytest.mark.parametrize("values", [{}, {"nodeSelector": {"devplugin/enabled": "true"}}])
def test_an_mps_daemon_runs_where_the_plugin_has_its_config(values):
    configs = {"default": mps(), "small": mps(), "whole": {"version": 1}}
    daemons = mps_daemons(configs=configs, **values)

    def on(ours=None, theirs=None, enabled="true"):
        labels = {"kubernetes.io/os": "linux", "devplugin/enabled": enabled}
        labels |= {"devplugin/config": ours, "nvidia.com/device-plugin.config": theirs}
        labels = {key: value for key, value in labels.items() if value}
        return [name for name, daemon in daemons.items() if runs_on(daemon["spec"], labels)]

    assert on() == on(theirs="unknown") == on("default", "small") == ["default"]
    assert on("small") == on(theirs="small") == on("small", "whole") == ["small"]
    assert on("whole", "small") == on(theirs="whole") == on(enabled="false") == []


@pytest.mark.parametrize(
    "wrong", [{"include": {"name": "GPU0"}}, {"replicas": 49}, {"resource": None}, {"mode": None}]
)
def test_no_mps_daemon_starts_for_a_config_that_the_plugin_refuses(wrong):
    pool = mps()["gpus"]["pools"]
    pools = [pool | wrong, pool] if "mode" in wrong else [pool | wrong]
    refused = helm({"mps": {"daemon": "chart"}} | other(gpus={"pools": pools}))
    assert "configs.other: an MPS pool must" in refused.stderr


@pytest.mark.parametrize(
    ("values", "is_on"), [({}, False), (NRI, True), (NRI | {"shadow": True}, False)]
)
def test_only_a_plugin_that_uses_nri_gets_its_folder_and_the_hosts_processes(values, is_on):
    objects = render(**values, doctor=ON)
    pod = objects["DaemonSet", "devplugin"]["spec"]["template"]["spec"]
    folders = [volume.get("hostPath", {}).get("path") for volume in pod["volumes"]]
    variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    assert pod.get("hostPID", False) == ("/var/run/nri" in folders) == is_on
    assert variables.get("DEVPLUGIN_NRI_SOCKET") == (
        "/host/var/run/nri/nri.sock" if is_on else None
    )
    assert "/nri" not in json.dumps(objects["DaemonSet", "devplugin-doctor"])
