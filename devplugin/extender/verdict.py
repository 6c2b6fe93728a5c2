"""What one node would make of one pod. It depends on nothing else, so it is remembered."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from devplugin.extender import requirements
from devplugin.extender.memo import remembered
from devplugin.model import Container, ContainerSpec, Grants, Machine, NoFit, PodName, PodSpec, Role
from devplugin.model.devices import count_links
from devplugin.model.ids import candidate_of, unit_id
from devplugin.model.pods import merged
from devplugin.model.quality import Quality, matched_nics
from devplugin.placement.companions import all_devices
from devplugin.placement.forecast import forecast
from devplugin.publish.report import Shape, Units

# Each container is planned in turn, on the loop. A pod may have 32 on a node of 32 devices.
_MOST_WORK = 1024
MOST_CONTAINERS = 64


class State(NamedTuple):
    shape: Shape
    free: tuple[tuple[int, ...], ...]
    """The units of each candidate of each resource."""

    @classmethod
    def of(cls, shape: Shape, unhealthy: frozenset[str] = frozenset()) -> State:
        """With nothing held."""
        candidates = (
            advertised.candidates.values() for advertised in shape.resources.placeable.values()
        )
        units = (tuple(c.total * (c.device.id not in unhealthy) for c in cs) for cs in candidates)
        return cls(shape, tuple(units))

    def less(self, held: Units) -> State:
        free = (
            tuple(max(0, n - held[resource].get(place, 0)) for place, n in enumerate(units))
            if resource in held
            else units
            for resource, units in zip(self.shape.resources.placeable, self.free, strict=True)
        )
        return State(self.shape, tuple(free))

    @property
    def ids(self) -> Grants:
        return {
            resource: frozenset(unit_id(str(c), i) for c, n in enumerate(units) for i in range(n))
            for resource, units in zip(self.shape.resources.placeable, self.free, strict=True)
        }

    @property
    def idle(self) -> frozenset[str]:
        """The devices that are healthy and wholly unheld."""
        resources = self.shape.resources.placeable.values()
        whole = [
            (candidate.device.id, n == candidate.total)
            for advertised, units in zip(resources, self.free, strict=True)
            for candidate, n in zip(advertised.candidates.values(), units, strict=True)
        ]
        return frozenset(d for d, _ in whole) - {d for d, is_whole in whole if not is_whole}


class Wish(NamedTuple):
    """What of a pod its placement depends on."""

    containers: tuple[tuple[Role, tuple[tuple[str, int], ...]], ...]
    strategy: str | None = None

    @classmethod
    def of(cls, spec: PodSpec) -> Wish:
        containers = ((c.role, tuple(sorted(c.wants.items()))) for c in spec.containers if c.wants)
        return cls(
            tuple(containers)[: MOST_CONTAINERS + 1],
            spec.strategy.lower()[:64] if spec.strategy else None,
        )

    @property
    def resources(self) -> set[str]:
        return {resource for _, wants in self.containers for resource, _ in wants}

    @property
    def spec(self) -> PodSpec:
        containers = (
            ContainerSpec(name=str(n), role=role, wants=dict(wants))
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
    on_idle_node: Quality
    rank: tuple[tuple[float, ...], ...]
    """Its locality less an idle node's, its locality, and how little it fragments the node."""


@dataclass(frozen=True, slots=True)
class Unknown:
    reason: str


Verdict = Fit | NoFit | Unknown


def judge(state: State, wish: Wish) -> Verdict:
    return remembered(state.shape, (state.free, wish), lambda: _judge(state, wish))


def is_judged(state: State, wish: Wish) -> bool:
    return (state.free, wish) in state.shape.notes


def _judge(state: State, wish: Wish) -> Verdict:
    shape, resources, spec = state.shape, state.shape.resources, wish.spec
    if wish.resources.isdisjoint(resources.advertised):
        return Unknown("its plugin offers nothing that the pod asks for")
    if shape.third_party & {wish.strategy, *(o.strategy for o in resources.placeable.values())}:
        return Unknown("its strategy has a third-party stage")
    size = (
        len(resources.machine.devices)
        + sum(len(o.entries) for o in resources.placeable.values()) // 64
    )
    if len(wish.containers) > min(MOST_CONTAINERS, max(1, _MOST_WORK // size)):
        return Unknown("a pod has too many containers to be judged on a node of this size")
    held = forecast(spec, resources, shape.strategies, shape.manager, state.ids)
    if isinstance(held, NoFit):
        return held
    running = [c for c in spec.containers if c.role is not Role.INIT] or spec.containers
    devices = frozenset().union(
        *(
            all_devices(resources, Container(wants=c.wants, pod_spec=spec), held.get(c.name, {}))
            for c in running
        )
    )
    taken = merged(held.values())
    after = state.less({r: Counter(int(candidate_of(i)) for i in taken[r]) for r in taken})
    quality = Quality.of(resources.machine, devices)
    meets = requirements.met(resources.machine, devices, quality)
    if any(r.startswith("nvidia.com/") and r not in resources.advertised for r in wish.resources):
        meets = frozenset(requirements.LACKING)  # another plugin chooses its GPUs, so who knows
    ideal = judge(idle, wish) if state != (idle := State.of(shape)) else None
    best = ideal.quality if isinstance(ideal, Fit) else quality
    loss = tuple(a - b for a, b in zip(quality.locality, best.locality, strict=True))
    harm = tuple(-each for each in _fragmentation(state, after, quality))
    return Fit(after, quality, meets, best, (min(loss, (0,) * len(loss)), quality.locality, harm))


def _fragmentation(before: State, after: State, quality: Quality) -> Iterable[int]:
    """The gravest first: near NICs lost to others, groups broken into, and the room that was there.

    Counting the GPU pairs that a group loses makes a pod finish a started group, on any node,
    before it opens a whole one.
    """
    shape, was, now = before.shape, before.idle, after.idle
    machine = shape.resources.machine
    nics_per_gpu = max(1, count_links(machine.nics) // max(1, len(machine.gpus)))
    for share, used in (1, quality.gpudirect_pairs), (nics_per_gpu, quality.near_nics):
        lost = _matched_nics(shape, was, share) - _matched_nics(shape, now, share)
        yield max(0, lost - used)
    for groups in remembered(shape, "groups", lambda: _gpu_groups(machine)):
        yield sum(math.comb(len(g & was), 2) - math.comb(len(g & now), 2) for g in groups)
    yield sum(map(sum, before.free[:1]))


def _matched_nics(shape: Shape, ids: frozenset[str], share: int) -> int:
    return remembered(
        shape, (ids, share), lambda: matched_nics(shape.resources.machine, ids, share)
    )


def _gpu_groups(machine: Machine) -> list[list[frozenset[str]]]:
    """The derived levels, with the smallest groups first."""
    gpus = frozenset(gpu.id for gpu in machine.gpus)
    levels = [[group & gpus for group in level.groups] for level in machine.derived_levels()]
    return sorted(levels, key=lambda groups: max(map(len, groups), default=0))
