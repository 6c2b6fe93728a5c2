"""The NUMA nodes that a kubelet's topology manager would confine a request to.

For each resource it prefers the sets of nodes that have enough free, and are no larger than an idle
machine would need. A request is aligned if one set is preferred for every resource, and of several
it takes the lowest. `restricted` admits only an aligned request, and `single-numa-node` only one
that is aligned on one node. The CPU and memory managers can add to that, unseen here.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping

from devplugin.model import Grants, NoFit
from devplugin.resources import AdvertisedResource, Resources

Hint = frozenset[int | None] | None
_MOST_SETS = 1000  # a kubelet takes at most 8 NUMA nodes, unless it is told otherwise


def hint(
    policy: str, resources: Resources, wants: Mapping[str, int], free: Grants, reusable: Grants
) -> Hint | NoFit:
    sizes = {r: _per_node(o, o.entries) for r, o in resources.placeable.items() if r in wants}
    sizes = {resource: counts for resource, counts in sizes.items() if counts}
    if policy == "none" or not sizes:
        return None
    nodes = sorted({node for counts in sizes.values() for node in counts})
    widths = {_fewest(counts, wants[resource]) for resource, counts in sizes.items()}
    width = min(widths)
    possible = len(widths) == 1 and (width == 1 or policy != "single-numa-node")
    if possible and math.comb(len(nodes), width) > _MOST_SETS:
        return None
    spare, reused = (
        {r: _per_node(resources.placeable[r], ids.get(r, ())) for r in sizes}
        for ids in (free, reusable)
    )
    sets = itertools.combinations(nodes, width) if possible else iter(())
    for chosen in sorted(sets, key=lambda each: each[::-1]):
        if all(
            reused[r].keys() <= set(chosen)
            and sum(spare[r][node] + reused[r][node] for node in chosen) >= wants[r]
            for r in sizes
        ):
            return frozenset(chosen)
    if policy == "best-effort":
        return None
    return NoFit(reason=f"the topology manager ({policy}) would reject the pod")


def _per_node(advertised: AdvertisedResource, ids: Iterable[str]) -> Counter[int]:
    return Counter(node for i in ids if (node := advertised.entries[i].numa_node) is not None)


def _fewest(counts: Counter[int], units: int) -> int:
    totals = itertools.accumulate(sorted(counts.values(), reverse=True))
    return 1 + sum(total < units for total in totals)
