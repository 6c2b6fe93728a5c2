"""`spread`: GPUs as far apart as can be, for work that is bound by bandwidth to the host.

In order: fewest GPU pairs under one PCIe switch, then on one NUMA node; NICs matched to the GPUs
at PXB, then at NODE; fewest pairs with other pods' GPUs, by switch and then by NUMA node.
"""

from dataclasses import dataclass
from functools import lru_cache, partial

from devplugin.model import Distance, Machine, Placement, Request
from devplugin.strategy.binders.groups import gpus_by_numa_node, is_tree, within
from devplugin.strategy.search import search
from devplugin.strategy.search.objective import Objective, Scale, Tally, Term, pairs


@dataclass(frozen=True)
class Spread:
    def bind(self, request: Request) -> Placement:
        return search(request, _objective)


@lru_cache(maxsize=16)
def _objective(machine: Machine, width: int) -> Objective:
    scale = Scale(width, pod=6, leftovers=0)
    own_switch, own_node, gpudirect, same_numa, busy_switch, busy_node = scale.pod

    def apart(own: int, busy: int, size: int, tally: Tally) -> int:
        others = size - tally.gpus - tally.gpus_left
        return -pairs(tally.gpus) * own - tally.gpus * others * busy

    def matched(unit: int, tally: Tally) -> int:
        return min(tally.gpus, tally.nics) * unit

    gpus = {gpu.id for gpu in machine.gpus}
    groups = {limit: within(machine, limit) for limit in (Distance.PXB, Distance.NODE)}
    terms = [Term(group, partial(matched, same_numa)) for group in groups[Distance.NODE]]
    for switch in groups[Distance.PXB]:
        terms.append(Term(switch, partial(matched, gpudirect)))
        terms.append(Term(switch, partial(apart, own_switch, busy_switch, len(switch & gpus))))
    for node in gpus_by_numa_node(machine):
        terms.append(Term(node, partial(apart, own_node, busy_node, len(node))))
    return Objective(machine, scale, terms, approximate=not is_tree(machine, groups))
