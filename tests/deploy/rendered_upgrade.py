"""What the chart renders for an upgrade. It needs helm too."""

import json
import shutil
import subprocess

import yaml

from tests.deploy.rendered import CHART, STAGES, env, mounted, render

CHECK = "Job", "devplugin-config-check"
ADDED_SINCE_THE_RELEASE = (
    "configCheck",
    "stages",
    "readOnlyRootFilesystem",
    "publish.condition",
    "alerts.docsUrl",
    "mps",
    "api",
    "dra",
    "nameOverride",
    "fullnameOverride",
    "commonLabels",
    "image.digest",
    "updateStrategy",
    "podSecurityContext",
    "securityContext",
    "controlPods.affinity",
    "controlPods.podSecurityContext",
    "controlPods.securityContext",
)


def upgrade(**values):
    return render("--is-upgrade", **values)


def hooks(objects):
    return {k for k, o in objects.items() if "helm.sh/hook" in o["metadata"].get("annotations", ())}


def test_only_an_upgrade_is_checked_and_only_if_that_is_on():
    assert hooks(upgrade()) == {CHECK, ("ConfigMap", CHECK[1])}
    assert not hooks(render())
    assert not hooks(upgrade(configCheck={"enabled": False}))


def test_the_check_sees_the_configs_and_stages_as_the_plugin_will():
    objects = upgrade(**STAGES, configs={"tenants": {"strategy": "spread"}})
    (container,) = objects[CHECK]["spec"]["template"]["spec"]["containers"]
    for path in container["args"][-1], env(container)["PYTHONPATH"]:
        assert mounted(objects, CHECK, path) == mounted(objects, ("DaemonSet", "devplugin"), path)


def test_the_check_gets_the_extras_but_no_token_and_nothing_of_the_host():
    taint = {"key": "infra", "operator": "Exists"}
    job = upgrade(
        controlPods={"hostNetwork": True, "nodeSelector": {"a": "b"}, "tolerations": [taint]},
        extraEnv=[{"name": "PYTHONPATH", "value": "/code"}],
        extraVolumes=[
            {"name": "code", "configMap": {"name": "code"}},
            {"name": "host", "hostPath": {"path": "/host"}},
        ],
        extraVolumeMounts=[{"name": n, "mountPath": f"/{n}"} for n in ("code", "host", "state")],
    )[CHECK]["spec"]
    spec = job["template"]["spec"]
    (container,) = spec["containers"]
    for named in spec["volumes"], container["volumeMounts"]:
        assert [each["name"] for each in named] == ["config", "code"]
    assert env(container) == {"PYTHONPATH": "/code"}
    assert not spec["automountServiceAccountToken"] and "hostNetwork" not in spec
    assert container["securityContext"]["runAsNonRoot"]
    assert spec["nodeSelector"]["a"] == "b"
    assert taint in spec["tolerations"]
    assert {"operator": "Exists", "effect": "NoSchedule"} in spec["tolerations"]
    assert job["backoffLimit"] == 0 and job["activeDeadlineSeconds"] < 300


def test_reused_values_that_lack_the_newer_ones_get_their_defaults(tmp_path):
    """`--reuse-values` puts the earlier chart's defaults in the place of this one's."""
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    for added in ADDED_SINCE_THE_RELEASE:
        section, _, key = added.rpartition(".")
        del (values[section] if section else values)[key]
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / "values.yaml").write_text(json.dumps(values))
    parts = "alerts", "doctor", "extender", "scheduler"
    flags = "--kubeconfig=/dev/null", "--is-upgrade", *(f"--set={p}.enabled=true" for p in parts)
    without, default = (
        subprocess.check_output(["helm", "template", each, *flags]) for each in (chart, CHART)
    )
    assert without == default
