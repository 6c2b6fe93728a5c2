"""The suite's options and fixtures. pytest.ini loads this as a plugin.

To run cases with other chart values, override `values` in their module. The chart is installed
again only when the values differ from those of the module before.
"""

import contextlib
import json
import os
import secrets
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

pytest.register_assert_rewrite("tests.e2e.grading", "tests.e2e.pods")

from tests.e2e.cluster import Cluster, Refused  # noqa: E402
from tests.e2e.grading import Free  # noqa: E402
from tests.e2e.lab import Kubelet  # noqa: E402
from tests.e2e.plugin import installed, offers_devices  # noqa: E402
from tests.e2e.pods import GPU, NIC, Pods, container  # noqa: E402


def pytest_addoption(parser):
    add = parser.getgroup("cluster").addoption
    add("--kubeconfig", type=Path, help="The cluster to test. There is no default.")
    add("--node", help="The node to use, if there are several. It must offer no GPU or RDMA NIC.")
    add("--image", default="lab.invalid/devplugin:e2e", help="REPOSITORY:TAG of the plugin.")
    add("--values", type=Path, help="A file of chart values that this cluster needs.")
    add(
        "--managers",
        default="single-numa-node/container",
        help="POLICY/SCOPE,... to compare the extender with.",
    )
    add("--lab", action="store_true", help="This runs inside cluster.sh, and may use its kubelet.")


def pytest_sessionstart(session):
    kubeconfig = session.config.getoption("kubeconfig")
    if kubeconfig is None or not kubeconfig.is_file():
        raise pytest.UsageError("name the cluster to test with --kubeconfig=FILE")


def pytest_report_header(config):
    if not config.getoption("lab"):
        return "Without --lab, cases that restart the kubelet or write to the node are deselected."
    return None


def pytest_generate_tests(metafunc):
    if "compared_manager" in metafunc.fixturenames:
        metafunc.parametrize("compared_manager", metafunc.config.getoption("managers").split(","))


def pytest_collection_modifyitems(config, items):
    # The modules with the default values go last, and so share one installation.
    items.sort(key=lambda item: not hasattr(item.module, "values"))
    lab, gates = config.getoption("lab"), bool(os.environ.get("GATES"))
    unmet = [
        item
        for item in items
        if (item.get_closest_marker("lab") and not lab)
        or bool(item.get_closest_marker("gated")) != gates
    ]
    config.hook.pytest_deselected(items=unmet)
    items[:] = [item for item in items if item not in unmet]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (plugin := item.funcargs.get("plugin")):
        with contextlib.suppress(Refused):
            report.sections.append(("the plugin's log", "\n".join(plugin.log().split("\n")[-40:])))
    return report


@pytest.fixture(scope="session")
def cluster(pytestconfig):
    option = pytestconfig.getoption
    namespace = f"devplugin-e2e-{secrets.token_hex(3)}"
    cluster = Cluster(option("kubeconfig"), namespace, node="", image=option("image"))
    nodes = {node["metadata"]["name"]: node for node in cluster.get("nodes")["items"]}
    match [name for name in nodes if option("node") in (None, name)]:
        case [name]:
            cluster = replace(cluster, node=name)
        case _:
            pytest.exit(f"choose one of {sorted(nodes)} with --node", pytest.ExitCode.USAGE_ERROR)
    if offers_devices(nodes[name]["status"]):
        message = f"{name} already offers {GPU} or {NIC}, which ours would displace"
        pytest.exit(f"{message}; choose another node with --node", pytest.ExitCode.USAGE_ERROR)

    host_paths_allowed = {"pod-security.kubernetes.io/enforce": "privileged"}
    metadata = {"name": namespace, "labels": host_paths_allowed}
    cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    yield cluster
    cluster.kubectl("delete", "namespace", namespace, "--wait=false")


@pytest.fixture(scope="module")
def values():
    rails = {"version": 1, "nics": {"include": ["rails"]}}
    configs = {"default": rails, "in-order": rails | {"strategy": "first-fit"}}
    return {"topology": "hgx-h100", "configs": configs}


@pytest.fixture(scope="session")
def install(cluster, pytestconfig):
    """Returns the plugin with these values, replacing one that has others. None removes it."""
    # In the lab, only pods on the host's network reach the API server.
    needed = {"hostNetwork": pytestconfig.getoption("lab")}
    if path := pytestconfig.getoption("values"):
        needed |= yaml.safe_load(path.read_text()) or {}
    current = {}
    with contextlib.ExitStack() as stack:

        def with_values(values):
            if (key := json.dumps(values, sort_keys=True)) not in current:
                current.clear()
                stack.close()
                if values is not None:
                    current[key] = stack.enter_context(installed(cluster, needed | values))
            return current.get(key)

        yield with_values


@pytest.fixture(scope="module")
def plugin(install, values):
    return install(values)


@pytest.fixture
def pods(plugin):
    with contextlib.closing(Pods(plugin)) as pods:
        yield pods


@pytest.fixture(scope="module")
def kubelet(plugin):
    kubelet = Kubelet(plugin.cluster)
    yield kubelet
    kubelet.use("none")


@pytest.fixture(scope="module")
def free(plugin):
    """Fragments hgx-h100 so that half of its pairs are broken. Each column is one PCIe switch.

          NUMA node 0     NUMA node 1
    GPU   -  -  2  3      4  5  6  7
    mlx5_ 0  1  2  3      -  -  7  8
    """
    offered = {device.name for device in plugin.status().devices if device.resources}
    with contextlib.closing(Pods(plugin)) as pods:
        spacer = pods.run(container(nics=4), strategy="first-fit")
        holders = pods.submit(
            pods.manifest(container(gpus=2), strategy="first-fit"),
            pods.manifest(container(nics=2), strategy="first-fit"),
        )
        pods.wait_until_running(*holders)
        pods.delete(spacer)
        held = set().union(*map(pods.devices, holders))
        assert held == {"GPU0", "GPU1", "mlx5_5", "mlx5_6"}
        yield Free(plugin.machine, frozenset(offered - held))
