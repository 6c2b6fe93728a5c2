"""Each policy in each scope, on a fragmented node.

The kubelet hints the lowest NUMA node that has enough of both resources. Node 0 has just two GPUs
free and node 1 just two NICs, and where there are just enough it does not ask the plugin.
"""

import itertools

import pytest

from tests.e2e.pods import container

pytestmark = [pytest.mark.lab, pytest.mark.placement]

POLICIES = "best-effort", "restricted", "single-numa-node"


@pytest.fixture(
    scope="module", params=list(itertools.product(POLICIES, ("container", "pod"))), ids="/".join
)
def manager(request, free, kubelet):
    kubelet.use(*request.param)
    return request.param


def calls(plugin):
    """How many times the kubelet has asked, and how many it has allocated."""
    names = "GetPreferredAllocation", "Allocate"
    return [plugin.metric("devplugin_call_seconds_count", call=name) for name in names]


def test_pairs_survive_a_skipped_question(manager, free, plugin, pods):
    asked, allocated = calls(plugin)
    for numa_node in 0, 1:
        pod = pods.run(container(gpus=2, nics=2))
        free.on_numa_node(numa_node).assert_best(pods.devices(pod), gpus=2, nics=2)
    assert calls(plugin) == [asked + 2, allocated + 4]


def test_the_scope_decides_which_containers_share_a_numa_node(manager, free, pods):
    pod = pods.run(container("a", gpus=1, nics=1), container("b", gpus=2, nics=1))
    a, b = pods.devices(pod, "a"), pods.devices(pod, "b")
    # Three GPUs are free only on node 1, but the first container alone fits on node 0.
    node_of_a = {"container": 0, "pod": 1}[manager[1]]
    free.on_numa_node(node_of_a).assert_paired(a, 1)
    assert b in free.without(a).on_numa_node(1).choices(gpus=2, nics=1)
    assert free.quality(b).gpudirect_pairs == 1


def test_only_best_effort_admits_a_pod_that_fits_no_numa_node(manager, free, pods):
    too_wide = container(gpus=3, nics=3)
    if manager[0] == "best-effort":
        # The hint is node 0 all the same, so only the GPU that it lacks comes from outside.
        got = pods.devices(pods.run(too_wide))
        assert got & free.on_numa_node(0).names in free.on_numa_node(0).choices(gpus=2, nics=3)
        assert free.quality(got).gpudirect_pairs == 2
    else:
        assert pods.rejection(too_wide) == "TopologyAffinityError"
