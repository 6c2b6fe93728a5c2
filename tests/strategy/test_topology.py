import itertools
import random
from dataclasses import replace

import pytest

from devplugin.config import Config
from devplugin.formats.builtin import MACHINES
from devplugin.model import Candidate, Demand, Gpu, Machine, Nic, Request
from devplugin.model.quality import Quality, leftovers
from devplugin.strategy.binders.topology import Topology
from devplugin.strategy.pipeline import bind, prepare
from devplugin.strategy.registry import Strategies
from devplugin.strategy.search import budget
from tests.support.machines import (
    GPU,
    NIC,
    by_name,
    granted,
    random_machine,
    random_request,
    request,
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
    ranks = [Quality.of(machine, chosen).rank for chosen in sets]
    top = max(ranks)
    return max(
        (chosen for chosen, rank in zip(sets, ranks, strict=True) if rank == top),
        key=lambda s: (leftovers(machine, asked.idle - s), [d in s for d in machine.devices]),
    )


@pytest.mark.parametrize("seed", range(8))
def test_equals_brute_force_on_random_machines(seed):
    rng = random.Random(seed)
    for _ in range(40):
        machine = random_machine(rng, rng.randint(0, 8), rng.randint(0, 6))
        asked = random_request(rng, machine)
        placement = bind(asked, Topology())
        assert granted(placement) == brute_force(asked)
        assert placement.optimal


@pytest.mark.parametrize("name", ["hgx-h100", "dgx-a100", "dgx-1", "gb200", "pcie-bridged"])
def test_equals_brute_force_on_built_in_machines(name):
    rng, machine = random.Random(1), MACHINES[name]()
    for _ in range(15):
        asked = request(machine, rng.randint(1, 3), 2, busy=rng.sample(list(machine.devices), 1))
        assert granted(bind(asked, Topology())) == brute_force(asked)


def test_finds_the_best_quality_where_distances_are_no_tree():
    rng = random.Random(1)
    for _ in range(60):
        machine = random_machine(rng, 5, 4, tree=False)
        asked = random_request(rng, machine)
        placement = bind(asked, Topology())
        best = max(Quality.of(machine, chosen).rank for chosen in every_set(asked))
        assert Quality.of(machine, granted(placement)).rank == best
        assert placement.optimal


def test_claims_no_proof_on_a_large_machine_that_is_no_tree():
    machine = random_machine(random.Random(1), 12, 12, tree=False)
    assert not bind(request(machine, 6, 6), Topology()).optimal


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
        assert granted(bind(asked, Topology())) == brute_force(asked)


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
        assert bind(shuffled, Topology()) == bind(asked, Topology())


def test_the_second_call_completes_the_plan_of_the_first():
    rng = random.Random(4)
    for _ in range(100):
        machine = random_machine(rng, 8, 8)
        sizes = rng.randint(1, 7), rng.randint(1, 7)
        plan = bind(request(machine, *sizes), Topology())
        for first in GPU, NIC:
            assert bind(request(machine, *sizes, must=plan.grants[first]), Topology()) == plan


def test_out_of_steps_it_still_pairs_gpus_with_free_nics_and_claims_no_proof(monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 0)
    monkeypatch.setattr(budget, "_STEPS_BETWEEN_LOOKS", 0)
    machine = by_name(MACHINES["hgx-h100"]())
    placement = bind(request(machine, 2, 2, busy=["mlx5_0", "mlx5_2"]), Topology())
    assert Quality.of(machine, granted(placement)).gpudirect_pairs == 2
    assert not placement.optimal
    rng = random.Random(5)
    for _ in range(100):  # `bind` raises on an invalid answer
        bind(random_request(rng, random_machine(rng, 8, 8)), Topology())


@pytest.mark.parametrize("sizes", sorted(set(itertools.permutations([1, 1, 1, 1, 2, 2]))))
def test_single_gpu_pods_leave_the_bridged_pairs_whole(sizes):
    machine, busy = MACHINES["pcie-bridged"](), set()
    for size in sizes:
        got = granted(bind(request(machine, size, busy=busy), Topology()))
        assert Quality.of(machine, got).nvlink_pairs == size - 1
        busy |= got


def test_extra_nics_on_one_switch_displace_no_other_gpus_nic():
    def behind(switch):
        return {"pci_bridges": ("pci0000:00", f"port{switch}", "up", "down"), "numa_node": 0}

    machine = Machine.build(
        [Gpu(id=f"GPU{n}", name=f"GPU{n}", index=n, **behind(n)) for n in range(4)],
        [Nic(id=f"n{n}", name=f"n{n}", **behind(max(0, n - 2))) for n in range(6)],
    )
    assert set(bind(request(machine, 4, 4), Topology()).grants[NIC]) == {"n0", "n3", "n4", "n5"}


def test_shared_devices_go_by_the_sorters_before_the_leftovers():
    machine = by_name(MACHINES["pcie-bridged"]())
    shared = [Candidate(id=g, device=machine.devices[g], free=2, total=4) for g in ("GPU0", "GPU1")]

    def place(units):
        demand = Demand(resource=GPU, units=units, candidates=tuple(shared))
        asked = Request(machine=machine, demands=(demand,), idle=frozenset({"GPU2"}))
        return bind(asked, Topology()).grants[GPU]

    assert place(1) == {"GPU0": 1}  # though it breaks up the pair 0-2
    assert place(3) == {"GPU0": 2, "GPU1": 1}
