"""Pods and their containers, as the kubelet and the API server describe them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from msgspec import Struct


class PodName(NamedTuple):
    """A pod's namespace and name, which is all that PodResources tells of it."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


Grants = Mapping[str, frozenset[str]]
"""Advertised IDs by resource. A resource with none is left out."""

Listing = Mapping[PodName, Mapping[str, Grants]]
"""The kubelet's PodResources list: what each container of each pod holds, by container name."""


class Role(Enum):
    """When a container runs, which decides who may reuse its devices."""

    INIT = "init"  # runs to its end first, so later containers reuse its devices
    SIDECAR = "sidecar"  # an init container that keeps running, and keeps its devices
    APP = "app"


class ContainerSpec(Struct, frozen=True, kw_only=True):
    """What a pod's spec says of one container."""

    name: str
    role: Role = Role.APP
    wants: Mapping[str, int]
    """Its limits above zero for extended resources."""
    nccl_ib_hca: str | None = None
    """Its own `NCCL_IB_HCA`, where the spec gives a literal value."""


@dataclass(frozen=True, kw_only=True, slots=True)
class PodSpec:
    """What the API server says of one pod."""

    name: PodName
    uid: str
    containers: tuple[ContainerSpec, ...]
    """In the order of admission: `initContainers`, then `containers`."""
    awaiting_admission: bool = True
    """Pending, with no `startTime`."""
    finished: bool = False
    """Succeeded or Failed."""
    strategy: str | None = None
    """The annotation `devplugin/strategy`."""
    require: str = ""
    """The annotation `devplugin/require`."""
    rails: str = ""
    """The annotation `devplugin/rails`."""
    labels: Mapping[str, str] = field(default_factory=dict)
    priority: int = 0
    wants_devices: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "wants_devices", any(c.wants for c in self.containers))

    @property
    def required(self) -> frozenset[str]:
        """The words of `require`, valid or not."""
        return frozenset(self.require.lower().replace(",", " ").split())

    @property
    def running(self) -> bool:
        """Whether the kubelet has admitted it, and it has not finished."""
        return not self.awaiting_admission and not self.finished


Specs = Mapping[PodName, PodSpec]
"""This node's pods, as the API server has them."""


class Container(Struct, frozen=True, kw_only=True):
    """The container that a call is for, as far as it is known: what it wants, and holds."""

    wants: Mapping[str, int]
    holds: Grants = {}
    reusable: Grants = {}
    """Left by init containers. The kubelet hands these out first."""
    siblings: Grants = {}
    """Held by the pod's sidecars and other app containers."""
    pod_wants: Mapping[str, int] = {}
    """All that the pod will hold once it is admitted."""
    pod: PodName | None = None
    pod_spec: PodSpec | None = None
    """Without one, `wants` is a guess."""
    spec: ContainerSpec | None = None
    presumed: bool = False
    """The kubelet's list has not confirmed that `spec` is this pod's."""

    @classmethod
    def of(cls, spec: PodSpec, container: ContainerSpec, held: Mapping[str, Grants]) -> Container:
        """One container of `spec`. `held` is what each has been given so far, by name."""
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
            pod_spec=spec,
            spec=container,
        )

    def __str__(self) -> str:
        if self.pod is None:
            return "an unknown pod"
        return f"{self.pod}/{self.spec.name}" if self.spec else str(self.pod)


def merged(grants: Iterable[Grants]) -> dict[str, frozenset[str]]:
    """The union of several containers' IDs."""
    union: dict[str, frozenset[str]] = {}
    for each in grants:
        for resource, ids in each.items():
            union[resource] = ids.union(union.get(resource, ()))
    return union


def peak(spec: PodSpec) -> Mapping[str, int]:
    """The most of each resource that the pod holds at once."""
    if len(spec.containers) == 1:
        return spec.containers[0].wants
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.containers:
        peak |= running + Counter(container.wants)
        if container.role is not Role.INIT:
            running.update(container.wants)
    return dict(peak)
