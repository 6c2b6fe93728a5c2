"""What one node would make of one pod. It depends on nothing else, so it is remembered."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from devplugin.admission import Subject
from devplugin.admission.subject import merged
from devplugin.model import Container, Grants, Machine, NoFit, PodName, PodSpec, Role
from devplugin.model.quality import Quality
from devplugin.planner.companions import all_devices
from devplugin.planner.forecast import forecast
from devplugin.report import Shape, Units
from devplugin.scheduler import requirements


class State(NamedTuple):
    shape: Shape
    free: tuple[tuple[int, ...], ...]
    """The units of each candidate of each resource."""

    @classmethod
    def of(cls, shape: Shape, unhealthy: frozenset[str] = frozenset()) -> State:
        """With nothing held."""
        candidates = (offer.candidates.values() for offer in shape.offers.resources.values())
        units = (tuple(c.total * (c.device.id not in unhealthy) for c in cs) for cs in candidates)
        return cls(shape, tuple(units))

    def less(self, held: Units) -> State:
        free = (
            tuple(max(0, n - held[resource].get(place, 0)) for place, n in enumerate(units))
            if resource in held
            else units
            for resource, units in zip(self.shape.offers.resources, self.free, strict=True)
        )
        return State(self.shape, tuple(free))

    @property
    def ids(self) -> Grants:
        return {
            resource: frozenset(f"{c}::{i}" for c, n in enumerate(units) for i in range(n))
            for resource, units in zip(self.shape.offers.resources, self.free, strict=True)
        }

    @property
    def idle(self) -> frozenset[str]:
        """The devices that are healthy and wholly unheld."""
        offers = self.shape.offers.resources.values()
        whole = [
            (candidate.device.id, n == candidate.total)
            for offer, units in zip(offers, self.free, strict=True)
            for candidate, n in zip(offer.candidates.values(), units, strict=True)
        ]
        return frozenset(d for d, _ in whole) - {d for d, is_whole in whole if not is_whole}


class Wish(NamedTuple):
    """What of a pod its placement depends on."""

    containers: tuple[tuple[Role, tuple[tuple[str, int], ...]], ...]
    strategy: str | None = None

    @classmethod
    def of(cls, spec: PodSpec) -> Wish:
        containers = ((c.role, tuple(sorted(c.wants.items()))) for c in spec.containers if c.wants)
        return cls(tuple(containers), spec.strategy.lower()[:64] if spec.strategy else None)

    @property
    def resources(self) -> set[str]:
        return {resource for _, wants in self.containers for resource, _ in wants}

    @property
    def spec(self) -> PodSpec:
        containers = (
            Container(name=str(n), role=role, wants=dict(wants))
            for n, (role, wants) in enumerate(self.containers)
        )
        return PodSpec(
            name=PodName("", ""), uid="", containers=(*containers,), strategy=self.strategy
        )


@dataclass(frozen=True, slots=True)
class Fit:
    after: State
    quality: Quality
    meets: frozenset[str]
    """The words of `devplugin/require` that hold."""
    rank: tuple[tuple[float, ...], tuple[int, ...]]
    """Its locality, and then how little it fragments the node. Greater is better."""


@dataclass(frozen=True, slots=True)
class Unknown:
    reason: str


Verdict = Fit | NoFit | Unknown


@lru_cache(maxsize=50_000)
def judge(state: State, wish: Wish) -> Verdict:
    shape, offers, spec = state.shape, state.shape.offers, wish.spec
    if wish.resources.isdisjoint(offers.advertised):
        return Unknown("its plugin offers nothing that the pod asks for")
    if shape.third_party & {wish.strategy, *(o.strategy for o in offers.resources.values())}:
        return Unknown("its strategy has a third-party stage")
    held = forecast(spec, offers, shape.strategies, shape.manager, state.ids)
    if isinstance(held, NoFit):
        return held
    running = [c for c in spec.containers if c.role is not Role.INIT] or spec.containers
    devices = frozenset().union(
        *(
            all_devices(offers, Subject(wants=c.wants, spec=spec), held.get(c.name, {}))
            for c in running
        )
    )
    taken = merged(held.values())
    after = state.less({r: Counter(int(i.partition("::")[0]) for i in taken[r]) for r in taken})
    quality = Quality.of(offers.machine, devices)
    meets = requirements.met(offers.machine, devices, quality)
    harm = _fragmentation(state, after, quality)
    return Fit(after, quality, meets, (quality.locality, tuple(-each for each in harm)))


def _fragmentation(before: State, after: State, quality: Quality) -> Iterable[int]:
    """The gravest first: GPUDirect pairs split, groups broken into, and the room that was there.

    Counting the GPU pairs that a group loses makes a pod finish a started group, on any node,
    before it opens a whole one.
    """
    machine, was, now = before.shape.offers.machine, before.idle, after.idle
    pairs = [_gpudirect_pairs(machine, idle) for idle in (was, now)]
    yield max(0, pairs[0] - pairs[1] - quality.gpudirect_pairs)
    for groups in _gpu_groups(before.shape):
        yield sum(
            math.comb(len(group & was), 2) - math.comb(len(group & now), 2) for group in groups
        )
    yield sum(map(sum, before.free[:1]))


@lru_cache(maxsize=4096)
def _gpudirect_pairs(machine: Machine, devices: frozenset[str]) -> int:
    return Quality.of(machine, devices).gpudirect_pairs


@lru_cache(maxsize=256)
def _gpu_groups(shape: Shape) -> list[list[frozenset[str]]]:
    """The derived levels, with the smallest groups first."""
    machine = shape.offers.machine
    gpus = frozenset(gpu.id for gpu in machine.gpus)
    levels = [[group & gpus for group in level.groups] for level in machine.derived_levels()]
    return sorted(levels, key=lambda groups: max(map(len, groups), default=0))
