from dataclasses import dataclass

import pytest

from devplugin.config import Pipeline, Stage
from devplugin.model import Candidate, Demand, NoFit, Placement, Request
from devplugin.strategy.pipeline import Nonsense, bind, prepare
from devplugin.strategy.registry import compose
from devplugin.topology.builtin import MACHINES
from tests.support.machines import GPU, by_name, request

MACHINE = by_name(MACHINES["gb200"]())


@dataclass
class Answering:
    answer: object

    def bind(self, request):
        return self.answer


def shared(units, *, must=(), undivided=False):
    """A request among GPU0, GPU1 and GPU2, which have 2, 3 and 4 units free."""
    candidates = tuple(
        Candidate(id=gpu.id, device=gpu, free=2 + n, total=4, must_include=int(gpu.id in must))
        for n, gpu in enumerate(MACHINE.gpus[:3])
    )
    demand = Demand(resource=GPU, units=units, candidates=candidates, undivided=undivided)
    return Request(machine=MACHINE, demands=(demand,))


@pytest.mark.parametrize(
    ("asked", "units", "complaint"),
    [
        (shared(1), {"GPU3": 1}, "did not offer"),
        (shared(3), {"GPU0": 3}, "3 units of GPU0"),
        (shared(1), {"GPU0": 1.0}, "1.0 units of GPU0"),
        (shared(1, must=["GPU1"]), {"GPU0": 1}, "0 units of GPU1"),
        (shared(2, undivided=True), {"GPU0": 1, "GPU1": 1}, "divided"),
        (shared(2), {"GPU0": 1}, "not 2"),
    ],
)
def test_a_placement_that_does_not_meet_the_request_is_refused(asked, units, complaint):
    with pytest.raises(Nonsense, match=complaint):
        bind(asked, Answering(Placement(grants={GPU: units})))


def test_a_binder_may_refuse_but_must_answer():
    assert bind(shared(1), Answering(NoFit(reason="no"))) == NoFit(reason="no")
    with pytest.raises(Nonsense, match="NoneType"):
        bind(shared(1), Answering(None))


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (shared(10), "9 left"),
        (shared(5, undivided=True), "4 left on one device"),
        (shared(3, must=["GPU0"], undivided=True), "2 left on one device"),
        (shared(2, must=["GPU0", "GPU1"], undivided=True), "0 left on one device"),
    ],
)
def test_a_request_that_cannot_be_met_never_reaches_the_binder(asked, reason):
    assert bind(asked, Answering(None)).reason.endswith(reason)


def test_of_two_filters_that_exclude_each_other_the_last_strategys_holds():
    def on_node(number):
        stage = Stage(name="numa-nodes", options={"nodes": [number]})
        return compose("s", Pipeline(filters=(stage,)))

    prepared, _ = prepare(request(MACHINE, 1), {GPU: [on_node(0), on_node(1)]})
    assert [c.id for c in prepared.demands[0].candidates] == ["GPU2", "GPU3"]
