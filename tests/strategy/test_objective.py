"""Each criterion of the default objective, in a case that no other criterion decides alike."""

import pytest

from devplugin.model import Distance, Gpu, LinkLayer, Machine, Nic, Port
from devplugin.strategy.binders import TopologyBinder
from devplugin.strategy.pipeline import bind
from tests.strategy.test_topology import brute_force
from tests.support.machines import granted, request

TIERS = Distance.SYS, Distance.NODE, Distance.PHB, Distance.PXB


def machine(gpus, nics="", *, nvlinks=None, slow="", ethernet="", one_pf=""):
    """GPUs A, B, ... and NICs a, b, ..., each at a place of four digits.

    The digits are its NUMA node, its host bridge, its upper switch and its lower switch.
    """
    places = dict(zip("ABCDEF", gpus.split(), strict=False))
    places |= zip("abcdef", nics.split(), strict=False)

    def distance(a, b):
        digits = zip(TIERS, places[a.id], places[b.id], strict=True)
        return next((tier for tier, ours, theirs in digits if ours != theirs), Distance.PIX)

    def nic(name):
        layer = LinkLayer.ETHERNET if name in ethernet else LinkLayer.INFINIBAND
        port = Port(number=1, link_layer=layer, rate_gbps=100 if name in slow else 400)
        pf = "0000:01:00.0" if name in one_pf else None
        return Nic(id=name, name=name, ports=(port,), physical_function=pf)

    return Machine.build(
        [Gpu(id=g, name=g, index=0, numa_node=int(places[g][0])) for g in places if g.isupper()],
        [nic(name) for name in places if name.islower()],
        distance=distance,
        nvlinks=lambda a, b: (nvlinks or {}).get(a.id + b.id, 0),
    )


CASES = {
    "most NVLink pairs": (
        machine("0000 0001 0101 1101", nvlinks={"AB": 1, "AC": 4, "BC": 1, "CD": 4}),
        "ABC",
    ),
    "most NVLinks": (machine("0001 0101 1101", nvlinks={"AB": 1, "AC": 4}), "AC"),
    "fewest link layers": (machine("", "0000 1010 1100", ethernet="a"), "bc"),
    "fewest NICs of one PF": (machine("", "0000 0000 1000", one_pf="ab"), "ac"),
    "most GPUDirect pairs": (machine("0100 0110 0110", "0100"), "ABa"),
    "most same-NUMA pairs": (machine("0000 0000 1000", "1100"), "ACa"),
    "fewest NUMA nodes": (machine("0100 1100 2000 2100", nvlinks={"BD": 1, "CD": 1}), "CD"),
    "least distance between GPUs": (machine("0000 0001 0001"), "BC"),
    "NICs spread evenly over near GPUs": (
        machine("0001 0010", "0001 0001 0001 0010 0010"),
        "ABabde",
    ),
    "most near NICs": (machine("0000 0101", "0000 0001 0001 0110", slow="a"), "ABab"),
    "most same-NUMA NICs": (machine("1000", "0000 0000 1000 1100"), "Acd"),
    "most GPUs with a near NIC": (machine("0000 0010 1000 1001", "0000 1002"), "ABCDb"),
    "least distance to the nearest NICs": (machine("0001", "0000 0001"), "Ab"),
    "greatest rate": (machine("", "0000 0000", slow="a"), "b"),
    "leaves most NVLink pairs": (
        machine(
            "0011 0100 0110 0110 2110",
            nvlinks={"AC": 4, "AE": 4, "BD": 1, "BE": 4, "CD": 4, "CE": 4, "DE": 1},
        ),
        "AC",
    ),
    "leaves most NVLinks": (machine("0000 0100 0100", nvlinks={"AC": 4, "BC": 1}), "B"),
    "leaves most GPUDirect pairs": (machine("0001 0100 0101", "0001 0100"), "B"),
    "leaves most same-NUMA pairs": (machine("0101", "0001 1100"), "b"),
    "leaves free GPUs their near NICs": (machine("0000", "0000 0000 0011"), "c"),
    "leaves close GPUs together": (machine("0000 0010 0110"), "C"),
    "leaves NICs of different PFs": (machine("", "0000 0000 0000", one_pf="bc"), "b"),
}


@pytest.mark.parametrize("criterion", CASES)
def test_the_criterion_decides_in_the_search_and_in_the_ranking(criterion):
    host, winner = CASES[criterion]
    asked = request(host, sum(map(str.isupper, winner)), sum(map(str.islower, winner)))
    assert granted(bind(asked, TopologyBinder())) == brute_force(asked) == set(winner)
