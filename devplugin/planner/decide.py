"""Picks the strategy, plans with it, and falls back until there is an answer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from devplugin.config import Pipeline
from devplugin.model import Grants, NoFit, Request, Role
from devplugin.model.errors import unknown
from devplugin.model.quality import Quality
from devplugin.offers import Mode, Offers
from devplugin.planner.companions import all_devices, fixed_demands
from devplugin.planner.records import Cause, Decision, Fallback, Question
from devplugin.planner.requests import Asks, container_asks, narrowed, pod_asks, to_ids, to_request
from devplugin.strategy.binders.topology import Topology
from devplugin.strategy.pipeline import Strategy, bind, prepare
from devplugin.strategy.registry import compose

Strategies = Mapping[str, Strategy]

# What a mode adds after the strategy's own stages, and keeps when the strategy has failed.
_SHARING = {
    Mode.SHARED: (compose("", Pipeline(sorters=("least-used",))),),
    Mode.PACKED: (compose("", Pipeline(sorters=("tightest",))),),
    Mode.MEMORY: (compose("", Pipeline(filters=("room",), sorters=("tightest",))),),
}


@dataclass(frozen=True)
class _Choice:
    binding: Strategy
    preparing: Mapping[str, tuple[Strategy, ...]]
    """By resource, those whose filters and sorters apply."""


def decide(
    question: Question, offers: Offers, strategies: Strategies, instead: Fallback | None = None
) -> Decision:
    """Never raises. With `instead`, the chosen strategy is passed over for that reason."""
    fallbacks = list(question.fallbacks)
    asked_for = question.subject.spec.strategy if question.subject.spec else None
    if asked_for is not None and asked_for not in strategies:
        message = unknown("strategy", asked_for[:63], strategies)
        fallbacks.append(Fallback(Cause.UNKNOWN_STRATEGY, message))
    if instead is None:
        choice = _choose(question, offers, strategies)
        name = choice.binding.name
        try:
            outcome = _plan(question, offers, choice)
            if isinstance(outcome, Decision):
                fallbacks += (
                    Fallback(Cause.NO_FIT, f"{step.stage} would leave too few of {step.resource}")
                    for step in outcome.steps
                    if step.skipped and step.resource == question.resource
                )
                return replace(outcome, fallbacks=tuple(fallbacks)) if fallbacks else outcome
            instead = Fallback(Cause.NO_FIT, f"{name}: {outcome.reason}")
        except Exception as error:
            instead = Fallback(Cause.STRATEGY_FAILED, f"{name}: {error!r}")
    fallbacks.append(instead)
    try:
        bare = _Choice(strategies["topology"], dict.fromkeys(offers.resources, ()))
        outcome = _plan(question, offers, bare)
        if isinstance(outcome, Decision):
            return replace(outcome, fallbacks=tuple(fallbacks))
    except Exception as error:
        fallbacks.append(Fallback(Cause.INTERNAL_ERROR, repr(error)))
    plan = {question.resource: _completed(question, ())}
    return Decision(question=question, plan=plan, strategy="none", fallbacks=tuple(fallbacks))


def third_party_strategies(
    question: Question, offers: Offers, strategies: Strategies
) -> frozenset[str]:
    """The names of those whose stages from other packages `decide` would run."""
    choice = _choose(question, offers, strategies)
    return frozenset(
        strategy.name
        for resource, chosen in choice.preparing.items()
        if resource in question.subject.pod_wants or resource == question.resource
        for strategy in chosen
        if strategy.third_party
    )


def warm_up(offers: Offers) -> None:
    """Has `topology` index a new machine now, and not while the kubelet waits."""
    Topology().bind(Request(machine=offers.machine, demands=()))


def _choose(question: Question, offers: Offers, strategies: Strategies) -> _Choice:
    """A pod's annotation picks the binder and adds stages; it cannot lift the operator's."""
    subject = question.subject
    own = {resource: strategies[offer.strategy] for resource, offer in offers.resources.items()}
    if annotated := strategies.get(subject.spec.strategy or "") if subject.spec else None:
        both = {r: (s,) if s is annotated else (annotated, s) for r, s in own.items()}
        return _Choice(annotated, both)
    wanted = (s for r, s in own.items() if r in subject.pod_wants or r == question.resource)
    return _Choice(next(wanted, strategies["topology"]), {r: (s,) for r, s in own.items()})


def _plan(question: Question, offers: Offers, choice: _Choice) -> Decision | NoFit:
    """Plans the whole pod, and then this container within the pod's set."""
    place = partial(_place, question, offers, choice)
    subject, asks = question.subject, container_asks(question, offers)
    single = subject.pod_wants == subject.wants and not subject.siblings and not subject.reusable
    if single or (whole := pod_asks(question, offers, asks)) == asks:
        return place(asks, question.free, subject.siblings)
    pod = place(whole, question.free, {})
    if isinstance(pod, NoFit):
        return place(asks, question.free, subject.siblings)
    # The leftovers that matter now are the other containers' share.
    share = {r: question.free[r].intersection(ids) for r, ids in pod.plan.items() if r in whole}
    within = place(narrowed(asks, pod.plan), share, subject.siblings)
    if isinstance(within, NoFit):
        return within
    within = replace(within, optimal=within.optimal and pod.optimal, steps=pod.steps)
    if subject.container and subject.container.role is Role.INIT:
        return within
    # The pod's set counts pairs that span containers, which neither can use. So being near its
    # siblings must not cost a container its own NVLink, near NICs or NUMA locality.
    alone = place(asks, question.free, subject.siblings)
    if isinstance(alone, Decision) and _locality(alone, offers) > _locality(within, offers):
        return alone
    return within


def _locality(decision: Decision, offers: Offers) -> tuple[float, ...]:
    devices = all_devices(offers, decision.question.subject, decision.plan)
    return Quality.of(offers.machine, devices).locality


def _place(
    question: Question, offers: Offers, choice: _Choice, asks: Asks, free: Grants, siblings: Grants
) -> Decision | NoFit:
    preparing = {r: choice.preparing[r] + _SHARING.get(offers.resources[r].mode, ()) for r in asks}
    request, steps = prepare(to_request(asks, offers, free, siblings), preparing)
    if fixed := fixed_demands(offers, question.subject):
        request = replace(request, demands=request.demands + fixed)
    placement = bind(request, choice.binding.binder.stage)
    if isinstance(placement, NoFit):
        return placement
    plan = to_ids(placement, asks, offers)
    if len(answer := plan.get(question.resource, ())) < question.size:
        plan[question.resource] = _completed(question, answer)
    return Decision(
        question=question,
        plan=plan,
        strategy=choice.binding.name,
        optimal=placement.optimal is True,
        steps=steps,
    )


def _completed(question: Question, chosen: tuple[str, ...]) -> tuple[str, ...]:
    """A valid answer, even from IDs that we have stopped offering since the kubelet last heard."""
    in_order = [*sorted(question.must_include), *chosen, *sorted(question.available)]
    return tuple(dict.fromkeys(in_order))[: question.size]
