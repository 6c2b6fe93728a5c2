"""The built-in binders. All but `first-fit` are an objective that is handed to `search`."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import lru_cache, partial

from devplugin.model import Demand, Device, Distance, LinkLayer, Machine, Nic, Placement, Request
from devplugin.model.machine import numa_domain, reachable
from devplugin.model.quality import Quality, leftovers
from devplugin.strategy.search import search
from devplugin.strategy.search.objective import (
    Fabric,
    Measure,
    Objective,
    Scale,
    Tally,
    Term,
    pairs,
)


@dataclass(frozen=True)
class TopologyBinder:
    """`topology`, the default: the best `Quality` for the pod, then the best `leftovers`."""

    def bind(self, request: Request) -> Placement:
        return search(request, _topology_objective, _fewest_link_layers(request))


def _fewest_link_layers(request: Request) -> list[frozenset[str]]:
    """For each smallest set of link layers that can meet the demands, the NICs outside it."""
    layers = _link_layers(request.machine)
    if not layers:
        return [frozenset()]
    for size in range(len(LinkLayer)):
        bars = []
        for allowed in itertools.combinations(LinkLayer, size):
            barred = frozenset(nic for nic, used in layers.items() if not used.issubset(allowed))
            if all(_can_do_without(demand, barred) for demand in request.demands):
                bars.append(barred)
        if bars:
            return bars
    return [frozenset()]


def _can_do_without(demand: Demand, barred: frozenset[str]) -> bool:
    lost = [candidate for candidate in demand.candidates if candidate.device.id in barred]
    enough_left = len(demand.candidates) - len(lost) >= demand.span
    return enough_left and not any(candidate.must_include for candidate in lost)


@lru_cache(maxsize=16)
def _link_layers(machine: Machine) -> dict[str, frozenset[LinkLayer]]:
    return {nic.id: nic.link_layers for nic in machine.nics if nic.link_layers}


@lru_cache(maxsize=16)
def _topology_objective(machine: Machine, width: int) -> Objective:
    """`Quality` and `leftovers`, restated as sums over groups so that they can be searched."""
    scale = Scale(width, pod=11, leftovers=7)
    # The unit of each criterion, in the order of `Quality` and then of `leftovers`.
    own_link, gpudirect, same_numa, numa_nodes, gpus_close = scale.pod[:5]
    evenly_near_nics, near_nics, same_numa_nics, nic_near, nic_close, rate = scale.pod[5:]
    left_nvlink_pairs, left_nvlinks, left_gpudirect, left_same_numa = scale.leftovers[:4]
    left_near_pairs, left_close, left_own_link = scale.leftovers[4:]

    def pcie_group(limit: Distance, tally: Tally) -> int:
        # Two devices at distance d share the groups of 5 - d limits. So the least distance is
        # the most groups shared.
        gpus, nics, gpus_left, nics_left, unlinked_pairs, share = tally
        gpus_served, nics_served = (gpus, nics) if gpus and nics else (0, 0)
        value = unlinked_pairs * gpus_close + gpus_served * nic_close
        if limit is Distance.PXB:
            value += min(gpus, nics) * gpudirect + min(gpus * share, nics) * evenly_near_nics
            value += nics_served * near_nics + gpus_served * nic_near
            value += min(gpus_left, nics_left) * left_gpudirect
            value += gpus_left * nics_left * left_near_pairs
        if limit is Distance.NODE:
            value += min(gpus, nics) * same_numa + nics_served * same_numa_nics
            value += min(gpus_left, nics_left) * left_same_numa
        return value + pairs(gpus_left) * left_close

    def shared_link(tally: Tally) -> int:
        return -pairs(tally.nics) * own_link - pairs(tally.nics_left) * left_own_link

    def numa_node(tally: Tally) -> int:
        return pairs(tally.gpus_left) * left_close - bool(tally.gpus) * numa_nodes

    peers: dict[str, dict[int, int]] = {gpu.id: {} for gpu in machine.gpus}  # links: their mask
    for one, (n, other) in itertools.product(peers, enumerate(machine.gpus)):
        if links := machine.nvlinks(one, other.id):
            peers[one][links] = peers[one].get(links, 0) | 1 << n
    rates = {nic.id: round(nic.rate_gbps * 10) * rate for nic in machine.nics}

    def gain(device: Device, idle: int) -> int:
        if isinstance(device, Nic):
            return rates[device.id]
        # The NVLink left is all there was, less each taken GPU's own, plus that among the
        # taken, which the first criterion has already fixed.
        return -sum(
            (mask & idle).bit_count() * (left_nvlink_pairs + links * left_nvlinks)
            for links, mask in peers[device.id].items()
        )

    groups = {limit: _groups_within(machine, limit) for limit in Distance if limit < Distance.SYS}
    terms = [Term(g, partial(pcie_group, limit)) for limit in groups for g in groups[limit]]
    terms += [Term(gpus, numa_node) for gpus in _gpus_by_numa_node(machine)]
    terms += [Term(functions, shared_link) for functions in machine.shared_links]
    return Objective(
        machine,
        scale,
        terms,
        gain=gain,
        fabric=Fabric.of(machine),
        measure=Measure(
            lambda ids, rails: Quality.of(machine, ids, rails).rank, partial(leftovers, machine)
        ),
        approximate=not _is_tree(machine, groups),
    )


@dataclass(frozen=True)
class AffinityBinder:
    """`affinity`: the fewest groups, from the loosest level to the tightest; then the best fit."""

    def bind(self, request: Request) -> Placement:
        return search(request, _affinity_objective)


@lru_cache(maxsize=16)
def _affinity_objective(machine: Machine, width: int) -> Objective:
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


@dataclass(frozen=True)
class SpreadBinder:
    """`spread`: GPUs as far apart as can be, for work that is bound by bandwidth to the host.

    In order: fewest GPU pairs under one PCIe switch, then on one NUMA node; NICs matched to the
    GPUs at PXB, then at NODE; fewest pairs with other pods' GPUs, by switch and then by NUMA node.
    """

    def bind(self, request: Request) -> Placement:
        return search(request, _spread_objective)


@lru_cache(maxsize=16)
def _spread_objective(machine: Machine, width: int) -> Objective:
    scale = Scale(width, pod=6, leftovers=0)
    own_switch, own_node, gpudirect, same_numa, busy_switch, busy_node = scale.pod

    def apart(own: int, busy: int, size: int, tally: Tally) -> int:
        others = size - tally.gpus - tally.gpus_left
        return -pairs(tally.gpus) * own - tally.gpus * others * busy

    def matched(unit: int, tally: Tally) -> int:
        return min(tally.gpus, tally.nics) * unit

    gpus = {gpu.id for gpu in machine.gpus}
    groups = {limit: _groups_within(machine, limit) for limit in (Distance.PXB, Distance.NODE)}
    terms = [Term(group, partial(matched, same_numa)) for group in groups[Distance.NODE]]
    for switch in groups[Distance.PXB]:
        terms.append(Term(switch, partial(matched, gpudirect)))
        terms.append(Term(switch, partial(apart, own_switch, busy_switch, len(switch & gpus))))
    for node in _gpus_by_numa_node(machine):
        terms.append(Term(node, partial(apart, own_node, busy_node, len(node))))
    return Objective(machine, scale, terms, approximate=not _is_tree(machine, groups))


@dataclass(frozen=True)
class FirstFitBinder:
    """`first-fit`: the first candidates, with no regard for the links. A baseline."""

    def bind(self, request: Request) -> Placement:
        grants = {}
        for demand in request.demands:
            in_order = sorted(
                demand.candidates,
                key=lambda c: (not c.must_include, c.device.id not in request.rails),
            )
            grants[demand.resource] = demand.deal(in_order[: demand.span])
        return Placement(grants=grants)


def _groups_within(machine: Machine, limit: Distance) -> list[frozenset[str]]:
    """Groups each GPU with all within `limit` of it. How far NICs are apart never matters."""
    gpus = {gpu.id for gpu in machine.gpus}

    def near(a: str, others: Set[str]) -> list[str]:
        return [
            b for b in (others if a in gpus else others & gpus) if machine.distance(a, b) <= limit
        ]

    return [group for group in reachable(machine.devices, near) if len(group) > 1]


def _is_tree(machine: Machine, groups: Mapping[Distance, Iterable[frozenset[str]]]) -> bool:
    """Whether each GPU is within the limit of all its group, as when nearness is transitive."""
    gpus = {gpu.id for gpu in machine.gpus}
    return all(
        machine.distance(gpu, other) <= limit
        for limit in groups
        for group in groups[limit]
        for gpu, other in itertools.product(group & gpus, group)
    )


def _gpus_by_numa_node(machine: Machine) -> list[frozenset[str]]:
    nodes: dict[Hashable, set[str]] = {}
    for gpu in machine.gpus:
        nodes.setdefault(numa_domain(gpu), set()).add(gpu.id)
    return [frozenset(gpus) for gpus in nodes.values()]
