"""Plays one seeded stream of pods on a machine, under separate plugins and under ours.

Ours is the real placement code. The separate plugins are a model: docs/performance.md has it.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from devplugin.model import Demand, Grants, Machine, Request
from devplugin.model.devices import count_links
from devplugin.model.quality import Quality
from devplugin.placement import decide
from devplugin.placement.planner import Strategies
from devplugin.placement.request import first_request
from devplugin.resources import Mode, Resources
from devplugin.strategy.binders import TopologyBinder

PODS = 300
_SIZES = 1, 1, 1, 2, 2, 2, 3, 4, 4, 6, 8
_LEAVES_EARLY = 0.25
# How much of its share of the NICs a pod wants. Without a mix, even first-fit stays aligned.
_APPETITES = 1, 1, 1, 0.5, 0.25, 0
_MOST_NUMA_NODES = 8  # beyond this, a kubelet with a NUMA policy refuses to start by default
_MEASURES = "gpudirect_pairs", "near_nics", "same_numa_pairs", "nvlinks"  # fields of `Quality`


class Size(NamedTuple):
    """A number of GPUs and a number of NICs."""

    gpus: int
    nics: int


@dataclass(frozen=True)
class Offer:
    """What these pods can request: the first resource of whole GPUs, and of exclusive NICs."""

    resources: Resources
    gpus: str
    nics: str
    """Either name is empty if the node has no such resource."""

    @classmethod
    def of(cls, resources: Resources) -> "Offer":
        names = {
            each.of_gpus: name
            for name, each in reversed(list(resources.placeable.items()))
            if each.mode is Mode.EXCLUSIVE
            and each.healthy_ids
            and not any(entry.instance for entry in each.entries.values())
        }
        return cls(resources, names.get(True, ""), names.get(False, ""))

    @property
    def machine(self) -> Machine:
        return self.resources.machine

    @property
    def idle(self) -> Grants:
        """The healthy devices of both resources, whose advertised IDs are their own."""
        return {r: self.resources.placeable[r].healthy_ids for r in (self.gpus, self.nics) if r}

    @property
    def size(self) -> Size:
        nics = (self.machine.devices[nic] for nic in self.idle.get(self.nics, ()))
        return Size(len(self.idle.get(self.gpus, ())), count_links(nics))

    def wants(self, gpus: int, nics: int) -> dict[str, int]:
        """The limits of a container that requests so many."""
        return {name: count for name, count in ((self.gpus, gpus), (self.nics, nics)) if count}


class Pod(NamedTuple):
    """One arrival."""

    size: Size
    after: tuple[int, ...]
    """The earlier pods that leave just before it comes, by their places in the stream."""


class Totals(NamedTuple):
    """Each measure, by its name in `Quality`, summed over the pods."""

    separate: Counter[str]
    numa_policy: Counter[str]
    ours: Counter[str]
    possible: Counter[str]
    """What the pods would get if each had the machine to itself."""


def stream(machine: Size, rng: random.Random) -> Iterator[Pod]:
    """Pods of up to 8 GPUs, with up to their share of the NICs. Older ones leave to make room."""
    sizes = [size for size in _SIZES if size <= machine.gpus]
    running: dict[int, Size] = {}

    def fits(size: Size) -> bool:
        gpus, nics = map(sum, zip(size, *running.values(), strict=True))
        return bool(gpus <= machine.gpus and nics <= machine.nics)

    for number in range(PODS if sizes else 0):
        gpus = rng.choice(sizes)
        nics_a_gpu = machine.nics // machine.gpus or machine.nics / machine.gpus
        size = Size(gpus, math.ceil(gpus * nics_a_gpu * rng.choice(_APPETITES)))
        leaving = []
        while running and (rng.random() < _LEAVES_EARLY or not fits(size)):
            leaving.append(rng.choice(list(running)))
            del running[leaving[-1]]
        running[number] = size
        yield Pod(size, tuple(leaving))


def play(offer: Offer, strategies: Strategies, pods: Sequence[Pod], rng: random.Random) -> Totals:
    """Gives the same pods to each contender, on a node of its own."""
    machine = offer.machine
    in_order = {resource: sorted(ids) for resource, ids in offer.idle.items()}

    @cache
    def on_idle_node(size: Size) -> Quality:
        return Quality.of(machine, _best(offer, offer.wants(*size), in_order, spare=()))

    contenders = (
        partial(_separately, offer, rng),
        lambda wants, free: _separately(offer, rng, wants, _aligned(machine, wants, free)),
        partial(_planned, offer.resources, strategies),
    )
    results = [list(_admit(offer, pods, choose)) for choose in contenders]
    totals = Totals(Counter(), Counter(), Counter(), Counter())
    for pod, *qualities in zip(pods, *results, strict=True):
        for measure in _MEASURES:
            got = [getattr(quality, measure) for quality in qualities]
            # The best set puts NVLink first, so a worse one can have more of something else.
            possible = max(*got, getattr(on_idle_node(pod.size), measure))
            for total, count in zip(totals, (*got, possible), strict=True):
                total[measure] += count
    return totals


def _admit(
    offer: Offer, pods: Sequence[Pod], choose: Callable[[Mapping[str, int], Grants], list[str]]
) -> Iterator[Quality]:
    held: dict[int, list[str]] = {}
    for number, pod in enumerate(pods):
        for leaver in pod.after:
            del held[leaver]
        free = {resource: ids.difference(*held.values()) for resource, ids in offer.idle.items()}
        held[number] = choose(offer.wants(*pod.size), free)
        yield Quality.of(offer.machine, held[number])


def _planned(
    resources: Resources, strategies: Strategies, wants: Mapping[str, int], free: Grants
) -> list[str]:
    """Returns the IDs that our plugin gives a pod."""
    plan = decide(first_request(wants, free), resources, strategies).plan
    return [device for ids in plan.values() for device in ids]


def _best(
    offer: Offer, wants: Mapping[str, int], free: Mapping[str, Iterable[str]], spare: Iterable[str]
) -> list[str]:
    """The best set. Ties go to what is left of `spare`, and then to the order of `free`."""
    demands = []
    for resource, count in wants.items():
        candidates = tuple(
            offer.resources.placeable[resource].candidates[i] for i in free[resource]
        )
        demands.append(Demand(resource=resource, units=count, candidates=candidates))
    request = Request(machine=offer.machine, demands=tuple(demands), idle=frozenset(spare))
    return [device for ids in TopologyBinder().bind(request).grants.values() for device in ids]


def _separately(
    offer: Offer, rng: random.Random, wants: Mapping[str, int], free: Grants
) -> list[str]:
    """Returns the IDs that NVIDIA's plugin and a NIC plugin without preferences give a pod."""
    # The kubelet lists what is free in no order. It takes the first NICs itself.
    listed = {resource: rng.sample(sorted(ids), len(ids)) for resource, ids in free.items()}
    nics = listed.get(offer.nics, [])[: wants.get(offer.nics, 0)]
    # NVIDIA's plugin also weighs the GPUs that it leaves, except for a pod of one.
    count = wants[offer.gpus]
    return _best(offer, {offer.gpus: count}, listed, free[offer.gpus] if count > 1 else ()) + nics


def _aligned(machine: Machine, wants: Mapping[str, int], free: Grants) -> Grants:
    """What is free on the fewest and lowest NUMA nodes that can hold the pod."""
    node_of = {id_: machine.numa_domain(device) for id_, device in machine.devices.items()}
    nodes = list(dict.fromkeys(node_of[id_] for id_ in node_of if node_of[id_] is not None))
    for width in range(1, len(nodes) if len(nodes) <= _MOST_NUMA_NODES else 0):
        for chosen in itertools.combinations(nodes, width):
            within = {
                resource: frozenset(id_ for id_ in ids if node_of[id_] in (*chosen, None))
                for resource, ids in free.items()
            }
            if all(len(within[resource]) >= count for resource, count in wants.items()):
                return within
    return free
