"""The alerts and the dashboard name only metrics and labels that the plugin serves."""

import json
import re
from pathlib import Path

import pytest
import yaml

from devplugin.daemon.metrics import Metrics
from devplugin.daemon.protocol import DeviceStatus, PluginStatus, ResourceStatus
from devplugin.model import Condition, NvmlState

FILES = Path(__file__).parents[2] / "deploy/helm/devplugin/files"
TARGET_LABELS = {"job", "node"}  # from the PodMonitor


@pytest.fixture(scope="module")
def served():
    """The labels of every series, by metric, on a node with a cordoned GPU that a pod holds."""
    gpu = DeviceStatus(
        id="GPU-0",
        name="GPU0",
        resources=["nvidia.com/gpu"],
        left_out=None,
        healthy=False,
        condition=Condition(healthy=False, reason="cordoned", detail="", since=0),
        holders=["default/train"],
    )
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
        devices=[gpu],
        warnings=[],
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
    for group in yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]:
        for rule in group["rules"]:
            yield pytest.param(rule["expr"], rule["annotations"]["summary"], id=rule["alert"])
    dashboard = json.loads((FILES / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            yield pytest.param(target["expr"], target["legendFormat"], id=panel["title"])
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            yield pytest.param(f"count by ({label}) ({metric})", "", id=variable["name"])


@pytest.mark.parametrize(("query", "text"), list(queries()))
def test_a_query_names_only_what_is_served(served, query, text):
    bare = re.sub(r"\{.*?\}|\[.*?\]|by \(.*?\)", "", query)
    metrics = re.findall(r"\b[a-z_]\w*\b(?!\s*\()", bare)
    groupings = [set(names.split(", ")) for names in re.findall(r"by \((.*?)\)", query)]
    matchers = re.findall(r'(\w+)(?:=|!=|=~|!~)"(.*?)"', query)
    assert metrics
    for metric in metrics:
        assert metric in served
        series = served[metric]
        assert set().union(*groupings, dict(matchers)) <= TARGET_LABELS | set(series[0])
        for label, values in matchers:
            if values and label not in TARGET_LABELS:
                assert set(values.split("|")) <= {labels[label] for labels in series}
    for label in re.findall(r"\{\{\s*(?:\$labels\.)?(\w+)", text):
        assert label in groupings[0]
