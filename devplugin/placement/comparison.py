"""A running container's devices beside what we would have chosen. Public, like `explanation`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from devplugin.model import Grants, PodName
from devplugin.model.quality import Quality
from devplugin.placement import what_if
from devplugin.placement.companions import all_devices
from devplugin.placement.outcome import shortfall
from devplugin.placement.records import ContainerRequest, Decision
from devplugin.resources import Resources


@dataclass(frozen=True, kw_only=True)
class Comparison:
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
    resources: Resources, holds: Grants, free: Grants, strategy: str | None
) -> ContainerRequest | None:
    """The container's request again, with its own devices free. None if we would choose nothing."""
    ours = {r: ids for r, ids in holds.items() if r in resources.advertised}
    known = {r: ids for r, ids in ours.items() if ids <= resources.advertised[r].entries.keys()}
    if known.keys().isdisjoint(free):
        return None
    wants = {r: len(known[r]) for r in resources.advertised if r in known}
    freed = {r: ids.union(known.get(r, ())) for r, ids in free.items()}
    others = {r: ids for r, ids in holds.items() if r not in ours}
    return what_if.first_request(wants, freed, strategy, others)


def compare(
    pod: PodName, name: str, holds: Grants, decision: Decision, resources: Resources
) -> Comparison:
    has, would_get = (
        Quality.of(resources.machine, all_devices(resources, decision.request.container, ids))
        for ids in (holds, decision.plan)
    )
    return Comparison(
        pod=str(pod),
        container=name,
        devices=resources.names({resource: holds[resource] for resource in decision.plan}),
        quality=has,
        would_choose=resources.names(decision.plan),
        would_get=would_get,
        shortfall=shortfall(has, would_get),
    )
