"""`affinity`: the fewest groups, from the loosest level to the tightest; then the best fit."""

from dataclasses import dataclass
from functools import lru_cache, partial

from devplugin.model import Device, Machine, Placement, Request
from devplugin.strategy.search import search
from devplugin.strategy.search.objective import Objective, Scale, Tally, Term, pairs


@dataclass(frozen=True)
class Affinity:
    def bind(self, request: Request) -> Placement:
        return search(request, _objective)


@lru_cache(maxsize=16)
def _objective(machine: Machine, width: int) -> Objective:
    levels = machine.levels[::-1]
    scale = Scale(width, pod=len(levels), leftovers=len(levels))

    def group(touched: int, fit: int, tally: Tally) -> int:
        # Counting the pairs left together empties a started group before it opens a whole one.
        together = pairs(tally.gpus_left + tally.nics_left)
        return together * fit - bool(tally.gpus + tally.nics) * touched

    terms, alone = [], dict.fromkeys(machine.devices, 0)
    for level, touched, fit in zip(levels, scale.pod, scale.leftovers, strict=True):
        terms += [Term(members, partial(group, touched, fit)) for members in level.groups]
        for device in alone.keys() - frozenset().union(*level.groups):
            alone[device] -= touched  # a device in no group is a group of its own

    def gain(device: Device, idle: int) -> int:
        return alone[device.id]

    return Objective(machine, scale, terms, gain=gain)
