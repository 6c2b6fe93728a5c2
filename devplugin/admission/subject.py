"""The container that a call is for, as far as it is known."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from devplugin.model import Container, Grants, PodName, PodSpec, Role
from devplugin.offers import Offer


@dataclass(frozen=True, kw_only=True, slots=True)
class Subject:
    wants: Mapping[str, int]
    holds: Grants = field(default_factory=dict)
    reusable: Grants = field(default_factory=dict)
    """Left by init containers. The kubelet hands these out first."""
    siblings: Grants = field(default_factory=dict)
    """Held by the pod's sidecars and other app containers."""
    pod_wants: Mapping[str, int] = field(default_factory=dict)
    """All that the pod will hold once it is admitted."""
    pod: PodName | None = None
    spec: PodSpec | None = None
    """Without one, `wants` is a guess."""
    container: Container | None = None
    presumed: bool = False
    """The kubelet's list has not confirmed that `spec` is this pod's."""

    @classmethod
    def of(cls, spec: PodSpec, container: Container, held: Mapping[str, Grants]) -> Subject:
        """`held` is what each of the pod's containers has been given so far, by name."""
        others = [c for c in spec.containers if c is not container and c.name in held]
        kept = merged(held[c.name] for c in others if c.role is not Role.INIT)
        passed_on = merged(held[c.name] for c in others if c.role is Role.INIT)
        return cls(
            wants=container.wants,
            holds=held.get(container.name, {}),
            reusable={r: ids - kept.get(r, frozenset()) for r, ids in passed_on.items()},
            siblings=kept,
            pod_wants=peak(spec),
            pod=spec.name,
            spec=spec,
            container=container,
        )

    def numa_hint(self, offer: Offer, must_include: frozenset[str]) -> frozenset[int | None] | None:
        """When the hinted NUMA nodes have too few devices, the kubelet requires all of theirs."""
        if self.spec is None:
            return None  # they may as well be an init container's
        aligned = must_include.difference(self.reusable.get(offer.resource, ()))
        return frozenset(offer.entries[i].numa_node for i in aligned if i in offer.entries) or None

    def __str__(self) -> str:
        if self.pod is None:
            return "an unknown pod"
        return f"{self.pod}/{self.container.name}" if self.container else str(self.pod)


def merged(grants: Iterable[Grants]) -> dict[str, frozenset[str]]:
    union: dict[str, frozenset[str]] = {}
    for each in grants:
        for resource, ids in each.items():
            union[resource] = ids.union(union.get(resource, ()))
    return union


def peak(spec: PodSpec) -> Mapping[str, int]:
    if len(spec.containers) == 1:
        return spec.containers[0].wants
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.containers:
        peak |= running + Counter(container.wants)
        if container.role is not Role.INIT:
            running.update(container.wants)
    return dict(peak)
