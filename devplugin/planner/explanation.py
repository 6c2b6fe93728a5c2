"""An outcome in plain data, for people and programs. Public: fields may be added, never changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from devplugin.model.quality import Quality
from devplugin.planner.outcome import Outcome
from devplugin.planner.records import Fallback
from devplugin.strategy.pipeline import Step


@dataclass(frozen=True, kw_only=True)
class Explanation:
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
    steps: Sequence[Step]
    fallbacks: Sequence[Fallback]


def explain(outcome: Outcome, time: float | None = None) -> Explanation:
    subject, decisions = outcome.subject, outcome.decisions
    followed = all(frozenset(d.answer) == outcome.holds.get(d.question.resource) for d in decisions)
    return Explanation(
        time=time,
        pod=str(subject.pod) if subject.pod else None,
        container=subject.container.name if subject.container else None,
        strategy=outcome.strategy,
        devices=outcome.names,
        optimal=bool(decisions) and followed and all(d.optimal for d in decisions),
        quality=outcome.quality,
        on_idle_node=outcome.on_idle_node,
        shortfall=outcome.shortfall,
        steps=decisions[0].steps if decisions else (),
        fallbacks=outcome.fallbacks,
    )
