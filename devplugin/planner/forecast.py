"""What a kubelet and its plugin would make of a whole pod."""

from collections.abc import Mapping
from dataclasses import replace

from devplugin.admission import Subject
from devplugin.model import Grants, NoFit, PodSpec, TopologyManager
from devplugin.offers import Mode, Offers
from devplugin.planner import numa
from devplugin.planner.decide import Strategies, decide
from devplugin.planner.records import Question
from devplugin.planner.requests import foreseen

_NONE: frozenset[str] = frozenset()


def forecast(
    spec: PodSpec, offers: Offers, strategies: Strategies, manager: TopologyManager, free: Grants
) -> Mapping[str, Grants] | NoFit:
    """Each container's IDs by its name, or why the node would fail the pod."""
    held: dict[str, Grants] = {}
    hint: numa.Hint | NoFit = None
    for container in spec.containers:
        wanted = [resource for resource in offers.resources if resource in container.wants]
        if not wanted:
            continue
        subject = Subject.of(spec, container, held)
        for resource in wanted:
            if (
                len(free[resource] | subject.reusable.get(resource, _NONE))
                < subject.wants[resource]
            ):
                return NoFit(reason=f"too little {resource} is free")
        if manager.scope == "container":
            hint = numa.hint(manager.policy, offers, subject.wants, free, subject.reusable)
        elif not held:
            hint = numa.hint(manager.policy, offers, subject.pod_wants, free, {})
        if isinstance(hint, NoFit):
            return hint
        plan = decide(_question(wanted[0], subject, offers, free, hint), offers, strategies).plan
        for resource, ids in plan.items():
            if why := (offer := offers.resources[resource]).refusal(ids):
                lacks_room = offer.mode is Mode.MEMORY
                return NoFit(
                    reason=f"no single GPU has room for its {resource}" if lacks_room else why
                )
        held[container.name] = {resource: frozenset(ids) for resource, ids in plan.items()}
        free = {resource: ids.difference(plan.get(resource, ())) for resource, ids in free.items()}
    return held


def _question(
    resource: str, subject: Subject, offers: Offers, free: Grants, hint: numa.Hint
) -> Question:
    """The first call's plan is the container's, for its later calls complete that same plan."""
    size, reused = subject.wants[resource], subject.reusable.get(resource, _NONE)
    question = Question(
        resource=resource, size=size, available=_NONE, subject=subject, free=free, numa_hint=hint
    )
    ask = foreseen(question, offers.resources[resource], size, reused)
    return replace(question, available=ask.ids, must_include=ask.must)
