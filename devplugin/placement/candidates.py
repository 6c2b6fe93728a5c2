"""Between the kubelet's advertised IDs and a strategy's candidates, in both directions."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from devplugin.model import Candidate, Demand, Grants, Placement, Request
from devplugin.placement.packing import viable
from devplugin.placement.request import ContainerRequest
from devplugin.resources import AdvertisedResource, Mode, Resources

_NONE: frozenset[str] = frozenset()


class Ask(NamedTuple):
    """So many of `ids`, with `must` among them."""

    units: int
    ids: frozenset[str]
    must: frozenset[str]


Asks = Mapping[str, Ask]


def container_asks(request: ContainerRequest, resources: Resources) -> Asks:
    """What the kubelet has asked, and will ask, for this container. What it holds is fixed."""
    container, asks = request.container, {}
    for resource, advertised in resources.placeable.items():
        if resource == request.resource:
            asks[resource] = Ask(request.size, request.available, request.must_include)
        elif held := container.holds.get(resource):
            asks[resource] = Ask(len(held), held, held)
        elif units := container.wants.get(resource):
            asks[resource] = foreseen(
                request, advertised, units, container.reusable.get(resource, _NONE)
            )
        if advertised.mode is Mode.MEMORY and resource in asks:
            asks[resource] = _leaving_room(asks[resource], advertised, request)
    return _on_offer(asks, resources, request.barred)


def _leaving_room(ask: Ask, advertised: AdvertisedResource, request: ContainerRequest) -> Ask:
    """Confines a container's GPU memory to the GPUs that leave room for the rest of its pod."""
    spec, own = request.container.pod_spec, request.container.spec
    if ask.must or not spec or not own or len(spec.containers) < 2:
        return ask
    containers = spec.containers[spec.containers.index(own) :]
    # A topology hint confines this container. The later ones may get hints of their own.
    for reach in dict.fromkeys([ask.ids, ask.ids | request.free.get(advertised.resource, _NONE)]):
        gpu_of = {i: advertised.entries[i].candidate_id for i in reach if i in advertised.entries}
        gpus = viable(Counter(gpu_of.values()), containers, advertised.resource)
        if ids := frozenset(i for i in ask.ids if gpu_of.get(i) in gpus):
            return ask._replace(ids=ids)
    return ask


def pod_asks(request: ContainerRequest, resources: Resources, own_asks: Asks) -> Asks:
    """The same for all of the pod's containers together."""
    container = request.container
    asks: dict[str, Ask] = {}
    for resource, advertised in resources.placeable.items():
        if advertised.mode in (Mode.MEMORY, Mode.PACKED):  # their containers may well share a GPU
            asks |= {resource: own_asks[resource]} if resource in own_asks else {}
        elif units := container.pod_wants.get(resource):
            held = _NONE.union(
                *(g.get(resource, ()) for g in (container.reusable, container.siblings))
            )
            own = own_asks.get(resource, Ask(0, _NONE, _NONE))
            must = held | own.must
            if resource == request.resource:
                ids = own.ids
            else:
                ids = own.ids | foreseen(request, advertised, units, must).ids
            asks[resource] = Ask(max(units, len(must)), ids | must, must)
    return _on_offer(asks, resources, request.barred)


def narrowed(asks: Asks, plan: Mapping[str, Iterable[str]]) -> Asks:
    """Each ask confined to the plan's IDs, where those are enough."""
    within = {}
    for resource, ask in asks.items():
        ids = ask.ids.intersection(plan.get(resource, ()))
        within[resource] = ask._replace(ids=ids | ask.must) if len(ids) >= ask.units else ask
    return within


def foreseen(
    request: ContainerRequest, advertised: AdvertisedResource, units: int, reused: frozenset[str]
) -> Ask:
    """As the kubelet chooses: reused devices first, then those on the hinted NUMA nodes."""
    if len(reused) >= units:
        return Ask(units, reused, _NONE)
    free = aligned = request.free.get(advertised.resource, _NONE) | reused
    if hint := request.numa_hint:
        aligned = reused | {i for i in free - reused if advertised.entries[i].numa_node in hint}
    return Ask(units, aligned, reused) if len(aligned) >= units else Ask(units, free, aligned)


def _on_offer(asks: Asks, resources: Resources, barred: str | None) -> Asks:
    """Without IDs that are no longer offered, and for no more than there is."""
    known = {}
    for resource, (units, ids, must) in asks.items():
        entries = resources.placeable[resource].entries
        gone = ids.difference(entries)
        if barred:
            rest = must | {i for i in ids - gone if entries[i].device.id != barred}
            ids, gone = (rest, gone & must) if len(rest) >= units else (ids, gone)
        if (units := min(units - len(must & gone), len(ids) - len(gone))) > 0:
            known[resource] = Ask(units, ids - gone, must - gone)
    return known


def to_request(asks: Asks, resources: Resources, free: Grants, siblings: Grants) -> Request:
    demands = (_demand(ask, resources.placeable[resource]) for resource, ask in asks.items())
    busy = {
        entry.device.id
        for resource, advertised in resources.placeable.items()
        for entry in advertised.entries.values()
        if entry.id not in free.get(resource, _NONE)
    }
    return Request(
        machine=resources.machine,
        demands=tuple(demands),
        idle=resources.devices(free) - busy,
        siblings=resources.devices(siblings),
    )


def _demand(ask: Ask, advertised: AdvertisedResource) -> Demand:
    free = Counter([advertised.entries[i].candidate_id for i in ask.ids])
    must = Counter([advertised.entries[i].candidate_id for i in ask.must])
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
        units=ask.units,
        candidates=tuple(candidates),
        undivided=advertised.mode is Mode.MEMORY,
    )


def to_ids(placement: Placement, asks: Asks, resources: Resources) -> dict[str, tuple[str, ...]]:
    plan = {}
    for resource, ask in asks.items():
        entries, left = resources.placeable[resource].entries, dict(placement.grants[resource])
        for forced in ask.must:
            left[entries[forced].candidate_id] -= 1
        chosen = []
        for entry in entries.values():
            if entry.id in ask.must:
                chosen.append(entry.id)
            elif entry.id in ask.ids and left.get(entry.candidate_id):
                left[entry.candidate_id] -= 1
                chosen.append(entry.id)
        plan[resource] = tuple(chosen)
    return plan
