"""The cluster suite compares these verdicts with a real kubelet's."""

import pytest

from devplugin.model import NoFit, Role
from tests.support.cluster import busy
from tests.support.plugin import container, pod

ONE, RESTRICTED = "single-numa-node", "restricted"
THREE_AND_THREE = container("a", gpus=3), container("b", gpus=3)
INIT_THEN_MORE = container("a", Role.INIT, gpus=1), container("b", gpus=3)


@pytest.mark.parametrize(
    ("policy", "scope", "held", "containers", "numa_nodes"),
    [
        (ONE, "container", (), [container(gpus=6, nics=6)], None),
        (RESTRICTED, "container", (), [container(gpus=6, nics=6)], [{0, 1}]),
        (RESTRICTED, "container", (), [container(gpus=8, nics=1)], None),
        (RESTRICTED, "container", (0, 4), [container(gpus=4)], None),
        ("best-effort", "container", (0, 4), [container(gpus=4)], [{0, 1}]),
        (ONE, "container", (4, 5, 6), [container(gpus=1)], [{0}]),
        ("none", "container", (4, 5, 6), [container(gpus=1)], [{1}]),
        (ONE, "container", (), THREE_AND_THREE, [{0}, {1}]),
        (ONE, "pod", (), THREE_AND_THREE, None),
        (ONE, "container", (0, 1), INIT_THEN_MORE, None),
        (ONE, "pod", (0, 1), INIT_THEN_MORE, [{1}, {1}]),
    ],
)
def test_the_topology_manager_confines_or_rejects(policy, scope, held, containers, numa_nodes):
    plugin = busy(*held, policy=policy, scope=scope)
    resources = plugin.parts[0]
    got = plugin.forecast(pod("p", *containers))
    if numa_nodes is None:
        assert got == NoFit(reason=f"the topology manager ({policy}) would reject the pod")
    else:
        devices = resources.machine.devices
        assert [
            {devices[d].numa_node for d in resources.devices(g)} for g in got.values()
        ] == numa_nodes
