"""`replicasOn`, against exhaustive search, on the node and in the extender."""

import itertools
import random

import pytest

from devplugin.extender.verdict import Fit, FreeDevices, Judge, PodRequest
from devplugin.model import NoFit, Role
from devplugin.publish import report
from tests.support.cluster import Plugin
from tests.support.plugin import GPU, container, pod

REPLICAS = 3


def node(rule, free, more=""):
    pool = f"{{resource: {GPU}, mode: time-sliced, replicas: {REPLICAS}, replicasOn: {rule}{more}}}"
    held = [f"GPU{gpu}::{n}" for gpu, left in enumerate(free) for n in range(left, REPLICAS)]
    strategies = "{one: {filters: {name: numa-nodes, options: {nodes: [0]}}}}"
    config = f"{{gpus: {{pools: {pool}}}, strategies: {strategies}}}"
    return Plugin("gb200", config, held={"": {GPU: held}})


def fits(rule, free, sizes):
    if not sizes:
        return min(free) >= 0
    count, each = (1, sizes[0]) if rule == "one-gpu" else (sizes[0], 1)
    return any(
        fits(rule, [n - each * (gpu in gpus) for gpu, n in enumerate(free)], sizes[1:])
        for gpus in itertools.combinations(range(len(free)), count)
    )


@pytest.mark.parametrize("rule", ["one-gpu", "distinct-gpus"])
@pytest.mark.parametrize("more", ["", ", policy: packed", ", strategy: spread"])
def test_a_pod_is_placed_exactly_if_its_replicas_fit(rule, more):
    rng, outcomes = random.Random(1), set()
    for _ in range(40):
        free = [rng.randint(0, REPLICAS) for _ in range(4)]
        sizes = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        plugin = node(rule, free, more)
        spec = pod("p", *(container(f"c{n}", gpus=size) for n, size in enumerate(sizes)))
        placed = plugin.forecast(spec)
        reading = report.read(plugin.report())
        room = FreeDevices.of(reading.shape).less(reading.held.get("", {}))
        judged = Judge().verdict(room, PodRequest.of(spec))
        expected = fits(rule, free, sizes)
        assert (not isinstance(placed, NoFit), isinstance(judged, Fit)) == (expected, expected)
        outcomes.add((expected, sum(sizes) <= sum(free)))
    assert {(True, True), (False, True)} <= outcomes


def test_a_filter_that_leaves_too_few_gpus_is_passed_over():
    plugin = node("distinct-gpus", [3, 0, 3, 0], ", strategy: one")
    resources = plugin.parts[0]
    spec = pod("p", container(gpus=2))
    placed = plugin.forecast(spec)
    assert resources.devices(placed["main"]) == {"GPU0", "GPU2"}


def test_a_container_that_inherits_a_replica_still_leaves_room_for_the_next():
    plugin = node("distinct-gpus", [3, 1, 3, 0])
    resources = plugin.parts[0]
    spec = pod("p", container("a", Role.INIT, 1), container("b", gpus=2), container("c", gpus=3))
    placed = plugin.forecast(spec)
    assert resources.devices(placed["b"]) == {"GPU0", "GPU2"}
