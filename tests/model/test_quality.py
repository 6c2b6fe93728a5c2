import itertools
import math
import random

from devplugin.model import Distance
from devplugin.model.quality import Quality
from tests.support.machines import random_machine


def most_dealt(machine, share):
    """Tries every way to give each NIC to a near GPU, or to none."""
    takers = [
        [None, *(g.id for g in machine.gpus if machine.distance(g.id, nic.id) <= Distance.PXB)]
        for nic in machine.nics
    ]
    return max(
        sum(min(share, deal.count(gpu.id)) for gpu in machine.gpus)
        for deal in itertools.product(*takers)
    )


def test_the_matchings_equal_the_best_of_all_deals():
    rng = random.Random(1)
    for _ in range(150):
        machine = random_machine(rng, rng.randint(1, 4), rng.randint(1, 7), tree=False)
        quality = Quality.of(machine, machine.devices)
        share = math.ceil(len(machine.nics) / len(machine.gpus))
        assert quality.gpudirect_pairs == most_dealt(machine, 1)
        assert quality.evenly_near_nics == most_dealt(machine, share)
        assert quality.near_nics == most_dealt(machine, len(machine.nics))
