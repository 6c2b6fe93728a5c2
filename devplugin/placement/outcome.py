"""What a container got and why, beside what an idle node, or we, would have given it."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from devplugin.model import Container, Grants, PodName, PodSpec
from devplugin.model.quality import Quality
from devplugin.placement.companions import companions, measure
from devplugin.placement.decide import decide, third_party_strategies
from devplugin.placement.planner import Strategies
from devplugin.placement.request import (
    ContainerRequest,
    Decision,
    Fallback,
    first_request,
    free_ids,
)
from devplugin.resources import Resources

# The criteria whose loss slows a job enough to tell its owner, and whether more is better.
_NOTABLE = {
    "nvlink_pairs": ("NVLink pairs", True),
    "nvlinks": ("NVLinks", True),
    "off_rails": ("GPUs and NICs off the pod's rails", False),
    "same_pf_pairs": ("NIC pairs that share a link", False),
    "gpudirect_pairs": ("GPUDirect pairs", True),
    "same_numa_pairs": ("GPU-NIC pairs on one NUMA node", True),
    "numa_nodes": ("NUMA nodes", False),
    "near_nics": ("NICs on a GPU's switch", True),
    "evenly_near_nics": ("NICs spread evenly over the GPUs' switches", True),
    "same_numa_nics": ("NICs on a GPU's NUMA node", True),
}
# With one NIC a GPU, these only say again what another has said.
_MAY_REPEAT = {
    "near_nics": "gpudirect_pairs",
    "evenly_near_nics": "near_nics",
    "same_numa_nics": "same_numa_pairs",
}


class Outcome(Struct, frozen=True, kw_only=True):
    """A container's devices once all its calls are over, and the decisions that led there."""

    container: Container
    holds: Grants
    decisions: tuple[Decision, ...]
    """One for each resource that the kubelet asked about. The first planned them all."""
    resources: Resources
    strategies: Strategies
    quality: Quality
    on_idle_node: Quality | None
    """Unknown under a third-party strategy."""

    @property
    def strategy(self) -> str:
        return self.decisions[0].strategy if self.decisions else "kubelet"

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return tuple(dict.fromkeys(f for decision in self.decisions for f in decision.fallbacks))

    @property
    def names(self) -> Mapping[str, Sequence[str]]:
        extra = companions(self.resources, self.container, self.holds)
        return self.resources.names(self.holds) | {r: [n.name for n in extra[r]] for r in extra}

    @property
    def listed(self) -> str:
        """All the devices' names, for a sentence."""
        return " ".join(name for names in self.names.values() for name in names)

    @property
    def shortfall(self) -> list[str]:
        """How it is worse than on an idle node; empty if it is not."""
        return shortfall(self.quality, self.on_idle_node) if self.on_idle_node else []


def shortfall(quality: Quality, better: Quality) -> list[str]:
    """A phrase for each notable way in which `quality` is worse; none if it ranks no lower."""
    if quality.rank >= better.rank:
        return []
    values = {field: (getattr(quality, field), getattr(better, field)) for field in _NOTABLE}
    found = []
    for field, (label, more_is_better) in _NOTABLE.items():
        got, ideal = values[field]
        is_worse = got < ideal if more_is_better else got > ideal
        is_repeat = field in _MAY_REPEAT and values[field] == values[_MAY_REPEAT[field]]
        if is_worse and not is_repeat:
            found.append(f"{label}: {got}, against {ideal}")
    return found


class Assessor:
    """Makes outcomes for one set of resources.

    Each needs the placement on an idle node. Pods repeat their sizes, so those are cached.
    """

    _MOST_REMEMBERED = 256

    def __init__(self, resources: Resources, strategies: Strategies) -> None:
        self.resources, self._strategies = resources, strategies
        self._idle: dict[object, Quality | None] = {}

    def outcome(
        self, container: Container, holds: Grants, decisions: Sequence[Decision]
    ) -> Outcome:
        wants = {r: len(holds[r]) for r in self.resources.advertised if r in holds}
        others = {
            r: ids for r, ids in container.holds.items() if r not in self.resources.advertised
        }
        spec = container.pod_spec
        if (key := (*wants.items(), *others.items(), *_annotations(spec))) not in self._idle:
            if len(self._idle) >= self._MOST_REMEMBERED:
                self._idle.clear()
            self._idle[key] = self._on_idle_node(wants, others, spec)
        return Outcome(
            container=container,
            holds=holds,
            decisions=tuple(decisions),
            resources=self.resources,
            strategies=self._strategies,
            quality=measure(self.resources, container, holds),
            on_idle_node=self._idle[key],
        )

    def _on_idle_node(
        self, wants: Mapping[str, int], others: Grants, spec: PodSpec | None
    ) -> Quality | None:
        free = free_ids(self.resources, sick_too=True)
        if wants.keys().isdisjoint(free):
            return None
        request = first_request(wants, free, *_annotations(spec), holds=others)
        if third_party_strategies(request, self.resources, self._strategies):
            return None
        plan = decide(request, self.resources, self._strategies).plan
        return measure(self.resources, request.container, plan)


class Comparison(Struct, frozen=True, kw_only=True):
    """A running container's devices beside what we would have chosen. Public, as JSON."""

    pod: str
    container: str
    devices: Mapping[str, Sequence[str]]
    """Names by resource."""
    quality: Quality
    would_choose: Mapping[str, Sequence[str]]
    would_get: Quality
    shortfall: Sequence[str]
    """How the running placement is worse; empty if it is not."""


def replay(
    resources: Resources, holds: Grants, free: Grants, spec: PodSpec | None
) -> ContainerRequest | None:
    """The container's request again, with its own devices free. None if we would choose nothing."""
    ours = {r: ids for r, ids in holds.items() if r in resources.advertised}
    known = {r: ids for r, ids in ours.items() if ids <= resources.advertised[r].entries.keys()}
    if known.keys().isdisjoint(free):
        return None
    wants = {r: len(known[r]) for r in resources.advertised if r in known}
    freed = {r: ids.union(known.get(r, ())) for r, ids in free.items()}
    others = {r: ids for r, ids in holds.items() if r not in ours}
    return first_request(wants, freed, *_annotations(spec), holds=others)


def _annotations(spec: PodSpec | None) -> tuple[str | None, str, str]:
    """Those that a placement depends on."""
    return (spec.strategy, spec.rails, spec.require) if spec else (None, "", "")


def compare(
    pod: PodName, name: str, holds: Grants, decision: Decision, resources: Resources
) -> Comparison:
    container = decision.request.container
    has, would_get = (measure(resources, container, ids) for ids in (holds, decision.plan))
    return Comparison(
        pod=str(pod),
        container=name,
        devices=resources.names({resource: holds[resource] for resource in decision.plan}),
        quality=has,
        would_choose=resources.names(decision.plan),
        would_get=would_get,
        shortfall=shortfall(has, would_get),
    )
