"""The chart's defaults, as the plain manifest shows them. `make chart` keeps the two in step."""

import json
from pathlib import Path

import pytest
import yaml

from devplugin.config import Config, loads
from devplugin.strategy.registry import Strategies
from devplugin.topology.builtin import MACHINES

DEPLOY = Path(__file__).parents[2] / "deploy"
OBJECTS = {o["kind"]: o for o in yaml.safe_load_all((DEPLOY / "devplugin.yaml").read_text())}
POD = OBJECTS["DaemonSet"]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def test_the_default_config_loads_and_selects_the_rails():
    loads(OBJECTS["ConfigMap"]["data"]["default.yaml"], "default.yaml", Strategies)
    config = yaml.safe_load(OBJECTS["ConfigMap"]["data"]["default.yaml"])
    assert config["nics"] == {"include": ["rails"]}


def test_the_pod_has_no_privilege_and_writes_only_its_sockets_and_state():
    context = CONTAINER["securityContext"]
    assert not context.get("privileged") and not context["allowPrivilegeEscalation"]
    assert context["capabilities"] == {"drop": ["ALL"]}
    assert context["readOnlyRootFilesystem"]
    writable = {mount["name"] for mount in CONTAINER["volumeMounts"] if not mount.get("readOnly")}
    assert writable == {"device-plugins", "state"}


def test_a_rollout_waits_for_no_timer_that_the_controller_can_lose():
    assert not OBJECTS["DaemonSet"]["spec"].get("minReadySeconds")


def test_the_security_page_explains_every_permission_and_host_path():
    page = (DEPLOY.parent / "docs/security.md").read_text()
    for rule in OBJECTS["ClusterRole"]["rules"] + OBJECTS["Role"]["rules"]:
        for resource in rule["resources"]:
            assert f"| `{resource}` | {', '.join(rule['verbs'])} |" in page
    for path in (volume["hostPath"]["path"] for volume in POD["volumes"] if "hostPath" in volume):
        assert f"`{path}`" in page


def test_the_schema_knows_every_value_and_every_built_in_machine():
    known = json.loads((DEPLOY / "helm/devplugin/values.schema.json").read_text())["properties"]
    values = yaml.safe_load((DEPLOY / "helm/devplugin/values.yaml").read_text())
    assert set(known) == {*values, "global", "enabled"}
    assert set(known["topology"]["anyOf"][0]["enum"]) == {"", *MACHINES}


@pytest.mark.parametrize("path", sorted(DEPLOY.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_an_example_asks_for_resources_that_are_offered_by_default(path):
    *_, workload = yaml.safe_load_all(path.read_text())
    pod = workload["spec"].get("template", workload)["spec"]
    asked = {name for container in pod["containers"] for name in container["resources"]["limits"]}
    assert asked
    assert asked <= {Config().gpus.resource, Config().nics.resource}
