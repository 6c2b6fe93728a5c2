import pickle

from devplugin.config import loads
from devplugin.model import Container, Snapshot
from devplugin.placement import Cause, ContainerRequest, decide
from devplugin.resources import build_resources
from devplugin.strategy.binders import TopologyBinder
from devplugin.strategy.registry import Strategies
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU, NIC, container, pod

MACHINE = by_name(MACHINES["hgx-h100"]())


def decision(config="version: 1", gpus=2, nics=2, strategy=None, ask=GPU, **asked):
    config = loads(config, "config")
    resources = build_resources(Snapshot(machine=MACHINE), config)
    spec = pod("p", container(gpus=gpus, nics=nics), strategy=strategy)
    free = {resource: frozenset(each.entries) for resource, each in resources.placeable.items()}
    admitted = Container.of(spec, spec.containers[0], {})
    asked = {"available": free[ask], "size": admitted.wants[ask], "free": free} | asked
    return decide(
        ContainerRequest(resource=ask, container=admitted, **asked), resources, Strategies(config)
    )


def causes(made):
    return [fallback.cause for fallback in made.fallbacks]


def test_the_binder_is_the_annotations_else_the_gpu_resources():
    config = "gpus: {strategy: spread}\nnics: {pools: {strategy: first-fit}}"
    assert decision(config, ask=NIC).strategy == "spread"
    assert decision(config, ask=NIC, gpus=0).strategy == "first-fit"
    assert decision(config, strategy="Affinity").strategy == "affinity"


def test_each_resource_has_its_own_stages_and_an_annotation_cannot_lift_them():
    config = """
    strategies:
      roce: {filters: [{name: link-layer, options: {layer: Ethernet}}]}
      last: {sorters: [{name: index, options: {reverse: true}}], binder: first-fit}
    gpus: {strategy: last}
    nics: {pools: {strategy: roce}}
    """
    made = decision(config)
    assert made.plan == {GPU: ("GPU6", "GPU7"), NIC: ("mlx5_4", "mlx5_9")}
    assert [(step.resource, step.stage) for step in made.steps if step.stage != "free"] == [
        (GPU, "index"),
        (NIC, "link-layer"),
    ]
    assert decision(config, strategy="topology").plan[NIC] == ("mlx5_4", "mlx5_9")


def test_a_filter_never_drops_what_must_be_included():
    config = "strategy: s\nstrategies: {s: {filters: [{name: numa-nodes, options: {nodes: [1]}}]}}"
    made = decision(config, nics=0, must_include=frozenset({"GPU0"}))
    assert (made.answer, causes(made)) == (("GPU0", "GPU4"), [])


def test_a_filter_that_would_leave_too_few_is_skipped_and_the_others_stay():
    config = """
    strategy: s
    strategies:
      s:
        filters:
        - {name: min-rate, options: {gbps: 800}}
        - {name: numa-nodes, options: {nodes: [1]}}
    """
    made = decision(config, ask=NIC)
    assert made.plan == {GPU: ("GPU4", "GPU5"), NIC: ("mlx5_5", "mlx5_6")}
    assert causes(made) == [Cause.NO_FIT]


def test_the_near_nic_filter_and_the_fastest_sorter():
    config = """
    strategy: s
    strategies: {s: {filters: near-nic, sorters: fastest, binder: first-fit}}
    """
    free = {GPU: frozenset(), NIC: frozenset({"mlx5_4", "mlx5_7"})}
    assert decision(config, 1, 1, free=free).plan == {GPU: ("GPU6",), NIC: ("mlx5_7",)}


def test_an_unknown_annotation_is_reported_with_the_valid_names():
    made = decision(strategy="sprad")
    assert (made.strategy, causes(made)) == ("topology", [Cause.UNKNOWN_STRATEGY])
    assert "valid: affinity, first-fit, spread, topology" in made.fallbacks[0].detail


def test_answers_with_a_valid_set_when_even_topology_raises(monkeypatch):
    monkeypatch.setattr(TopologyBinder, "bind", lambda *_: 1 / 0)
    made = decision(must_include=frozenset({"GPU5"}))
    assert made.answer == ("GPU5", "GPU0")
    assert causes(made) == [Cause.STRATEGY_FAILED, Cause.INTERNAL_ERROR]


def test_the_other_resource_stays_on_the_hinted_numa_node():
    made = decision(ask=NIC, gpus=1, nics=1, available=frozenset({"mlx5_9"}), numa_hint={1})
    assert made.plan[GPU] == ("GPU4",)


def test_a_decision_survives_pickling():
    assert pickle.loads(pickle.dumps(decision())) == decision()
