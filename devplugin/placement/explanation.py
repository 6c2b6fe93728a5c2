"""An outcome in plain data, for people and programs. Public: fields may be added, never changed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, fields

from msgspec.structs import replace

from devplugin.model.quality import Quality, leftovers
from devplugin.model.snapshot import UnixTime
from devplugin.placement.companions import all_devices
from devplugin.placement.decide import decide
from devplugin.placement.outcome import Outcome
from devplugin.placement.rails import rail_devices
from devplugin.placement.request import Cause, Decision, Fallback
from devplugin.strategy.pipeline import PipelineStep


@dataclass(frozen=True, kw_only=True)
class RunnerUp:
    """The second best placement, and what it lost on."""

    devices: Mapping[str, Sequence[str]]
    quality: Quality
    lost_on: str
    """The first field of `quality` that differs, or `leftovers`, `order` or `strategy`."""


def rivals(outcome: Outcome) -> Iterator[Decision]:
    """Yields the plan that results from barring each of the winner's devices in turn.

    Any other set lacks one of those, so the runner-up is the best of these plans. Each costs one
    search, and a caller that must stay responsive can pause between them.
    """
    for decision in outcome.decisions[:1]:
        for device in sorted(outcome.resources.devices(decision.plan)):
            request = replace(decision.request, barred=device)
            yield decide(request, outcome.resources, outcome.strategies)


def runner_up(outcome: Outcome, among: Iterable[Decision]) -> RunnerUp | None:
    resources, machine = outcome.resources, outcome.resources.machine
    plans = {all_devices(resources, outcome.container, rival.plan): rival.plan for rival in among}
    if not plans:
        return None
    winner = outcome.decisions[0]
    won = all_devices(resources, outcome.container, winner.plan)
    idle = resources.devices(winner.request.free)
    rails = rail_devices(resources, outcome.container.pod_spec)

    def standing(devices: frozenset[str]) -> tuple[tuple[float, ...], ...]:
        in_order = tuple(device in devices for device in machine.devices)
        return (
            Quality.of(machine, devices, rails).rank,
            leftovers(machine, idle - devices),
            in_order,
        )

    second = max(plans.keys() - {won}, key=standing, default=None)
    if second is None:
        return None
    quality, ours, theirs = Quality.of(machine, second, rails), standing(won), standing(second)
    if ours < theirs:
        lost_on = "strategy"  # its stages, or the pod's other containers, overruled `topology`
    elif ours[0] != theirs[0]:
        values = zip(
            fields(Quality), astuple(Quality.of(machine, won, rails)), astuple(quality), strict=True
        )
        lost_on = next(field.name for field, a, b in values if a != b)
    else:
        lost_on = "leftovers" if ours[1] != theirs[1] else "order"
    return RunnerUp(devices=resources.names(plans[second]), quality=quality, lost_on=lost_on)


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """One container's placement, as `explain` and `status` print it."""

    version: int = 1
    time: UnixTime | None
    pod: str | None
    container: str | None
    strategy: str
    """`kubelet` if the kubelet chose without asking."""
    devices: Mapping[str, Sequence[str]]
    """Names by resource."""
    optimal: bool
    """Whether it is proven the best of what was free."""
    quality: Quality
    on_idle_node: Quality | None
    shortfall: Sequence[str]
    runner_up: RunnerUp | None
    steps: Sequence[PipelineStep]
    """With candidates by name."""
    fallbacks: Sequence[Fallback]


def explain(outcome: Outcome, rivals: Iterable[Decision], time: float | None = None) -> Explanation:
    container, decisions = outcome.container, outcome.decisions
    return Explanation(
        time=time,
        pod=str(container.pod) if container.pod else None,
        container=container.spec.name if container.spec else None,
        strategy=outcome.strategy,
        devices=outcome.names,
        optimal=_is_proven(outcome),
        quality=outcome.quality,
        on_idle_node=outcome.on_idle_node,
        shortfall=outcome.shortfall,
        runner_up=runner_up(outcome, rivals),
        steps=[_named(step, outcome) for decision in decisions[:1] for step in decision.steps],
        fallbacks=outcome.fallbacks,
    )


def _is_proven(outcome: Outcome) -> bool:
    """Whether the container got just the first plan, proven on the facts and not on a guess."""
    if not outcome.decisions or any(f.cause is Cause.NO_POD_RESOURCES for f in outcome.fallbacks):
        return False
    first, placeable = outcome.decisions[0], outcome.resources.placeable
    planned = {resource: frozenset(ids) for resource, ids in first.plan.items()}
    held = {resource: ids for resource, ids in outcome.holds.items() if resource in placeable}
    kubelet_chose_some = not placeable.keys().isdisjoint(first.request.container.holds)
    return first.optimal and planned == held and not kubelet_chose_some


def _named(step: PipelineStep, outcome: Outcome) -> PipelineStep:
    advertised = outcome.resources.placeable.get(step.resource)
    known = advertised.names if advertised else {}  # the config may have changed in between
    names = (known.get(c, c) for c in step.candidates)
    return replace(step, candidates=tuple(names))
