"""Whether a pod fits one node, and how well: the node's own placement, run on its report."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar
from weakref import WeakSet

from devplugin.model import (
    ContainerSpec,
    Machine,
    NoFit,
    PodName,
    PodSpec,
    Role,
)
from devplugin.model.devices import nics_per_gpu
from devplugin.model.quality import Quality, matched_nics
from devplugin.placement.candidates import Counts
from devplugin.placement.forecast import forecast
from devplugin.placement.rails import MAX_CHARACTERS, lacking_rails, rail_devices
from devplugin.placement.requirements import (
    REQUIREMENTS,
    pod_devices,
    requirements_met,
    requirements_ruled_out,
)
from devplugin.publish.report import Shape, Units

T = TypeVar("T")

# Each container is planned in turn, on the loop. A pod may have 32 on a node of 32 devices.
_MAX_WORK = 1024
_MAX_CONTAINERS = 64
_NEUTRAL_SCORE, BEST_SCORE = 5, 10  # the scheduler's scale starts at 0


class FreeDevices(NamedTuple):
    """What is free on one node. Nodes that are built alike and equally full have equal ones."""

    shape: Shape
    units: tuple[tuple[int, ...], ...]
    """The free units of each candidate of each resource."""

    @classmethod
    def of(cls, shape: Shape, unhealthy: frozenset[str] = frozenset()) -> FreeDevices:
        """What is free on a node where no pod holds anything."""
        units = (
            tuple(0 if c.device.id in unhealthy else c.total for c in resource.candidates.values())
            for resource in shape.resources.placeable.values()
        )
        return cls(shape, tuple(units))

    def less(self, held: Units) -> FreeDevices:
        left = []
        for resource, units in zip(self.shape.resources.placeable, self.units, strict=True):
            taken = held.get(resource, {})
            left.append(tuple(max(0, n - taken.get(place, 0)) for place, n in enumerate(units)))
        return FreeDevices(self.shape, tuple(left))

    def plus(self, released: Units, healthy: FreeDevices) -> FreeDevices:
        """With these units free again, as far as they are among the `healthy`."""
        more = self.less({r: {c: -n for c, n in of.items()} for r, of in released.items()})
        by_resource = zip(more.units, healthy.units, strict=True)
        return FreeDevices(self.shape, tuple(tuple(map(min, a, b)) for a, b in by_resource))

    @property
    def counts(self) -> Counts:
        """The same by candidate, as `placement` takes it."""
        placeable = self.shape.resources.placeable
        return {
            resource: +Counter(dict(zip(advertised.candidates, units, strict=True)))
            for (resource, advertised), units in zip(placeable.items(), self.units, strict=True)
        }

    def with_counts(self, counts: Counts) -> FreeDevices:
        placeable = self.shape.resources.placeable
        units = (tuple(counts[r][c] for c in placeable[r].candidates) for r in placeable)
        return FreeDevices(self.shape, tuple(units))

    @property
    def idle(self) -> frozenset[str]:
        """The devices that are healthy, and of which no pod holds any part."""
        devices, in_use = set(), set()
        for resource, units in zip(
            self.shape.resources.placeable.values(), self.units, strict=True
        ):
            for candidate, free in zip(resource.candidates.values(), units, strict=True):
                devices.add(candidate.device.id)
                if free != candidate.total:
                    in_use.add(candidate.device.id)
        return frozenset(devices - in_use)


class PodRequest(NamedTuple):
    """The part of a pod that its placement depends on. Replicas of a job have equal ones."""

    containers: tuple[tuple[Role, tuple[tuple[str, int], ...]], ...]
    """Each one's role, and its limits by resource."""
    strategy: str | None = None
    rails: str = ""
    required: frozenset[str] = frozenset()

    @classmethod
    def of(cls, spec: PodSpec) -> PodRequest:
        containers = [(c.role, tuple(sorted(c.wants.items()))) for c in spec.containers if c.wants]
        # All are cut short, since a request is kept for every pod in the cluster.
        strategy = spec.strategy.lower()[:64] if spec.strategy else None
        rails = spec.rails[: MAX_CHARACTERS + 1]
        return cls(
            tuple(containers[: _MAX_CONTAINERS + 1]),
            strategy,
            rails,
            spec.required.intersection(REQUIREMENTS),
        )

    @property
    def resources(self) -> set[str]:
        return {resource for _, wants in self.containers for resource, _ in wants}

    @property
    def spec(self) -> PodSpec:
        """A nameless pod with this request."""
        containers = tuple(
            ContainerSpec(name=str(n), role=role, wants=dict(wants))
            for n, (role, wants) in enumerate(self.containers)
        )
        return PodSpec(
            name=PodName("", ""),
            uid="",
            containers=containers,
            strategy=self.strategy,
            rails=self.rails,
            require=" ".join(self.required),
        )


@dataclass(frozen=True, slots=True)
class Fit:
    """The verdict that a pod fits a node, with the placement that it would get."""

    after: FreeDevices
    quality: Quality
    misses: frozenset[str]
    """The words of `devplugin/require` that do not hold."""
    on_idle_node: Quality
    rank: tuple[tuple[float, ...], ...]
    """Its locality less an idle node's, its locality, and how little it fragments the node."""


@dataclass(frozen=True, slots=True)
class CannotTell:
    """The verdict that the placement is not known. Such a node passes, with a neutral score."""

    reason: str
    misses: frozenset[str] = frozenset()
    """The words of `devplugin/require` that no placement there would meet."""


Verdict = Fit | NoFit | CannotTell


class Judge:
    """Gives verdicts, and remembers them: one depends only on the free devices and the request.

    What it remembers is kept on the node's `Shape`, and so goes with the last node of that shape.
    At `max_notes`, it forgets everything.
    """

    def __init__(self, max_notes: int = 100_000) -> None:
        self._max_notes = max_notes
        self._notes = 0
        self._shapes: WeakSet[Shape] = WeakSet()

    def placement(self, free: FreeDevices, request: PodRequest) -> Verdict:
        """What the node would do with the pod, whether or not that meets its requirements."""
        return self._remember(free.shape, (free.units, request), lambda: self._place(free, request))

    def verdict(self, free: FreeDevices, request: PodRequest) -> Verdict:
        """The placement, or a refusal if it misses a requirement."""
        verdict = self.placement(free, request)
        if isinstance(verdict, NoFit) or not (unmet := request.required & verdict.misses):
            return verdict
        word = min(unmet)
        lacking = word == "rails" and lacking_rails(free.shape.resources, request.rails)
        return NoFit(reason=f"the pod requires {word}, and {lacking or REQUIREMENTS[word]}")

    def refusals(self, free: FreeDevices, requests: Iterable[PodRequest]) -> int:
        """How many of these pods the node would be refused for, if they came in turn."""
        count = 0
        for request in requests:
            verdict = self.verdict(free, request)
            free = verdict.after if isinstance(verdict, Fit) else free
            count += isinstance(verdict, NoFit)
        return count

    def knows(self, free: FreeDevices, request: PodRequest) -> bool:
        """Whether this verdict is remembered, and so takes no time."""
        return (free.units, request) in free.shape.notes

    def interned(self, free: FreeDevices) -> FreeDevices:
        """Returns one object for all equal ones, so that a thousand nodes can be told by `id`."""
        return self._remember(free.shape, free.units, lambda: free)

    def _remember(self, shape: Shape, key: Hashable, work_out: Callable[[], T]) -> T:
        found: T | None = shape.notes.get(key)
        if found is None:
            found = work_out()
            if self._notes >= self._max_notes:
                self._notes = 0
                for each in self._shapes:
                    each.notes.clear()
            self._notes += 1
            self._shapes.add(shape)
            shape.notes[key] = found
        return found

    def _place(self, free: FreeDevices, request: PodRequest) -> Verdict:
        shape, resources, spec = free.shape, free.shape.resources, request.spec
        if reason := _why_not_judged(shape, request):
            return CannotTell(reason)
        found = forecast(spec, resources, shape.strategies, shape.manager, free.counts)
        used = (each.strategy for r, each in resources.placeable.items() if r in request.resources)
        # No strategy finds room for a first container where there is none. The rest depends on it.
        is_hopeless = isinstance(found, NoFit) and len(request.containers) == 1
        if shape.third_party & {request.strategy, *used} and not is_hopeless:
            misses = requirements_ruled_out(resources, spec, free.counts)
            return CannotTell("its strategy has a third-party stage", misses)
        if isinstance(found, NoFit):
            return found
        after = free.with_counts(found.free)

        devices = pod_devices(resources, spec, found.held)
        quality = Quality.of(resources.machine, devices, rail_devices(resources, spec))
        misses = frozenset(REQUIREMENTS) - requirements_met(resources, spec, found.held)

        idle = FreeDevices.of(shape)
        ideal = self.placement(idle, request) if free != idle else None
        best = ideal.quality if isinstance(ideal, Fit) else quality
        if lacking_rails(resources, request.rails):  # or it would rank as the best that can be
            best = replace(best, off_rails=0)
        change = tuple(a - b for a, b in zip(quality.locality, best.locality, strict=True))
        loss = min(change, (0,) * len(change))  # to beat the idle node earns nothing
        harm = tuple(-each for each in self._fragmentation(free, after, quality))
        return Fit(after, quality, misses, best, (loss, quality.locality, harm))

    def _fragmentation(
        self, before: FreeDevices, after: FreeDevices, quality: Quality
    ) -> Iterable[int]:
        """Yields what a placement costs later pods, the gravest first.

        That is near NICs lost to other GPUs, groups broken into, and the room that was there.
        Counting the GPU pairs that a group loses makes a pod finish a started group, on any node,
        before it opens a whole one.
        """
        shape, was, now = before.shape, before.idle, after.idle
        machine = shape.resources.machine

        def matched(ids: frozenset[str], share: int) -> int:
            return self._remember(shape, (ids, share), lambda: matched_nics(machine, ids, share))

        full_share = max(1, int(nics_per_gpu(machine.nics, len(machine.gpus))))
        for share, used in (1, quality.gpudirect_pairs), (full_share, quality.near_nics):
            yield max(0, matched(was, share) - matched(now, share) - used)
        for groups in self._remember(shape, "groups", lambda: _gpu_groups(machine)):
            yield sum(math.comb(len(g & was), 2) - math.comb(len(g & now), 2) for g in groups)
        yield sum(before.units[0]) if before.units else 0


def _why_not_judged(shape: Shape, request: PodRequest) -> str | None:
    resources = shape.resources
    if request.resources.isdisjoint(resources.advertised):
        return "its plugin offers nothing that the pod asks for"
    most = min(_MAX_CONTAINERS, max(1, _MAX_WORK // len(resources.machine.devices)))
    if len(request.containers) > most:
        return "a pod has too many containers to be judged on a node of this size"
    return None


def _gpu_groups(machine: Machine) -> list[list[frozenset[str]]]:
    """The GPUs' groups at each derived level, the level with the smallest groups first."""
    gpus = frozenset(gpu.id for gpu in machine.gpus)
    levels = [[group & gpus for group in level.groups] for level in machine.derived_levels()]
    return sorted(levels, key=lambda groups: max(map(len, groups), default=0))


def scores(verdicts: Mapping[str, Verdict]) -> dict[str, int]:
    """Turns each node's verdict into the scheduler's score.

    The nodes that come nearest to what they would give when idle score above neutral, and the
    rest below.
    """
    fits = {id(each): each for each in verdicts.values() if isinstance(each, Fit)}
    ranks = sorted({fit.rank for fit in fits.values()}, reverse=True)
    best = [rank for rank in ranks if rank[0] == ranks[0][0]]
    rest = ranks[len(best) :]
    by_rank = {rank: max(_NEUTRAL_SCORE + 1, BEST_SCORE - n) for n, rank in enumerate(best)}
    by_rank |= {rank: max(0, _NEUTRAL_SCORE - 1 - n) for n, rank in enumerate(rest)}
    by_fit = {key: by_rank[fit.rank] for key, fit in fits.items()}  # a rank is slow to hash
    return {
        name: _NEUTRAL_SCORE if isinstance(each, CannotTell) else by_fit.get(id(each), 0)
        for name, each in verdicts.items()
    }
