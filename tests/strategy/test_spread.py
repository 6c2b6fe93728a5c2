import random

import pytest

from devplugin.model.quality import Quality
from devplugin.strategy.binders import SpreadBinder
from devplugin.strategy.pipeline import bind
from devplugin.topology.builtin import MACHINES
from tests.strategy.test_objective import machine
from tests.support.machines import by_name, granted, random_machine, request

DGX_1 = by_name(MACHINES["dgx-1"]())


def test_takes_one_gpu_from_each_switch_with_its_nic():
    got = granted(bind(request(DGX_1, 4, 4), SpreadBinder()))
    assert got >= {"GPU0", "GPU2", "GPU4", "GPU6"}
    assert Quality.of(DGX_1, got).gpudirect_pairs == 4


def test_takes_two_gpus_from_two_numa_nodes():
    assert Quality.of(DGX_1, granted(bind(request(DGX_1, 2), SpreadBinder()))).numa_nodes == 2


def test_keeps_away_from_other_pods():
    assert granted(bind(request(DGX_1, 1, busy=["GPU0", "GPU1", "GPU4"]), SpreadBinder())) == {
        "GPU6"
    }


@pytest.mark.parametrize(
    ("host", "winner"),
    [
        pytest.param(machine("0000 0000 0010"), "AC", id="a switch each"),
        pytest.param(machine("0000", "0010 0000"), "Ab", id="a NIC on the switch"),
        pytest.param(machine("0000", "1000 0100"), "Ab", id="a NIC on the NUMA node"),
    ],
)
def test_a_criterion_decides_against_the_pci_order(host, winner):
    asked = request(host, sum(map(str.isupper, winner)), sum(map(str.islower, winner)))
    assert granted(bind(asked, SpreadBinder())) == set(winner)


def test_claims_no_proof_where_distances_are_no_tree():
    tangled = random_machine(random.Random(1), 4, 4, tree=False)
    assert not bind(request(tangled, 2, 2), SpreadBinder()).optimal
