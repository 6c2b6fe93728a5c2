"""What a kubelet and its plugin would make of a whole pod."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from devplugin.model import Container, NoFit, PodSpec, Role, TopologyManager
from devplugin.placement.candidates import CountedRequest, Counts, foreseen
from devplugin.placement.planner import Strategies, plan
from devplugin.placement.request import NumaHint
from devplugin.resources import AdvertisedResource, Resources

_MOST_SETS = 1000  # a kubelet takes at most 8 NUMA nodes, unless it is told otherwise


class Forecast(NamedTuple):
    """A node once it has admitted a pod."""

    held: Mapping[str, Counts]
    """By the container's name."""
    free: Counts


def forecast(
    spec: PodSpec,
    resources: Resources,
    strategies: Strategies,
    manager: TopologyManager,
    free: Counts,
) -> Forecast | NoFit:
    """Admits the pod's containers in turn, or says why the node would fail the pod."""
    held: dict[str, Counts] = {}
    hint: NumaHint | NoFit = None
    free = dict(free)
    reusable, siblings = ({r: Counter[str]() for r in resources.placeable} for _ in range(2))
    for each in spec.containers:
        wants = {r: each.wants[r] for r in resources.placeable if r in each.wants}
        if not wants:
            continue
        for resource, size in wants.items():
            if free[resource].total() + reusable[resource].total() < size:
                return NoFit(reason=f"too little {resource} is free")
            if why := resources.placeable[resource].size_refusal(size):
                return NoFit(reason=why)
        container = Container.of(spec, each, {})
        if manager.scope == "container":
            hint = _numa_hint(manager.policy, resources, wants, free, reusable)
        elif not held:
            hint = _numa_hint(manager.policy, resources, container.pod_wants, free, reusable)
        if isinstance(hint, NoFit):
            return hint
        # The container's first GetPreferredAllocation. Its later calls complete the same plan.
        first, size = next(iter(wants.items()))
        asked = foreseen(resources.placeable[first], size, free[first], reusable[first], hint)
        request = CountedRequest(
            container=container,
            resource=first,
            known={first: asked},
            free=free,
            reusable=reusable,
            siblings=siblings,
            numa_hint=hint,
        )
        if not (granted := plan(request, resources, strategies).units):
            return NoFit(reason=_why_unplaced([resources.placeable[r] for r in wants]))
        held[each.name] = granted
        for resource, units in granted.items():
            free[resource] = free[resource] - (units - reusable[resource])
            if each.role is Role.INIT:
                reusable[resource] |= units
            else:
                reusable[resource] -= units
                siblings[resource] += units
    return Forecast(held, free)


def _why_unplaced(wanted: list[AdvertisedResource]) -> str:
    """Names no GPU, so that the scheduler counts such nodes together."""
    reasons = [f"no single GPU has room for its {a.resource}" for a in wanted if a.undivided]
    reasons += [f"too few GPUs have a free {a.resource}" for a in wanted if a.distinct]
    return ", or ".join(reasons) or "its devices cannot be placed"


def _numa_hint(
    policy: str, resources: Resources, wants: Mapping[str, int], free: Counts, reusable: Counts
) -> NumaHint | NoFit:
    """The NUMA nodes that a kubelet's topology manager would confine a request to.

    For each resource it prefers the sets of nodes that have enough free, and are no larger than an
    idle machine would need. A request is aligned if one set is preferred for every resource, and
    of several it takes the lowest. `restricted` admits only an aligned request, and
    `single-numa-node` only one that is aligned on one node. The CPU and memory managers can add to
    that, unseen here.
    """
    sizes = {r: _per_node(a, a.totals) for r, a in resources.placeable.items() if r in wants}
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
        {r: _per_node(resources.placeable[r], units[r]) for r in sizes}
        for units in (free, reusable)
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


def _per_node(advertised: AdvertisedResource, units: Counter[str]) -> Counter[int]:
    found: Counter[int] = Counter()
    for candidate, count in units.items():
        if (node := advertised.candidates[candidate].device.numa_node) is not None:
            found[node] += count
    return found


def _fewest(counts: Counter[int], units: int) -> int:
    totals = itertools.accumulate(sorted(counts.values(), reverse=True))
    return 1 + sum(total < units for total in totals)
