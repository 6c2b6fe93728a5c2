import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from devplugin.config import Config
from devplugin.model import Candidate, Demand, Distance, Gpu, Machine, Nic, Request
from devplugin.model.quality import Quality, leftovers
from devplugin.strategy.binders import TopologyBinder
from devplugin.strategy.pipeline import bind, prepare
from devplugin.strategy.registry import Strategies
from devplugin.strategy.search.problem import search_limits
from devplugin.topology.builtin import MACHINES
from tests.support.machines import (
    GPU,
    NIC,
    by_name,
    granted,
    random_machine,
    random_request,
    request,
    with_one_wrong_cell,
    with_vfs,
)


def every_set(asked):
    choices = [
        [
            {c.id for c in chosen}
            for chosen in itertools.combinations(demand.candidates, demand.units)
            if sum(c.must_include for c in chosen) == sum(c.must_include for c in demand.candidates)
        ]
        for demand in asked.demands
    ]
    return [set().union(*parts) for parts in itertools.product(*choices)]


def brute_force(asked):
    machine, sets = asked.machine, every_set(asked)
    ranks = [Quality.of(machine, chosen, asked.rails).rank for chosen in sets]
    top = max(ranks)
    return max(
        (chosen for chosen, rank in zip(sets, ranks, strict=True) if rank == top),
        key=lambda s: (leftovers(machine, asked.idle - s), [d in s for d in machine.devices]),
    )


@pytest.mark.parametrize("is_tree", [True, False])
def test_equals_brute_force_with_any_rails(is_tree):
    rng, mattered = random.Random(1), 0
    for _ in range(80):
        machine = random_machine(rng, rng.randint(1, 6), rng.randint(0, 4))
        machine = machine if is_tree else with_one_wrong_cell(rng, machine)
        plain = random_request(rng, machine)
        asked = replace(plain, rails=frozenset(d for d in machine.devices if rng.random() < 0.5))
        got = granted(bind(asked, TopologyBinder()))
        assert got == brute_force(asked)
        mattered += got != brute_force(plain)
    assert mattered > 10


@pytest.mark.parametrize("seed", range(8))
def test_equals_brute_force_on_random_machines(seed):
    rng = random.Random(seed)
    for _ in range(40):
        machine = random_machine(rng, rng.randint(0, 8), rng.randint(0, 6))
        asked = random_request(rng, machine)
        placement = bind(asked, TopologyBinder())
        assert granted(placement) == brute_force(asked)
        assert placement.optimal


@pytest.mark.parametrize(
    "name", ["hgx-h100", "dgx-a100", "dgx-1", "gb200", "gb300", "pcie-bridged"]
)
def test_equals_brute_force_on_built_in_machines(name):
    rng, machine = random.Random(1), MACHINES[name]()
    for _ in range(15):
        asked = request(machine, rng.randint(1, 3), 2, busy=rng.sample(list(machine.devices), 1))
        assert granted(bind(asked, TopologyBinder())) == brute_force(asked)


@pytest.mark.parametrize("seed", range(4))
def test_equals_brute_force_with_several_nics_for_each_gpu(seed):
    rng = random.Random(seed)
    for _ in range(25):
        machine = random_machine(rng, rng.randint(2, 4), 9)
        busy = rng.sample(list(machine.devices), 1)
        asked = request(
            machine, rng.randint(1, len(machine.gpus) - 1), rng.randint(3, 7), busy=busy
        )
        placement = bind(asked, TopologyBinder())
        assert (granted(placement), placement.optimal) == (brute_force(asked), True)


def test_equals_brute_force_among_vfs():
    rng = random.Random(1)
    for _ in range(60):
        machine = with_vfs(random_machine(rng, 3, 3), 2, keep_pfs=rng.random() < 0.3)
        asked = random_request(rng, machine)
        placement = bind(asked, TopologyBinder())
        assert (granted(placement), placement.optimal) == (brute_force(asked), True)


@pytest.mark.parametrize("nearly_a_tree", [False, True])
def test_equals_brute_force_where_distances_are_no_tree(nearly_a_tree):
    rng = random.Random(1)
    for _ in range(150):
        machine = random_machine(rng, 5, 4, tree=nearly_a_tree)
        asked = random_request(rng, with_one_wrong_cell(rng, machine))
        placement = bind(asked, TopologyBinder())
        assert (granted(placement), placement.optimal) == (brute_force(asked), True)


def test_claims_no_proof_where_one_gpu_could_be_taken_twice():
    machine = MACHINES["gb200"]()
    instances = tuple(Candidate(id=f"{g.id}:{n}", device=g) for g in machine.gpus for n in (0, 1))

    def is_proven(units):
        demand = Demand(resource=GPU, units=units, candidates=instances)
        return bind(Request(machine=machine, demands=(demand,)), TopologyBinder()).optimal

    assert (is_proven(1), is_proven(2)) == (True, False)


P5 = by_name(MACHINES["aws-p5"]())


def own_nics(gpu):
    return [nic.id for nic in P5.nics if P5.distance(gpu, nic.id) == Distance.PIX]


def test_a_gpu_gets_its_own_four_nics_and_not_those_of_a_busy_neighbour():
    assert granted(bind(request(P5, 1, 4, busy=["GPU0"]), TopologyBinder())) == {
        "GPU1",
        *own_nics("GPU1"),
    }


def test_nics_are_dealt_evenly_over_the_gpus():
    got = granted(bind(request(P5, 2, 4), TopologyBinder()))
    assert got == {"GPU0", "GPU1", *own_nics("GPU0")[:2], *own_nics("GPU1")[:2]}


def test_free_gpus_keep_all_their_near_nics():
    assert granted(bind(request(P5, 0, 3, busy=["GPU5"]), TopologyBinder())) < {*own_nics("GPU5")}
    assert granted(bind(request(P5, 1, busy=own_nics("GPU6")[:1]), TopologyBinder())) == {"GPU6"}


@pytest.mark.parametrize(("nics", "per_pf"), [(2, [1, 1]), (4, [1] * 4), (8, [2] * 4)])
def test_vfs_come_from_different_pfs_before_a_second_comes_from_one(nics, per_pf):
    machine = with_vfs(MACHINES["dgx-1"](), 4)
    got = bind(request(machine, 2, nics), TopologyBinder()).grants[NIC]
    assert list(Counter(machine.devices[vf].physical_function for vf in got).values()) == per_pf


def test_a_pod_gets_a_vf_of_the_pf_with_the_most_left():
    machine = with_vfs(by_name(MACHINES["pcie-bridged"]()), 2)
    got = granted(bind(request(machine, 1, 1, busy=["mlx5_0v0"], must=["GPU2"]), TopologyBinder()))
    assert got == {"GPU2", "mlx5_1v0"}


def test_claims_no_proof_on_a_large_machine_that_is_no_tree():
    machine = random_machine(random.Random(1), 12, 12, tree=False)
    assert not bind(request(machine, 6, 6), TopologyBinder()).optimal


def test_plans_several_nic_resources_together():
    rng = random.Random(2)
    for _ in range(60):
        machine = random_machine(rng, 5, 6)
        asked = request(machine, rng.randint(1, 4), 1)
        gpus, nics = asked.demands
        pools = [
            Demand(
                resource=f"rdma/{n}", units=rng.randint(1, 2), candidates=nics.candidates[n:][:3]
            )
            for n in (0, 3)
        ]
        asked = replace(asked, demands=(gpus, *pools))
        assert granted(bind(asked, TopologyBinder())) == brute_force(asked)


def test_ignores_the_order_of_its_input():
    rng = random.Random(3)
    strategies = {resource: [Strategies(Config())["topology"]] for resource in (GPU, NIC)}
    for _ in range(100):
        asked = random_request(rng, random_machine(rng, 8, 8))
        demands = [
            replace(demand, candidates=tuple(rng.sample(demand.candidates, len(demand.candidates))))
            for demand in reversed(asked.demands)
        ]
        shuffled, _ = prepare(replace(asked, demands=tuple(demands)), strategies)
        assert bind(shuffled, TopologyBinder()) == bind(asked, TopologyBinder())


def test_the_second_call_completes_the_plan_of_the_first():
    rng = random.Random(4)
    for _ in range(100):
        machine = random_machine(rng, 8, 8)
        sizes = rng.randint(1, 7), rng.randint(1, 7)
        plan = bind(request(machine, *sizes), TopologyBinder())
        for first in GPU, NIC:
            assert bind(request(machine, *sizes, must=plan.grants[first]), TopologyBinder()) == plan


@search_limits(steps=0)
def test_out_of_steps_it_still_pairs_gpus_with_free_nics_and_claims_no_proof():
    machine = by_name(MACHINES["hgx-h100"]())
    placement = bind(request(machine, 2, 2, busy=["mlx5_0", "mlx5_2"]), TopologyBinder())
    assert Quality.of(machine, granted(placement)).gpudirect_pairs == 2
    assert not placement.optimal
    rng = random.Random(5)
    for _ in range(100):  # `bind` raises on an invalid answer
        bind(random_request(rng, random_machine(rng, 8, 8)), TopologyBinder())


@pytest.mark.parametrize("sizes", sorted(set(itertools.permutations([1, 1, 1, 1, 2, 2]))))
def test_single_gpu_pods_leave_the_bridged_pairs_whole(sizes):
    machine, busy = MACHINES["pcie-bridged"](), set()
    for size in sizes:
        got = granted(bind(request(machine, size, busy=busy), TopologyBinder()))
        assert Quality.of(machine, got).nvlink_pairs == size - 1
        busy |= got


def test_extra_nics_on_one_switch_displace_no_other_gpus_nic():
    def behind(switch):
        return {"pci_bridges": ("pci0000:00", f"port{switch}", "up", "down"), "numa_node": 0}

    machine = Machine.build(
        [Gpu(id=f"GPU{n}", name=f"GPU{n}", index=n, **behind(n)) for n in range(4)],
        [Nic(id=f"n{n}", name=f"n{n}", **behind(max(0, n - 2))) for n in range(6)],
    )
    assert set(bind(request(machine, 4, 4), TopologyBinder()).grants[NIC]) == {
        "n0",
        "n3",
        "n4",
        "n5",
    }


def test_shared_devices_go_by_the_sorters_before_the_leftovers():
    machine = by_name(MACHINES["pcie-bridged"]())
    shared = [Candidate(id=g, device=machine.devices[g], free=2, total=4) for g in ("GPU0", "GPU1")]

    def place(units):
        demand = Demand(resource=GPU, units=units, candidates=tuple(shared))
        asked = Request(machine=machine, demands=(demand,), idle=frozenset({"GPU2"}))
        return bind(asked, TopologyBinder()).grants[GPU]

    assert place(1) == {"GPU0": 1}  # though it breaks up the pair 0-2
    assert place(3) == {"GPU0": 2, "GPU1": 1}


def test_the_order_of_shared_gpus_counts_before_that_of_shared_nics():
    machine = by_name(MACHINES["hgx-h100"]())

    def demand(resource, *ids):
        shares = (Candidate(id=id, device=machine.devices[id], free=2, total=2) for id in ids)
        return Demand(resource=resource, units=1, candidates=tuple(shares))

    demands = demand(GPU, "GPU0", "GPU1"), demand(NIC, "mlx5_1", "mlx5_2", "mlx5_0")
    assert granted(bind(Request(machine=machine, demands=demands), TopologyBinder())) == {
        "GPU0",
        "mlx5_0",
    }


def test_the_clock_ends_a_long_search_that_has_steps_left():
    dgx = MACHINES["dgx-2"]()
    machine = Machine.build(dgx.gpus, dgx.nics, nvlinks=lambda a, b: int(b.index - a.index == 8))
    asked = request(machine, 7, 4)
    assert bind(asked, TopologyBinder()).optimal
    with search_limits(seconds=-1):
        assert not bind(asked, TopologyBinder()).optimal
