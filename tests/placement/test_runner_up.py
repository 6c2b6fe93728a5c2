import random

from devplugin.config import Config
from devplugin.model import Snapshot
from devplugin.model.quality import Quality, leftovers
from devplugin.placement import Assessor, decide
from devplugin.placement.explanation import rivals, runner_up
from devplugin.placement.request import first_request, free_ids
from devplugin.resources import build_resources
from devplugin.strategy.registry import Strategies
from tests.strategy.test_topology import every_set
from tests.support.machines import GPU, NIC, random_machine, request


def test_the_runner_up_is_the_second_of_all_sets():
    rng, strategies = random.Random(1), Strategies(Config())
    for _ in range(60):
        machine, wants = random_machine(rng, 5, 4), {GPU: rng.randint(1, 5), NIC: rng.randint(1, 4)}
        resources = build_resources(Snapshot(machine=machine), Config())
        decision = decide(first_request(wants, free_ids(resources)), resources, strategies)
        holds = {resource: frozenset(ids) for resource, ids in decision.plan.items()}
        outcome = Assessor(resources, strategies).outcome(
            decision.request.container, holds, [decision]
        )

        def standing(chosen, machine=machine):
            left, order = machine.devices.keys() - chosen, [d in chosen for d in machine.devices]
            return Quality.of(machine, chosen).rank, leftovers(machine, left), order

        ranked = sorted(every_set(request(machine, *wants.values())), key=standing, reverse=True)
        second = runner_up(outcome, rivals(outcome))
        found = [{name for names in second.devices.values() for name in names}] if second else []
        assert found == ranked[1:2]
