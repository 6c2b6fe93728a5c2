import gc
import json
import random
import weakref
from collections import Counter

import pytest

from devplugin.config import Config
from devplugin.extender.verdict import Fit, FreeDevices, Judge, PodRequest
from devplugin.model import (
    Container,
    ContainerSpec,
    InputError,
    NoFit,
    Role,
    Snapshot,
    TopologyManager,
)
from devplugin.model.pods import merged
from devplugin.node.allocations import Allocation
from devplugin.placement import ContainerRequest, decide
from devplugin.publish import report
from devplugin.resources import build_resources
from devplugin.strategy.registry import Strategies
from devplugin.topology.builtin import MACHINES
from tests.support.cluster import Plugin, busy
from tests.support.machines import with_vfs
from tests.support.plugin import GPU, NIC, pod

CONFIGS = (
    "version: 1",
    "{strategy: affinity, affinityLevels: [{name: odd, groups: [[GPU1, GPU3, mlx5_0]]}]}",
    "{strategy: Mine, strategies: {Mine: {sorters: [fastest, index], binder: first-fit}}}",
    "{gpus: {timeSlicing: {replicas: 3}}, nics: {pools: {mode: shared, shares: 2}}}",
    "nics: {pools: {mode: pool, shares: 2, include: {name: mlx5_3}}}",
)


def state_of(text):
    reading = report.read(text)
    state = FreeDevices.of(reading.shape, reading.unhealthy)
    for units in reading.held.values():
        state = state.less(units)
    return state


def random_pod(rng, name):
    containers = [
        ContainerSpec(name=str(n), role=role, wants={GPU: rng.randint(1, 2), NIC: 1})
        for n, role in enumerate(rng.choice([[Role.APP], [Role.INIT, Role.APP, Role.APP]]))
    ]
    return pod(name, *containers)


def admitted(plugin, spec):
    """The pod's IDs, from one GetPreferredAllocation for each container and resource."""
    resources, _, strategies = plugin.parts
    held, free = {}, plugin.free
    for each in spec.containers:
        for resource in filter(each.wants.__contains__, resources.placeable):
            container, size = Container.of(spec, each, held), each.wants[resource]
            reused = container.reusable.get(resource, frozenset())
            is_enough = len(reused) >= size
            request = ContainerRequest(
                resource=resource,
                size=size,
                available=reused if is_enough else reused | free[resource],
                must_include=frozenset() if is_enough else reused,
                container=container,
                free=free,
            )
            answer = frozenset(decide(request, resources, strategies).answer)
            held.setdefault(each.name, {})[resource] = answer
            free = free | {resource: free[resource] - answer}
    return merged(held.values())


@pytest.mark.parametrize("config", CONFIGS)
def test_the_scheduler_foresees_the_very_devices_that_the_node_would_give(config):
    rng, fitted = random.Random(config), 0
    for machine in MACHINES:
        plugin = Plugin(machine, config, sick=("GPU2",))
        for number in range(5):
            spec = random_pod(rng, f"p{number}")
            foreseen = Judge().verdict(state_of(plugin.report()), PodRequest.of(spec))
            if isinstance(refusal := plugin.forecast(spec), NoFit):
                assert foreseen == refusal
                continue
            plugin.held[spec.uid] = admitted(plugin, spec)
            assert foreseen.after == state_of(plugin.report())
            fitted += 1
    assert fitted >= 10


@pytest.mark.parametrize("config", CONFIGS)
def test_a_report_gives_the_nodes_own_forecast_under_a_topology_manager(config):
    rng, fitted = random.Random(config), 0
    for machine in MACHINES:
        plugin = Plugin(machine, config, "restricted", sick=("GPU2",))
        placeable = plugin.parts[0].placeable
        for number in range(5):
            spec = random_pod(rng, f"p{number}")
            foreseen = Judge().verdict(state_of(plugin.report()), PodRequest.of(spec))
            if isinstance(held := plugin.forecast(spec), NoFit):
                assert foreseen == held
                continue
            plugin.held[spec.uid] = {}
            for resource, free in plugin.free.items():
                counts = {name: of.get(resource, Counter()) for name, of in held.items()}
                init = sum(
                    (counts[c.name] for c in spec.containers if c.role is Role.INIT), Counter()
                )
                taken = init | (sum(counts.values(), Counter()) - init)
                plugin.held[spec.uid][resource] = [
                    each
                    for candidate, ids in placeable[resource].ids_by_candidate.items()
                    for each in [each for each in ids if each in free][: taken[candidate]]
                ]
            assert foreseen.after == state_of(plugin.report())
            fitted += 1
    assert fitted >= 10


def test_equal_nodes_share_one_shape_and_a_report_is_small():
    one, other = busy(0).report(), Plugin(sick=("GPU3",)).report()
    assert report.read(one).shape is report.read(other).shape
    assert len(one) < 1024


def test_what_is_remembered_is_bounded_and_goes_with_its_shape():
    judge = Judge(max_notes=10)
    state = state_of(Plugin("dgx-2", policy="best-effort", scope="pod").report())
    for size in range(1, 17):
        judge.verdict(state, PodRequest.of(pod("p", ContainerSpec(name="main", wants={GPU: size}))))
    assert 0 < len(state.shape.notes) <= 10
    shape = weakref.ref(state.shape)
    del state
    gc.collect()
    assert shape() is None


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_a_damaged_report_is_refused_or_can_be_judged():
    rng, refused = random.Random(1), 0
    texts = [busy(0, machine="gb200", config=config).report() for config in CONFIGS]
    asked = PodRequest.of(pod("p", ContainerSpec(name="main", wants={GPU: 2, NIC: 1})))
    for _ in range(600):
        data = json.loads(rng.choice(texts))
        parent, key = rng.choice(list(places(data)))
        parent[key] = rng.choice(
            [0, 1, 5, 999_999, -1, None, "", "pool", NIC, [], [0], [[0, 1]], {}]
        )
        try:
            state = state_of(json.dumps(data))
        except InputError:
            refused += 1
        else:
            verdict = Judge().verdict(state, asked)
            assert isinstance(verdict, Fit) or verdict.reason
    assert 300 < refused < 600


def test_a_deleted_pod_that_the_kubelet_last_listed_holds_nothing():
    plugin, running, deleted = Plugin(), pod("running"), pod("deleted")
    holders = running.name, deleted.name, None
    allocations = [Allocation(GPU, frozenset({f"GPU{n}"}), name) for n, name in enumerate(holders)]
    text = report.write(*plugin.parts, plugin.manager, allocations, {running.name: running})
    assert report.read(text).held == {running.uid: {GPU: {0: 1}}, "": {GPU: {2: 1}}}


def test_the_scheduler_learns_which_nics_share_a_link():
    config = Config()
    resources = build_resources(Snapshot(machine=with_vfs(MACHINES["gb200"](), 3)), config)
    text = report.write(resources, config, Strategies(config), TopologyManager(), [], {})
    fit = Judge().verdict(state_of(text), PodRequest(((Role.APP, ((NIC, 5),)),)))
    assert fit.quality.same_pf_pairs == 1
