"""The alerts and the dashboard name only metrics and labels that the plugin serves."""

import json
import re

import pytest
import yaml

from devplugin.daemon.metrics import Metrics
from devplugin.daemon.protocol import DeviceStatus, PluginStatus, ResourceStatus
from devplugin.frontends.nri import NriStatus
from devplugin.model import Condition, NvmlState
from tests.test_docs import ROOT, anchors

FILES = ROOT / "deploy/helm/devplugin/files"
(GROUP,) = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
TARGET_LABELS = {"job", "node"}  # from the PodMonitor


@pytest.fixture(scope="module")
def served():
    """The labels of every series, by metric, on a node whose devices are held, and not well."""
    devices = [
        DeviceStatus(
            id="GPU-0",
            name="GPU0",
            resources=["nvidia.com/gpu"],
            left_out=None,
            healthy=False,
            condition=Condition(healthy=False, reason=reason, detail="", since=0),
            holders=["default/train"],
        )
        for reason in ("cordoned", "held_elsewhere", "port_down")
    ]
    resource = ResourceStatus(
        name="nvidia.com/gpu",
        mode="exclusive",
        strategy="topology",
        watched=True,
        total=1,
        healthy=0,
        free=0,
    )
    status = PluginStatus(
        not_ready=None,
        config_source="default.yaml",
        config_error=None,
        nvml=NvmlState.RUNNING,
        resources=[resource],
        devices=devices,
        warnings=[],
        nri=NriStatus(),
    )
    counts = Metrics()
    counts.add_gauges(lambda: status, pod_names=True)
    series = {"up": [{}]}
    for family in counts.registry.collect():
        for sample in family.samples:
            series.setdefault(sample.name, []).append(sample.labels)
    return series


def queries():
    """Each query, with the text that shows its labels."""
    for rule in GROUP["rules"]:
        yield pytest.param(rule["expr"], rule["annotations"]["summary"], id=rule["alert"])
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            yield pytest.param(target["expr"], target.get("legendFormat", ""), id=panel["title"])
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            yield pytest.param(f"count by ({label}) ({metric})", "", id=variable["name"])


@pytest.mark.parametrize(("query", "text"), list(queries()))
def test_a_query_names_only_what_is_served(served, query, text):
    bare = re.sub(r"\{.*?\}|\[.*?\]|\b(?:by|on) \(.*?\)|\b(?:or|unless)\b", "", query)
    metrics = re.findall(r"\b[a-z_]\w*\b(?!\s*\()", bare)
    groupings = [set(names.split(", ")) for names in re.findall(r"by \((.*?)\)", query)]
    matchers = re.findall(r'(\w+)(?:=|!=|=~|!~)"(.*?)"', query)
    assert metrics and set(metrics) <= served.keys()
    series = [labels for metric in metrics for labels in served[metric]]
    assert set().union(*groupings, dict(matchers)) <= TARGET_LABELS.union(*series)
    for label, values in matchers:
        if values and label not in TARGET_LABELS:
            assert set(values.split("|")) <= {labels.get(label) for labels in series}
    for label in re.findall(r"\{\{\s*(?:\$labels\.)?(\w+)", text):
        assert label in groupings[0]


@pytest.mark.parametrize("rule", GROUP["rules"], ids=lambda rule: rule["alert"])
def test_an_alert_links_to_a_heading_of_its_own(rule):
    page, anchor = rule["annotations"]["runbook_url"].split("#")
    assert anchor == rule["alert"].lower()
    assert anchor in anchors(ROOT / page)
