"""Between the kubelet's advertised IDs and a strategy's candidates, in both directions."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from devplugin.model import Candidate, Demand, Grants, Placement, Request
from devplugin.offers import Mode, Offer, Offers
from devplugin.planner.packing import viable
from devplugin.planner.records import Question

_NONE: frozenset[str] = frozenset()


class Ask(NamedTuple):
    """So many of `ids`, with `must` among them."""

    units: int
    ids: frozenset[str]
    must: frozenset[str]


Asks = Mapping[str, Ask]


def container_asks(question: Question, offers: Offers) -> Asks:
    """What the kubelet has asked, and will ask, for this container. What it holds is fixed."""
    subject, asks = question.subject, {}
    for resource, offer in offers.resources.items():
        if resource == question.resource:
            asks[resource] = Ask(question.size, question.available, question.must_include)
        elif held := subject.holds.get(resource):
            asks[resource] = Ask(len(held), held, held)
        elif units := subject.wants.get(resource):
            asks[resource] = foreseen(question, offer, units, subject.reusable.get(resource, _NONE))
        if offer.mode is Mode.MEMORY and resource in asks:
            asks[resource] = _leaving_room(asks[resource], offer, question)
    return _on_offer(asks, offers, question.barred)


def _leaving_room(ask: Ask, offer: Offer, question: Question) -> Ask:
    """Confines a container's GPU memory to the GPUs that leave room for the rest of its pod."""
    spec, container = question.subject.spec, question.subject.container
    if ask.must or not spec or not container or len(spec.containers) < 2:
        return ask
    containers = spec.containers[spec.containers.index(container) :]
    # A topology hint confines this container. The later ones may get hints of their own.
    for reach in dict.fromkeys([ask.ids, ask.ids | question.free.get(offer.resource, _NONE)]):
        gpu_of = {i: offer.entries[i].candidate_id for i in reach if i in offer.entries}
        gpus = viable(Counter(gpu_of.values()), containers, offer.resource)
        if ids := frozenset(i for i in ask.ids if gpu_of.get(i) in gpus):
            return ask._replace(ids=ids)
    return ask


def pod_asks(question: Question, offers: Offers, container: Asks) -> Asks:
    """The same for all of the pod's containers together."""
    subject = question.subject
    asks: dict[str, Ask] = {}
    for resource, offer in offers.resources.items():
        if offer.mode in (Mode.MEMORY, Mode.PACKED):  # their containers may well share a GPU
            asks |= {resource: container[resource]} if resource in container else {}
        elif units := subject.pod_wants.get(resource):
            held = _NONE.union(*(g.get(resource, ()) for g in (subject.reusable, subject.siblings)))
            own = container.get(resource, Ask(0, _NONE, _NONE))
            must = held | own.must
            if resource == question.resource:
                ids = own.ids
            else:
                ids = own.ids | foreseen(question, offer, units, must).ids
            asks[resource] = Ask(max(units, len(must)), ids | must, must)
    return _on_offer(asks, offers, question.barred)


def narrowed(asks: Asks, plan: Mapping[str, Iterable[str]]) -> Asks:
    """Each ask confined to the plan's IDs, where those are enough."""
    within = {}
    for resource, ask in asks.items():
        ids = ask.ids.intersection(plan.get(resource, ()))
        within[resource] = ask._replace(ids=ids | ask.must) if len(ids) >= ask.units else ask
    return within


def foreseen(question: Question, offer: Offer, units: int, reused: frozenset[str]) -> Ask:
    """As the kubelet chooses: reused devices first, then those on the hinted NUMA nodes."""
    if len(reused) >= units:
        return Ask(units, reused, _NONE)
    free = aligned = question.free.get(offer.resource, _NONE) | reused
    if hint := question.numa_hint:
        aligned = reused | {i for i in free - reused if offer.entries[i].numa_node in hint}
    return Ask(units, aligned, reused) if len(aligned) >= units else Ask(units, free, aligned)


def _on_offer(asks: Asks, offers: Offers, barred: str | None) -> Asks:
    """Without IDs that are no longer offered, and for no more than there is."""
    known = {}
    for resource, (units, ids, must) in asks.items():
        entries = offers.resources[resource].entries
        gone = ids.difference(entries)
        if barred:
            rest = must | {i for i in ids - gone if entries[i].device.id != barred}
            ids, gone = (rest, gone & must) if len(rest) >= units else (ids, gone)
        if (units := min(units - len(must & gone), len(ids) - len(gone))) > 0:
            known[resource] = Ask(units, ids - gone, must - gone)
    return known


def to_request(asks: Asks, offers: Offers, free: Grants, siblings: Grants) -> Request:
    demands = (_demand(ask, offers.resources[resource]) for resource, ask in asks.items())
    busy = {
        entry.device.id
        for resource, offer in offers.resources.items()
        for entry in offer.entries.values()
        if entry.id not in free.get(resource, _NONE)
    }
    return Request(
        machine=offers.machine,
        demands=tuple(demands),
        idle=offers.devices(free) - busy,
        siblings=offers.devices(siblings),
    )


def _demand(ask: Ask, offer: Offer) -> Demand:
    free = Counter([offer.entries[i].candidate_id for i in ask.ids])
    must = Counter([offer.entries[i].candidate_id for i in ask.must])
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
        for name, whole in offer.candidates.items()
        if name in free
    ]
    return Demand(
        resource=offer.resource,
        units=ask.units,
        candidates=tuple(candidates),
        undivided=offer.mode is Mode.MEMORY,
    )


def to_ids(placement: Placement, asks: Asks, offers: Offers) -> dict[str, tuple[str, ...]]:
    plan = {}
    for resource, ask in asks.items():
        entries, left = offers.resources[resource].entries, dict(placement.grants[resource])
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
