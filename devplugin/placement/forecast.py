"""What a kubelet and its plugin would make of a whole pod."""

from collections.abc import Mapping
from dataclasses import replace

from devplugin.model import Container, Grants, NoFit, PodSpec, TopologyManager
from devplugin.placement import numa
from devplugin.placement.decide import Strategies, decide
from devplugin.placement.records import ContainerRequest
from devplugin.placement.requests import foreseen
from devplugin.resources import Mode, Resources

_NONE: frozenset[str] = frozenset()


def forecast(
    spec: PodSpec,
    resources: Resources,
    strategies: Strategies,
    manager: TopologyManager,
    free: Grants,
) -> Mapping[str, Grants] | NoFit:
    """Each container's IDs by its name, or why the node would fail the pod."""
    held: dict[str, Grants] = {}
    hint: numa.Hint | NoFit = None
    for each in spec.containers:
        wanted = [resource for resource in resources.placeable if resource in each.wants]
        if not wanted:
            continue
        container = Container.of(spec, each, held)
        for resource in wanted:
            if (
                len(free[resource] | container.reusable.get(resource, _NONE))
                < container.wants[resource]
            ):
                return NoFit(reason=f"too little {resource} is free")
        if manager.scope == "container":
            hint = numa.hint(manager.policy, resources, container.wants, free, container.reusable)
        elif not held:
            hint = numa.hint(manager.policy, resources, container.pod_wants, free, {})
        if isinstance(hint, NoFit):
            return hint
        plan = decide(
            _first_request(wanted[0], container, resources, free, hint), resources, strategies
        ).plan
        for resource, ids in plan.items():
            if why := (advertised := resources.placeable[resource]).refusal(ids):
                lacks_room = advertised.mode is Mode.MEMORY
                return NoFit(
                    reason=f"no single GPU has room for its {resource}" if lacks_room else why
                )
        held[each.name] = {resource: frozenset(ids) for resource, ids in plan.items()}
        free = {resource: ids.difference(plan.get(resource, ())) for resource, ids in free.items()}
    return held


def _first_request(
    resource: str, container: Container, resources: Resources, free: Grants, hint: numa.Hint
) -> ContainerRequest:
    """The first call's plan is the container's, for its later calls complete that same plan."""
    size, reused = container.wants[resource], container.reusable.get(resource, _NONE)
    request = ContainerRequest(
        resource=resource,
        size=size,
        available=_NONE,
        container=container,
        free=free,
        numa_hint=hint,
    )
    ask = foreseen(request, resources.placeable[resource], size, reused)
    return replace(request, available=ask.ids, must_include=ask.must)
