import pickle
from dataclasses import dataclass, field, replace

import pytest
from msgspec import structs

from devplugin.config import loads
from devplugin.model import Container, NoFit, Role, Snapshot
from devplugin.placement import Cause, ContainerRequest, decide, third_party_strategies
from devplugin.resources import build_resources
from devplugin.strategy.binders import TopologyBinder
from devplugin.strategy.pipeline import NamedStage
from devplugin.strategy.registry import Strategies
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU, NIC, container, pod

MACHINE = by_name(MACHINES["hgx-h100"]())


def call(config, *containers, strategy=None, ask=GPU, held=None, **asked):
    """The arguments of `decide` for the first container that holds nothing."""
    config, held = loads(config, "config"), held or {}
    resources = build_resources(Snapshot(machine=MACHINE), config)
    spec = pod("p", *containers, strategy=strategy)
    free = {resource: frozenset(each.entries) for resource, each in resources.placeable.items()}
    admitted = Container.of(spec, spec.containers[len(held)], held)
    asked = {"available": free[ask], "size": admitted.wants[ask], "free": free} | asked
    request = ContainerRequest(resource=ask, container=admitted, **asked)
    return request, resources, Strategies(config)


def decision(config="version: 1", gpus=2, nics=2, strategy=None, **asked):
    return decide(*call(config, container(gpus=gpus, nics=nics), strategy=strategy, **asked))


def causes(made):
    return [fallback.cause for fallback in made.fallbacks]


def test_the_binder_is_the_annotations_else_the_gpu_resources():
    config = "gpus: {strategy: spread}\nnics: {pools: {strategy: first-fit}}"
    assert decision(config, ask=NIC).strategy == "spread"
    assert decision(config, ask=NIC, gpus=0).strategy == "first-fit"
    annotated = decision(config, strategy="Affinity")
    assert (annotated.strategy, causes(annotated)) == ("affinity", [])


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
    assert decision(config, strategy="last").steps.count(made.steps[1]) == 1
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
    assert causes(decision(config, ask=GPU)) == []  # the call for the NICs reports it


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


@dataclass
class Moody:
    """Binds like `topology`, except for the nth time."""

    nth: int
    instead: str
    calls: list = field(default_factory=list)

    def bind(self, request):
        self.calls.append(request)
        placement = TopologyBinder().bind(request)
        if len(self.calls) != self.nth:
            return placement
        return NoFit(reason="no") if self.instead == "refuses" else replace(placement, optimal=None)


def with_binder(binder, *containers, config="strategy: spread", **asked):
    request, resources, strategies = call(config, *containers, **asked)
    stage = NamedStage(name="moody", stage=binder, third_party=True)
    return (
        request,
        resources,
        {**strategies, "spread": structs.replace(strategies["spread"], binder=stage)},
    )


TWO = container("a", gpus=1, nics=1), container("b", gpus=2, nics=2)


@pytest.mark.parametrize(
    ("nth", "instead", "strategy", "fallbacks", "optimal"),
    [
        (0, "", "spread", [], True),
        (1, "refuses", "spread", [], True),  # the whole pod, so the container is placed alone
        (2, "refuses", "topology", [Cause.NO_FIT], True),  # the container within the pod's set
        (3, "refuses", "spread", [], True),  # the container alone, which is only a comparison
        (1, "guesses", "spread", [], False),
        (2, "guesses", "spread", [], False),
    ],
)
def test_a_pod_of_two_containers_takes_three_bindings(nth, instead, strategy, fallbacks, optimal):
    made = decide(*with_binder(Moody(nth, instead), *TWO))
    assert (made.strategy, causes(made), made.optimal) == (strategy, fallbacks, optimal)


@pytest.mark.parametrize("others", [(), (container("b"),)])
def test_a_pod_with_one_device_container_takes_one(others):
    binder = Moody(0, "")
    decide(*with_binder(binder, TWO[0], *others))
    assert len(binder.calls) == 1


@pytest.mark.parametrize(("nics", "expected"), [(1, {"spread"}), (0, set())])
def test_a_third_party_stage_runs_only_for_a_pod_that_wants_its_resource(nics, expected):
    config = "nics: {pools: {strategy: spread}}"
    arguments = with_binder(None, container(gpus=1, nics=nics), config=config)
    assert third_party_strategies(*arguments) == expected


def test_a_container_of_which_nothing_is_known_gets_its_resources_strategy():
    request, *rest = with_binder(Moody(0, ""), container(gpus=1))
    unknown = structs.replace(request, container=Container(wants={GPU: 1}))
    assert third_party_strategies(unknown, *rest) == {"spread"}
    assert decide(unknown, *rest).strategy == "spread"


def test_an_answer_is_filled_up_with_ids_that_we_have_withdrawn():
    assert decision(available=frozenset({"GPU3", "gone"})).answer == ("GPU3", "gone")


def test_the_pods_plan_takes_the_asked_resource_from_what_is_available_alone():
    available = "GPU5", "GPU6", "GPU7"
    made = decide(*call("version: 1", *TWO, available=frozenset(available)))
    assert made.steps[0].candidates == available  # the steps are those of the pod's plan


def test_an_init_containers_devices_are_foreseen_to_be_reused_if_they_are_enough():
    containers = container("a", Role.INIT, nics=2), container("b", gpus=1, nics=1)
    held = {"a": {NIC: frozenset({"mlx5_4", "mlx5_9"})}}
    assert decide(*call("version: 1", *containers, held=held)).plan[NIC][0] in held["a"][NIC]


def test_a_filter_that_is_skipped_for_the_pods_set_is_reported_as_its_steps_show():
    config = (
        "{strategy: s, strategies: {s: {filters: [{name: numa-nodes, options: {nodes: [0]}}]}}}"
    )
    made = decide(*call(config, container("a", gpus=3), container("b", gpus=3)))
    assert (any(step.skipped for step in made.steps), causes(made)) == (True, [Cause.NO_FIT])
