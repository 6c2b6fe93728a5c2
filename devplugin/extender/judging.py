"""Judges one pod on many nodes, within a time limit, beside the pods that are to come or go."""

import time
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from devplugin.extender.cache import NO_TIME, CachedPod, ClusterCache
from devplugin.extender.verdict import CannotTell, Fit, FreeDevices, PodRequest, Verdict
from devplugin.model import InputError, NoFit, PodSpec
from devplugin.placement.requirements import check_requirements

_RESERVED = NoFit(reason="the pod would take devices that a nominated pod needs")


def verdicts(
    cache: ClusterCache,
    pod: PodSpec,
    names: Iterable[str],
    seconds: float,
    arriving: Iterable[CachedPod] = (),
    gone: Mapping[str, Set[str]] = {},
) -> dict[str, Verdict]:
    """Judges the pod on each named node. Those left when the time is up are neutral.

    The `arriving` pods need room too. `gone` has, by node, the UIDs of pods to do without.
    """
    try:
        check_requirements(pod)
    except InputError as error:
        return dict.fromkeys(names, NoFit(reason=str(error)))
    now, deadline = time.time(), time.monotonic() + seconds
    applicant = _Applicant(cache, PodRequest.of(pod), pod.priority, deadline)
    arrivals: dict[str, list[CachedPod]] = {}
    for each in arriving:
        arrivals.setdefault(each.destination, []).append(each)

    found: dict[str, Verdict] = {}
    # By `id`, which is quicker than to hash what is free. That is kept, so that no `id` recurs.
    alike: dict[int, tuple[object, Verdict]] = {}
    for name in names:
        free = cache.free(name, now, deadline)
        if name in gone and not isinstance(free, CannotTell):
            free = cache.free_without(name, gone[name], deadline)
        if name in arrivals and not isinstance(free, CannotTell):
            found[name] = applicant.beside(free, arrivals[name])
            continue
        if id(free) not in alike:
            alike[id(free)] = free, applicant.alone(free)
        found[name] = alike[id(free)][1]
    return found


@dataclass(frozen=True)
class _Applicant:
    """The pod that is being judged."""

    cache: ClusterCache
    request: PodRequest
    priority: int
    deadline: float

    def alone(self, free: FreeDevices | CannotTell) -> Verdict:
        if isinstance(free, CannotTell):
            return free
        if time.monotonic() > self.deadline and not self.cache.judge.knows(free, self.request):
            return NO_TIME
        return self.cache.judge.verdict(free, self.request)

    def beside(self, free: FreeDevices, unbound: Sequence[CachedPod]) -> Verdict:
        """The verdict on a node that other pods are bound for.

        It may admit any of them first, so one order that suits all will do. But a preemptor that
        still waits would come second, and must not lose what it has evicted for.
        """
        as_last = self.alone(self.cache.after(free, unbound, self.deadline))
        is_outranked = any(each.priority > self.priority for each in unbound)
        if not isinstance(as_last, NoFit) and not is_outranked:
            return as_last
        if isinstance(as_first := self.alone(free), Fit):
            judge, theirs = self.cache.judge, [each.request for each in unbound]
            if judge.refusals(as_first.after, theirs) > judge.refusals(free, theirs):
                return _RESERVED
        return as_first
