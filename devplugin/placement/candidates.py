"""What a container may choose from, as units of candidates.

The units of one candidate are alike, so they are counted and not named. A plan thus costs the same
for a GPU's memory in 80 units or in 8,000. On a `Counter`, `+` joins units that are distinct, and
`|` and `&` compare units of which one lot contains the other.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from devplugin.model import Candidate, Container, Demand, Request
from devplugin.placement.packing import viable, viable_apart
from devplugin.placement.rails import rail_devices
from devplugin.placement.request import NumaHint
from devplugin.resources import AdvertisedResource, Mode, Resources

Counts = Mapping[str, Counter[str]]
"""Units, by resource and by candidate."""


class Choice(NamedTuple):
    """What is to be chosen of one resource: `size` units `among` these, with `must` included."""

    size: int
    among: Counter[str]
    must: Counter[str]


Choices = Mapping[str, Choice]


class CountedRequest(Struct, frozen=True, kw_only=True):
    """A `ContainerRequest` in units. `free`, `reusable` and `siblings` have every resource."""

    container: Container
    resource: str
    known: Choices
    """The choice that the kubelet puts now, for `resource`, and those that it has settled."""
    free: Counts
    reusable: Counts
    siblings: Counts
    numa_hint: NumaHint = None
    barred: str | None = None


def container_choices(request: CountedRequest, resources: Resources) -> Choices:
    """What the kubelet has asked for this container, and what it is yet to ask.

    This is the look-ahead: a resource whose call is still to come is planned now, from the units
    that are likely free. One that the container already holds is fixed.
    """
    choices = {}
    for resource, advertised in resources.placeable.items():
        if resource in request.known:
            choice = request.known[resource]
        elif size := request.container.wants.get(resource):
            free, reused = request.free[resource], request.reusable[resource]
            choice = foreseen(advertised, size, free, reused, request.numa_hint)
        else:
            continue
        has_rule = advertised.undivided or advertised.distinct
        choices[resource] = _leaving_room(choice, advertised, request) if has_rule else choice
    return _within_reach(choices, resources, request.barred)


def _leaving_room(
    choice: Choice, advertised: AdvertisedResource, request: CountedRequest
) -> Choice:
    """Confines a container's units to the GPUs that leave room for the rest of its pod."""
    spec, own = request.container.pod_spec, request.container.spec
    is_settled = choice.must and advertised.undivided
    if is_settled or not spec or not own or len(spec.containers) < 2:
        return choice
    containers, resource = spec.containers[spec.containers.index(own) :], advertised.resource
    # A topology hint confines this container. The later ones may get hints of their own.
    anywhere = choice.among | (request.free[resource] + request.reusable[resource])
    for reach in [choice.among] if anywhere == choice.among else [choice.among, anywhere]:
        if advertised.undivided:
            gpus, needed = viable(reach, containers, resource), 1
        else:
            needed = choice.size - choice.must.total()
            free = _only(reach, reach.keys() - choice.must.keys())
            gpus = viable_apart(free, needed, sum(resource in c.wants for c in containers))
        if len(among := _only(choice.among, gpus)) >= needed:
            return choice._replace(among=among | choice.must)
    return choice


def pod_choices(request: CountedRequest, resources: Resources, own_choices: Choices) -> Choices:
    """Like `container_choices`, for all of the pod's containers together."""
    choices: dict[str, Choice] = {}
    for resource, advertised in resources.placeable.items():
        if not _is_planned_by_pod(advertised):
            choices |= {resource: own_choices[resource]} if resource in own_choices else {}
        elif size := request.container.pod_wants.get(resource):
            own = own_choices.get(resource, Choice(0, Counter(), Counter()))
            siblings, reusable = request.siblings[resource], request.reusable[resource]
            must, among = siblings + (reusable | own.must), siblings + (reusable | own.among)
            if resource != request.resource:
                free = request.free[resource]
                among |= foreseen(advertised, size, free, must, request.numa_hint).among
            choices[resource] = Choice(max(size, must.total()), among, must)
    return _within_reach(choices, resources, request.barred)


def _is_planned_by_pod(advertised: AdvertisedResource) -> bool:
    """Not so where containers may well share a GPU: a rule for each is none for the pod."""
    return not (advertised.mode in (Mode.MEMORY, Mode.PACKED) or advertised.replicas_on)


def narrowed(choices: Choices, plan: Counts, siblings: Counts, resources: Resources) -> Choices:
    """Confines each choice to what the pod's plan has left for it, where that is enough."""
    within = dict(choices)
    for resource in choices.keys() & plan.keys():
        choice, left = choices[resource], plan[resource]
        if _is_planned_by_pod(resources.placeable[resource]):
            left = left - siblings[resource]
        if (among := choice.among & left).total() >= choice.size:
            within[resource] = choice._replace(among=among | choice.must)
    return within


def foreseen(
    advertised: AdvertisedResource,
    size: int,
    free: Counter[str],
    reused: Counter[str],
    hint: NumaHint,
) -> Choice:
    """The choice that the kubelet will put to us for a resource that it has yet to ask about.

    It takes an init container's devices first, and then those on the hinted NUMA nodes.
    """
    if reused.total() >= size:
        return Choice(size, reused, Counter())
    hinted = (c for c in free if not hint or advertised.candidates[c].device.numa_node in hint)
    if (aligned := reused + _only(free, hinted)).total() >= size:
        return Choice(size, aligned, reused)
    return Choice(size, reused + free, aligned)


def _within_reach(choices: Choices, resources: Resources, barred: str | None) -> Choices:
    """The choices for no more units than there are, and without the barred device if possible."""
    possible = {}
    for resource, (size, among, must) in choices.items():
        if barred:
            candidates = resources.placeable[resource].candidates
            rest = must | _only(among, (c for c in among if candidates[c].device.id != barred))
            among = rest if rest.total() >= size else among
        if (size := min(size, among.total())) > 0:
            possible[resource] = Choice(size, among, must)
    return possible


def _only(units: Counter[str], candidates: Iterable[str]) -> Counter[str]:
    return Counter({each: units[each] for each in candidates if units[each]})


def to_request(
    container: Container, choices: Choices, resources: Resources, free: Counts, siblings: Counts
) -> Request:
    """The public `Request` that a strategy sees."""
    pod, spec = container.pod, container.pod_spec if container.pod else None
    demands = (
        _demand(choice, resources.placeable[resource]) for resource, choice in choices.items()
    )
    busy = {
        candidate.device.id
        for resource, advertised in resources.placeable.items()
        for candidate in advertised.candidates.values()
        if resource not in free or free[resource][candidate.id] < candidate.total
    }
    return Request(
        machine=resources.machine,
        demands=tuple(demands),
        idle=resources.devices(free) - busy,
        siblings=resources.devices(siblings),
        namespace=pod.namespace if pod else None,
        labels=spec.labels if spec else {},
        priority=spec.priority if spec else None,
        rails=rail_devices(resources, container.pod_spec) or frozenset(),
    )


def _demand(choice: Choice, advertised: AdvertisedResource) -> Demand:
    size, free, must = choice
    candidates = [
        whole
        if free[name] == whole.total and name not in must
        else Candidate(
            id=name,
            device=whole.device,
            free=free[name],
            total=whole.total,
            must_include=must[name],
        )
        for name, whole in advertised.candidates.items()
        if name in free
    ]
    return Demand(
        resource=advertised.resource,
        units=size,
        candidates=tuple(candidates),
        undivided=advertised.undivided,
        distinct=advertised.distinct,
    )
