"""From a pod's slots to its devices. Its containers are placed in turn, within one plan for all."""

import dataclasses
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from devplugin.frontends import Placed
from devplugin.frontends.dra.claims import Consumer
from devplugin.model import Container, ContainerSpec, Grants, PodName, PodSpec, Role
from devplugin.model.claims import ClaimedSlot
from devplugin.model.pods import merged
from devplugin.node.allocations import Allocation
from devplugin.placement import ContainerRequest, Decision

_NOBODY = Consumer(PodSpec(name=PodName("", ""), uid="", containers=()), {}, {})


class User(NamedTuple):
    """A container, and the slots that it uses."""

    spec: ContainerSpec
    slots: frozenset[ClaimedSlot]
    variables: frozenset[str] = frozenset()
    """The names in its own `env`."""


def users_of(slots: Collection[ClaimedSlot], consumer: Consumer | None) -> list[User]:
    """The containers that use any of these slots, in the order in which to place them.

    Those that keep running come first, and one that uses a part of another's slots before that
    other. Slots that no container uses are held all the same, by a last user without a name.
    """
    consumer, users = consumer or _NOBODY, []
    for container in consumer.spec.containers:
        uses = consumer.uses.get(container.name, set())
        if own := [s for s in slots if uses & {(s.claim.name, ""), (s.claim.name, s.request)}]:
            users.append(User(container, frozenset(own), consumer.variables[container.name]))
    ordered = sorted(
        users, key=lambda u: (u.spec.role is Role.INIT, sum(o.slots < u.slots for o in users))
    )
    if unused := frozenset(slots).difference(*(user.slots for user in users)):
        ordered.append(User(ContainerSpec(name="", role=Role.INIT, wants={}), unused))
    return ordered


async def plan(
    wanted: Mapping[ClaimedSlot, str],
    settled: Mapping[ClaimedSlot, Allocation],
    consumer: Consumer | None,
    strategy: str | None,
    free: Grants,
    decide: Callable[[ContainerRequest], Awaitable[Decision]],
) -> tuple[dict[ClaimedSlot, str], list[Placed]]:
    """Returns the ID of each slot's device, and an account of each container's placement.

    `wanted` has the resource of each empty slot, and `free` must be enough for those. The pod's
    `settled` slots are prepared already, as a shared claim's may be.
    """
    resources = {slot: record.resource for slot, record in settled.items()} | dict(wanted)
    chosen, placed = {slot: min(record.ids) for slot, record in settled.items()}, []

    def count(slots: Iterable[ClaimedSlot]) -> Counter[str]:
        return Counter(sorted(resources[slot] for slot in slots))

    def ids(slots: Iterable[ClaimedSlot]) -> Grants:
        return merged({resources[s]: frozenset([chosen[s]])} for s in slots if s in chosen)

    users = users_of(resources, consumer)
    running = [s for user in users if user.spec.role is not Role.INIT for s in user.slots]
    specs = tuple(replace(user.spec, wants=count(user.slots)) for user in users)
    pod = dataclasses.replace((consumer or _NOBODY).spec, containers=specs, strategy=strategy)
    for user, spec in zip(users, specs, strict=True):
        together, own = user.slots.union(running), ids(user.slots)
        container = Container(
            wants=spec.wants,
            reusable=own,
            siblings=ids(together - user.slots),
            pod_wants=count(together),
            pod=pod.name if consumer else None,
            pod_spec=pod,
            spec=spec,
        )
        taken = set(chosen.values())
        left = {resource: among - taken for resource, among in free.items()}
        decision = await decide(_first_request(container, left))
        for resource, planned in decision.plan.items():
            empty = [s for s in resources if s in user.slots and s not in chosen]
            new = (each for each in planned if each not in taken)
            chosen |= zip((s for s in empty if resources[s] == resource), new, strict=True)
        placed.append(Placed(container, ids(user.slots), (decision,)))
    return chosen, placed


def _first_request(container: Container, free: Grants) -> ContainerRequest:
    """As a kubelet's first call for the container, whose answer plans all its resources."""
    resource = next(resource for resource in free if resource in container.wants)
    own = container.reusable.get(resource, frozenset())
    return ContainerRequest(
        resource=resource,
        size=container.wants[resource],
        available=free[resource] | own,
        must_include=own,
        container=container,
        free=free,
    )
