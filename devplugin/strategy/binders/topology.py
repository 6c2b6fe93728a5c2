"""`topology`: the best `Quality` for the pod, then the best leftovers for the next."""

import itertools
from dataclasses import dataclass
from functools import lru_cache, partial

from devplugin.model import Device, Distance, LinkLayer, Machine, Nic, Placement, Request
from devplugin.model.quality import Quality, leftovers
from devplugin.strategy.binders.groups import gpus_by_numa_node, is_tree, within
from devplugin.strategy.search import search
from devplugin.strategy.search.nvlink import Fabric
from devplugin.strategy.search.objective import Measure, Objective, Scale, Tally, Term, pairs


@dataclass(frozen=True)
class Topology:
    def bind(self, request: Request) -> Placement:
        return search(request, _objective, _fewest_link_layers(request))


def _fewest_link_layers(request: Request) -> list[frozenset[str]]:
    """For each smallest set of link layers that can meet the demands, the NICs outside it."""
    layers = _link_layers(request.machine)
    for size in range(len(LinkLayer) if layers else 0):
        bars = []
        for allowed in itertools.combinations(LinkLayer, size):
            barred = frozenset(nic for nic, used in layers.items() if not used.issubset(allowed))
            if all(
                sum(c.device.id not in barred for c in demand.candidates) >= demand.span
                and not any(c.must_include and c.device.id in barred for c in demand.candidates)
                for demand in request.demands
            ):
                bars.append(barred)
        if bars:
            return bars
    return [frozenset()]


@lru_cache(maxsize=16)
def _link_layers(machine: Machine) -> dict[str, frozenset[LinkLayer]]:
    return {nic.id: nic.link_layers for nic in machine.nics if nic.link_layers}


@lru_cache(maxsize=16)
def _objective(machine: Machine, width: int) -> Objective:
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

    groups = {limit: within(machine, limit) for limit in Distance if limit < Distance.SYS}
    terms = [Term(g, partial(pcie_group, limit)) for limit in groups for g in groups[limit]]
    terms += [Term(gpus, numa_node) for gpus in gpus_by_numa_node(machine)]
    terms += [Term(functions, shared_link) for functions in machine.shared_links]
    return Objective(
        machine,
        scale,
        terms,
        gain=gain,
        fabric=Fabric.of(machine),
        measure=Measure(lambda ids: Quality.of(machine, ids).rank, partial(leftovers, machine)),
        approximate=not is_tree(machine, groups),
    )
