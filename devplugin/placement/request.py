"""A container's request, and the decision on it. Logs, metrics and reports all read these."""

from collections.abc import Collection, Mapping
from enum import StrEnum

from msgspec import Struct

from devplugin.model import Container, ContainerSpec, Grants, PodName, PodSpec
from devplugin.resources import Resources
from devplugin.strategy.pipeline import PipelineStep

NumaHint = frozenset[int | None] | None
"""The NUMA nodes to which the kubelet's topology manager confines a container, if to any."""


class Cause(StrEnum):
    """Why an answer may be less than the best. The values are metric labels."""

    NO_POD_RESOURCES = "no_pod_resources"
    NO_POD_SPEC = "no_pod_spec"
    UNKNOWN_STRATEGY = "unknown_strategy"
    NO_FIT = "no_fit"
    STRATEGY_FAILED = "strategy_failed"
    STRATEGY_OVERRAN = "strategy_overran"
    STRATEGY_STARTING = "strategy_starting"
    INTERNAL_ERROR = "internal_error"


class Fallback(Struct, frozen=True):
    """One thing that went missing or wrong on the way to an answer."""

    cause: Cause
    detail: str


class ContainerRequest(Struct, frozen=True, kw_only=True):
    """One GetPreferredAllocation, with all that is known of its container and the free IDs."""

    resource: str
    size: int
    available: frozenset[str]
    must_include: frozenset[str] = frozenset()
    container: Container
    free: Grants
    """The IDs that are likely free, for every resource."""
    numa_hint: NumaHint = None
    fallbacks: tuple[Fallback, ...] = ()
    """What went missing on the way here."""
    barred: str | None = None
    """The ID of a device to do without if possible, to see what the next best would be."""


class Decision(Struct, frozen=True, kw_only=True):
    """A plan for all of a container's resources, of which the request asked for one."""

    request: ContainerRequest
    plan: Mapping[str, tuple[str, ...]]
    """The container's advertised IDs by resource, in PCI order."""
    strategy: str
    optimal: bool = False
    steps: tuple[PipelineStep, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()

    @property
    def answer(self) -> tuple[str, ...]:
        return self.plan[self.request.resource]


def first_request(
    wants: Mapping[str, int],
    free: Grants,
    strategy: str | None = None,
    rails: str = "",
    require: str = "",
    holds: Grants | None = None,
) -> ContainerRequest:
    """The first call for a pod of one container.

    `free` must have at least one of the resources, and enough of each that it has.
    """
    only = ContainerSpec(name="", wants=wants)
    spec = PodSpec(
        name=PodName("", ""),
        uid="",
        containers=(only,),
        strategy=strategy,
        rails=rails,
        require=require,
    )
    resource, size = next(want for want in wants.items() if want[0] in free)
    container = Container(wants=wants, holds=holds or {}, pod_wants=wants, pod_spec=spec)
    return ContainerRequest(
        resource=resource, size=size, available=free[resource], container=container, free=free
    )


def free_ids(resources: Resources, busy: Collection[str] = (), *, sick_too: bool = False) -> Grants:
    """The advertised IDs of all but the `busy` devices."""
    return {
        resource: frozenset(
            entry.id
            for entry in advertised.entries.values()
            if entry.device.id not in busy and (entry.healthy or sick_too)
        )
        for resource, advertised in resources.placeable.items()
    }
