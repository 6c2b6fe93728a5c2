"""Picks the strategy, plans a container's units with it, and falls back to `topology`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from msgspec import Struct, structs

from devplugin.config import Pipeline
from devplugin.model import Container, NoFit, Role
from devplugin.placement.candidates import (
    Choices,
    CountedRequest,
    Counts,
    container_choices,
    narrowed,
    pod_choices,
    to_request,
)
from devplugin.placement.companions import fixed_demands, measure
from devplugin.placement.request import Cause, Fallback
from devplugin.resources import AdvertisedResource, Mode, Resources
from devplugin.strategy.pipeline import PipelineStep, Strategy, bind, prepare
from devplugin.strategy.registry import compose

Strategies = Mapping[str, Strategy]

# What a mode adds after the strategy's own stages, and keeps when the strategy has failed.
_SHARING = {
    Mode.SHARED: (compose("", Pipeline(sorters=("least-used",))),),
    Mode.PACKED: (compose("", Pipeline(sorters=("tightest",))),),
    Mode.MEMORY: (compose("", Pipeline(sorters=("tightest",))),),
}
_UNDIVIDED = (compose("", Pipeline(filters=("room",))),)
_ON_RAILS = (compose("", Pipeline(filters=("on-rails",))),)


class Plan(Struct, frozen=True):
    """A container's units of every resource. It has none if they cannot be placed."""

    units: Counts
    strategy: str = "none"
    optimal: bool = False
    steps: tuple[PipelineStep, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()


class Stages(Struct, frozen=True):
    """The strategies that apply to one request."""

    binding: Strategy
    preparing: Mapping[str, tuple[Strategy, ...]]
    """By resource, those whose filters and sorters apply."""


def plan(
    request: CountedRequest,
    resources: Resources,
    strategies: Strategies,
    instead: Fallback | None = None,
) -> Plan:
    """Plans with the chosen strategy, or else with plain `topology`. It never raises.

    With `instead`, the chosen strategy is passed over for that reason.
    """
    if instead is None:
        stages = stages_for(request.container, request.resource, resources, strategies)
        name = stages.binding.name
        try:
            if isinstance(made := _plan(request, resources, stages), Plan):
                skipped = (
                    Fallback(Cause.NO_FIT, f"{step.stage} would leave too few of {step.resource}")
                    for step in made.steps
                    if step.skipped and step.resource == request.resource
                )
                return structs.replace(made, fallbacks=tuple(skipped))
            instead = Fallback(Cause.NO_FIT, f"{name}: {made.reason}")
        except Exception as error:
            instead = Fallback(Cause.STRATEGY_FAILED, f"{name}: {error!r}")
    bare = Stages(strategies["topology"], dict.fromkeys(resources.placeable, ()))
    try:
        made = _plan(request, resources, bare)
    except Exception as error:
        return Plan({}, fallbacks=(instead, Fallback(Cause.INTERNAL_ERROR, repr(error))))
    made = made if isinstance(made, Plan) else Plan({})
    return structs.replace(made, fallbacks=(instead,))


def stages_for(
    container: Container, resource: str, resources: Resources, strategies: Strategies
) -> Stages:
    """Picks the strategies: the resources' own, and the one that the pod's annotation names.

    The annotation picks the binder and adds stages. It cannot lift the operator's.
    """
    own = {r: strategies[advertised.strategy] for r, advertised in resources.placeable.items()}
    asked_for = container.pod_spec.strategy if container.pod_spec else None
    if annotated := strategies.get(asked_for or ""):
        both = {r: (s,) if s is annotated else (annotated, s) for r, s in own.items()}
        return Stages(annotated, both)
    wanted = (s for r, s in own.items() if r in container.pod_wants or r == resource)
    return Stages(next(wanted, strategies["topology"]), {r: (s,) for r, s in own.items()})


def _plan(request: CountedRequest, resources: Resources, stages: Stages) -> Plan | NoFit:
    """Plans the whole pod, and then this container within the pod's set."""
    place = partial(_place, request, resources, stages)
    container, choices = request.container, container_choices(request, resources)
    has_company = any(request.siblings.values()) or any(request.reusable.values())
    is_alone = container.pod_wants == container.wants and not has_company
    if is_alone or (whole := pod_choices(request, resources, choices)) == choices:
        return place(choices, request.free, request.siblings)
    pod = place(whole, request.free, {})
    if isinstance(pod, NoFit):
        return place(choices, request.free, request.siblings)
    # The leftovers that matter now are the other containers' share.
    share = {resource: request.free[resource] & units for resource, units in pod.units.items()}
    confined = narrowed(choices, pod.units, request.siblings, resources)
    if isinstance(within := place(confined, share, request.siblings), NoFit):
        return within
    within = structs.replace(within, optimal=within.optimal and pod.optimal, steps=pod.steps)
    if container.spec and container.spec.role is Role.INIT:
        return within
    # The pod's set counts pairs that span containers, which neither can use. So being near its
    # siblings must not cost a container its own NVLink, near NICs or NUMA locality.
    if isinstance(alone := place(choices, request.free, request.siblings), NoFit):
        return within
    return max(within, alone, key=lambda each: measure(resources, container, each.units).locality)


def _place(
    request: CountedRequest,
    resources: Resources,
    stages: Stages,
    choices: Choices,
    free: Counts,
    siblings: Counts,
) -> Plan | NoFit:
    """Runs the filters, the sorters and the binder once, for these choices."""
    spec = request.container.pod_spec
    rails = _ON_RAILS if spec and "rails" in spec.required else ()  # then NVLink comes second
    preparing = {
        r: rails + stages.preparing[r] + _for_sharing(resources.placeable[r]) for r in choices
    }
    public = to_request(request.container, choices, resources, free, siblings)
    prepared, steps = prepare(public, preparing)
    if fixed := fixed_demands(resources, request.container):
        prepared = replace(prepared, demands=prepared.demands + fixed)
    placement = bind(prepared, stages.binding.binder.stage)
    if isinstance(placement, NoFit):
        return placement
    units = {resource: +Counter(placement.grants[resource]) for resource in choices}
    return Plan(units, stages.binding.name, placement.optimal is True, steps)


def _for_sharing(advertised: AdvertisedResource) -> tuple[Strategy, ...]:
    return _SHARING.get(advertised.mode, ()) + (_UNDIVIDED if advertised.undivided else ())
