"""Answers one of the kubelet's calls: counts its IDs, plans in units, and names the IDs again."""

from collections import Counter

from msgspec.structs import replace

from devplugin.model import Request
from devplugin.model.errors import unknown
from devplugin.placement.candidates import Choice, CountedRequest
from devplugin.placement.planner import Strategies, plan, stages_for
from devplugin.placement.request import Cause, ContainerRequest, Decision, Fallback
from devplugin.resources import AdvertisedResource, Resources
from devplugin.strategy.binders import TopologyBinder

_NONE: frozenset[str] = frozenset()


def decide(
    request: ContainerRequest,
    resources: Resources,
    strategies: Strategies,
    instead: Fallback | None = None,
) -> Decision:
    """Places a container, falling back to plain `topology` and then to any valid set.

    It never raises. With `instead`, the chosen strategy is passed over for that reason.
    """
    fallbacks = list(request.fallbacks)
    asked_for = request.container.pod_spec.strategy if request.container.pod_spec else None
    if asked_for is not None and asked_for not in strategies:
        message = unknown("strategy", asked_for[:63], strategies)
        fallbacks.append(Fallback(Cause.UNKNOWN_STRATEGY, message))
    made = plan(_counted(request, resources), resources, strategies, instead)
    ids = {r: _ids(request, resources.placeable[r], units) for r, units in made.units.items()}
    if len(answer := ids.get(request.resource, ())) < request.size:
        ids[request.resource] = _completed(request, answer)
    return Decision(
        request=request,
        plan=ids,
        strategy=made.strategy,
        optimal=made.optimal,
        steps=made.steps,
        fallbacks=(*fallbacks, *made.fallbacks),
    )


def from_plan(earlier: Decision, request: ContainerRequest) -> Decision | None:
    """Answers a container's later call from its earlier plan. None if it must be placed again.

    The plan stands if the kubelet has followed it so far, and now allows the rest of it and offers
    nothing that it did not foresee. A plan with a fallback is not passed on.
    """
    resource, before, holds = request.resource, earlier.request, request.container.holds
    if earlier.fallbacks or any(step.skipped for step in earlier.steps):
        return None
    planned = frozenset(earlier.plan.get(resource, ()))
    foreseen = before.free.get(resource, _NONE) | before.container.reusable.get(resource, _NONE)
    is_followed = all(holds[r] == set(ids) for r, ids in earlier.plan.items() if r in holds)
    is_allowed = len(planned) == request.size and request.must_include <= planned
    is_best = planned <= request.available <= foreseen and request.numa_hint == before.numa_hint
    return replace(earlier, request=request) if is_followed and is_allowed and is_best else None


def third_party_strategies(
    request: ContainerRequest, resources: Resources, strategies: Strategies
) -> frozenset[str]:
    """The names of the strategies with third-party stages that `decide` would run."""
    stages = stages_for(request.container, request.resource, resources, strategies)
    return frozenset(
        strategy.name
        for resource, chosen in stages.preparing.items()
        if resource in request.container.pod_wants or resource == request.resource
        for strategy in chosen
        if strategy.third_party
    )


def warm_up(resources: Resources) -> None:
    """Has `topology` index a new machine now, and not while the kubelet waits."""
    TopologyBinder().bind(Request(machine=resources.machine, demands=()))


def _counted(request: ContainerRequest, resources: Resources) -> CountedRequest:
    container, known, free, reusable, siblings = request.container, {}, {}, {}, {}
    for resource, advertised in resources.placeable.items():
        held, passed_on, kept = (
            grants.get(resource, _NONE)
            for grants in (container.holds, container.reusable, container.siblings)
        )
        spare = request.free.get(resource, _NONE).difference(held, passed_on, kept)
        free[resource] = advertised.count(spare)
        reusable[resource], siblings[resource] = advertised.count(passed_on), advertised.count(kept)
        if resource == request.resource:
            must = advertised.count(request.must_include)
            withdrawn = len(request.must_include) - must.total()
            among = advertised.count(request.available)
            known[resource] = Choice(request.size - withdrawn, among, must)
        elif held:
            units = advertised.count(held)
            known[resource] = Choice(units.total(), units, units)
    return CountedRequest(
        container=container,
        resource=request.resource,
        known=known,
        free=free,
        reusable=reusable,
        siblings=siblings,
        numa_hint=request.numa_hint,
        barred=request.barred,
    )


def _ids(
    request: ContainerRequest, advertised: AdvertisedResource, units: Counter[str]
) -> tuple[str, ...]:
    """Names so many units of each candidate, in PCI order. Those that the kubelet would force on
    the container are taken first.
    """
    resource, container = advertised.resource, request.container
    if resource == request.resource:
        sources = [request.must_include, request.available]
    else:
        in_order = container.holds, container.reusable, request.free
        sources = [grants.get(resource, _NONE) for grants in in_order]
    chosen: list[str] = []
    for candidate, ids in advertised.ids_by_candidate.items():
        if size := units[candidate]:
            usable = dict.fromkeys(each for source in sources for each in ids if each in source)
            taken = set(list(usable)[:size])
            chosen += filter(taken.__contains__, ids)
    return tuple(chosen)


def _completed(request: ContainerRequest, chosen: tuple[str, ...]) -> tuple[str, ...]:
    """Fills `chosen` up to a valid answer, even with IDs that we have withdrawn."""
    in_order = [*sorted(request.must_include), *chosen, *sorted(request.available)]
    return tuple(dict.fromkeys(in_order))[: request.size]
