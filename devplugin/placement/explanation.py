"""An outcome in plain data, for people and programs. Public: fields may be added, never changed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from devplugin.model.quality import Quality
from devplugin.placement.outcome import Outcome
from devplugin.placement.records import Cause, Decision, Fallback
from devplugin.placement.runner_up import RunnerUp, runner_up
from devplugin.strategy.pipeline import Step


@dataclass(frozen=True, kw_only=True)
class Explanation:
    version: int = 1
    time: float | None
    """Unix time."""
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
    steps: Sequence[Step]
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


def _named(step: Step, outcome: Outcome) -> Step:
    advertised = outcome.resources.placeable.get(step.resource)
    known = advertised.names if advertised else {}  # the config may have changed in between
    names = (known.get(c, c) for c in step.candidates)
    return replace(step, candidates=tuple(names))
