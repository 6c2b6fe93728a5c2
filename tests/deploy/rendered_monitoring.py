"""The alerts and the dashboard's queries, as Prometheus evaluates them. It needs promtool too."""

import json
import subprocess

import pytest

from devplugin.placement import Cause
from tests.deploy.rendered import render
from tests.deploy.test_monitoring import DASHBOARD, FILES, GROUP

# Each series has a sample a minute, and is judged in the 40th.
ONE, ZERO = "1x40", "0x40"
BOOTING = "_x28 0x12"


def health(reason, values):
    return {f'devplugin_device_healthy{{node="a",name="GPU0",reason="{reason}"}}': values}


def fallbacks(cause, calls):
    return {f'devplugin_fallbacks_total{{node="a",cause="{cause}"}}': f"0x30 {calls}x9"}


def nvml(state):
    return {f'devplugin_nvml_state{{node="a",state="{state}"}}': ONE}


def of_pods(metric, *values):
    return {
        f'{metric}{{job="devplugin",node="a",instance="{number}"}}': each
        for number, each in enumerate(values)
    }


HARMLESS = {
    "a healthy device": health("", ONE),
    "a cordon": health("cordoned", ZERO),
    "a cordon under a pod": health("cordoned", ONE),
    "a change of mode": health("held_elsewhere", ZERO),
    "a change of mode under a pod": health("held_elsewhere", ONE),
    "an uncabled second port": health("port_down", ONE),
    "a fabric that is starting": health("fabric_not_ready", BOOTING),
    "a pod that waits for the driver": of_pods("up", BOOTING),
    "an old pod that is gone": of_pods("up", ZERO, ONE),
    "an old pod that lacks a stage": of_pods("devplugin_config_ok", ZERO, ONE),
    "a driver that is loading": of_pods("devplugin_ready", BOOTING),
    "a kubelet restart": of_pods("devplugin_kubelet_watching", "1x38 0 0"),
    "a node with only NICs": nvml("unavailable"),
    "a GPU reset": nvml("released"),
    "misspelt strategies": fallbacks(Cause.UNKNOWN_STRATEGY, 99),
    "skipped filters": fallbacks(Cause.NO_FIT, 99),
    "a stage that is starting": fallbacks(Cause.STRATEGY_STARTING, 99),
    "three static pods": fallbacks(Cause.NO_POD_SPEC, 6),
    "one slow list": fallbacks(Cause.NO_POD_RESOURCES, 2),
}
NOT_READY = of_pods("devplugin_ready", ZERO)
FAULTS = [
    ("DevpluginDown", of_pods("up", ZERO)),
    ("DevpluginNotRegistered", of_pods("devplugin_kubelet_watching", ZERO) | NOT_READY),
    ("DevpluginDeviceUnhealthy", health("xid", ZERO)),
    ("DevpluginDeviceUnhealthy", health("port_down", ZERO)),
    ("DevpluginDeviceDegraded", health("low_rate", ONE)),
    ("DevpluginGpusUnwatched", nvml("stalled") | NOT_READY),
    ("DevpluginNotReady", nvml("unavailable") | NOT_READY),
    ("DevpluginConfigRefused", of_pods("devplugin_config_ok", ZERO)),
    ("DevpluginNriDisconnected", of_pods("devplugin_nri_connected", ZERO)),
    ("DevpluginFallingBack", fallbacks(Cause.NO_POD_RESOURCES, 4)),
    ("DevpluginFallingBack", fallbacks(Cause.STRATEGY_FAILED, 4)),
    ("DevpluginFallingBack", fallbacks(Cause.STRATEGY_OVERRAN, 4)),
    ("DevpluginFallingBack", fallbacks(Cause.NO_POD_SPEC, 8)),
    ("DevpluginInternalError", fallbacks(Cause.INTERNAL_ERROR, 4)),
]
FIRING = 'count by (alertname) (ALERTS{alertstate="firing"})'


@pytest.fixture
def expect(tmp_path):
    """Asserts that, given these series, each query returns these values by their labels."""

    def check(series, answers):
        case = {
            "interval": "1m",
            "input_series": [{"series": s, "values": values} for s, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": query.replace("$node", ".*"),
                    "eval_time": "40m",
                    "exp_samples": [{"labels": k, "value": v} for k, v in samples.items()],
                }
                for query, samples in answers.items()
            ],
        }
        file = tmp_path / "case.json"
        file.write_text(json.dumps({"rule_files": [str(FILES / "alerts.yaml")], "tests": [case]}))
        done = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return check


@pytest.mark.parametrize("state", HARMLESS)
def test_a_harmless_state_raises_no_alert(expect, state):
    expect(HARMLESS[state], {FIRING: {}})


@pytest.mark.parametrize(("alert", "series"), FAULTS)
def test_a_fault_raises_its_alert_alone(expect, alert, series):
    expect(series, {FIRING: {f'{{alertname="{alert}"}}': 1}})


def test_every_alert_is_tried():
    assert {alert for alert, _ in FAULTS} == {rule["alert"] for rule in GROUP["rules"]}


def test_every_query_of_the_dashboard_evaluates(expect):
    expect({}, {t["expr"]: {} for panel in DASHBOARD["panels"] for t in panel["targets"]})


def test_the_tables_count_a_node_once_while_it_has_two_plugins(expect):
    gpus = 'node="a",resource="gpu"'
    holder = f'{gpus},name="GPU0",namespace="team",pod="train"'
    counts = {"free": 5, "held": 2, "unhealthy": 1}
    series = of_pods("devplugin_config_ok", ONE, ONE)
    for pod in 'instance="0"', 'instance="1"':
        series[f"devplugin_device_held_by{{{holder},{pod}}}"] = ONE
        for state, count in counts.items():
            series[f'devplugin_devices{{{gpus},state="{state}",{pod}}}'] = f"{count}x40"

    nodes, holders = (panel for panel in DASHBOARD["panels"] if panel["type"] == "table")
    titles = nodes["transformations"][-1]["options"]["renameByName"]
    columns = {titles[f"Value #{target['refId']}"]: target["expr"] for target in nodes["targets"]}
    answers = {
        columns[title]: {f"{{{gpus}}}": n} for title, n in (counts | {"config ok": 1}).items()
    }
    expect(series, answers | {holders["targets"][0]["expr"]: {f"{{{holder}}}": 1}})


def test_docs_url_is_the_base_of_every_link():
    objects = render(alerts={"enabled": True, "docsUrl": "https://example.com/devplugin/"})
    (group,) = objects["PrometheusRule", "devplugin"]["spec"]["groups"]
    pages = {rule["annotations"]["runbook_url"].split("#")[0] for rule in group["rules"]}
    assert pages == {"https://example.com/devplugin/troubleshooting.md"}
