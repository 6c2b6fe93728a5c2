"""Answers NodePrepareResources.

Unlike a device plugin's calls, those of different pods overlap, each may take 45 s, and an error
only has the kubelet try again in a minute or so.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from devplugin.frontends import Answers, Placed, Prepared
from devplugin.frontends.dra import cdi
from devplugin.frontends.dra.claims import Claim, Consumer, get_claim, get_consumer, write_status
from devplugin.frontends.dra.plan import User, plan, users_of
from devplugin.frontends.dra.records import ClaimRecords
from devplugin.frontends.dra.slots import resource_of
from devplugin.kube import Api, ApiError
from devplugin.model import Device, Grants, InputError, Role
from devplugin.model.claims import ClaimedSlot, ClaimName
from devplugin.model.errors import unknown
from devplugin.node.allocations import Allocation
from devplugin.node.sandbox import Sandbox
from devplugin.node.state import Node, NodeState
from devplugin.node.timeouts import NodeTimeouts
from devplugin.system.files import write_atomically
from devplugin.system.worker import in_thread

log = logging.getLogger(__name__)


class PreparedSlot(NamedTuple):
    """The device behind one slot, and the CDI names by which a container gets it."""

    claimed: ClaimedSlot
    device: Device
    cdi_names: Sequence[str]


class _NotYet(InputError):
    """The claims cannot be prepared now, but may be in a moment."""


class Preparer:
    """Puts devices behind the slots of a pod's claims."""

    def __init__(
        self,
        api: Api,
        node: Node,
        records: ClaimRecords,
        sandbox: Sandbox,
        answers: Answers,
        timeouts: NodeTimeouts,
    ) -> None:
        self._api, self._node, self._records, self._sandbox = api, node, records, sandbox
        self._answers, self._timeouts = answers, timeouts

    async def prepare(self, names: Sequence[ClaimName]) -> list[PreparedSlot]:
        """Prepares one pod's claims: fetch, place and record, write the specs, answer.

        Raises InputError, ApiError, DecodeError or OSError.
        """
        started = time.monotonic()
        paths = {name: self._records.cdi_dir / cdi.file_name(name) for name in names}
        claims = [await self._allocated(name) for name in names]
        consumer = await get_consumer(self._api, claims)
        placed = await self._grant_when_possible(claims, consumer, started)

        state, prepared = self._node.state, list[PreparedSlot]()
        self._answers.add(Prepared(placed, state, time.monotonic() - started))
        devices = {s: _device(r, state) for s, r in _recorded(state, claims, consumer).items()}
        users = users_of(devices, consumer)
        for claim in claims:
            self._check_remembered(claim, users)
            text, cdi_names = cdi.spec_and_names(claim, devices, users, state)
            await in_thread(partial(write_atomically, paths[claim.name], text, mode=0o444))
            prepared += (PreparedSlot(s, devices[s], cdi_names[s]) for s in claim.slots)
        await asyncio.gather(*(self._write_status(claim, devices) for claim in claims))
        return prepared

    async def _allocated(self, name: ClaimName) -> Claim:
        if claim := await get_claim(self._api, name):
            return claim
        raise InputError(f"claim {name.name} is no longer allocated")

    async def _grant_when_possible(
        self, claims: Sequence[Claim], consumer: Consumer | None, started: float
    ) -> list[Placed]:
        """After a forced delete the scheduler reuses slots whose pod still runs, so this waits."""
        timeouts = self._timeouts
        await self._node.until_confirmed(timeouts.source_seconds)
        while True:
            may_wait = time.monotonic() - started < timeouts.predecessor_seconds
            try:
                async with self._records.locked(claims):
                    return await self._grant(claims, consumer, may_wait)
            except _NotYet:
                if not may_wait:
                    raise
            seen = self._node.state
            await self._node.until(
                lambda: self._node.state != seen,  # noqa: B023
                timeouts.source_seconds,
            )

    async def _grant(
        self, claims: Sequence[Claim], consumer: Consumer | None, may_wait: bool
    ) -> list[Placed]:
        """Records a device for each slot that has none."""
        state = self._node.state
        recorded = _recorded(state, claims, consumer)
        empty = [slot for claim in claims for slot in claim.slots if slot not in recorded]
        if not empty:
            return []
        wanted = {slot: self._resource_of(slot, state) for slot in empty}
        strategy = _strategy(claims, consumer, state)
        free = _free(state, Counter(wanted.values()))
        if may_wait and _have_predecessor(empty, state):
            raise _NotYet  # there are enough without its devices, but those may be the best

        resources = state.resources
        decide = partial(self._sandbox.decide, resources=resources, strategies=state.strategies)
        # A device that is no longer offered can take no part in a plan.
        settled = {s: r for s, r in recorded.items() if resources.devices({r.resource: r.ids})}
        chosen, placed = await plan(wanted, settled, consumer, strategy, free, decide)

        pod, uid = (consumer.spec.name, consumer.spec.uid) if consumer else (None, None)
        new = (
            Allocation(resource, frozenset([chosen[slot]]), pod, uid, ours=True, claimed=slot)
            for slot, resource in wanted.items()
        )
        await self._records.store.set_claims([c.name for c in claims], [*recorded.values(), *new])
        return placed

    def _resource_of(self, claimed: ClaimedSlot, state: NodeState) -> str:
        if not state.resources.by_claims:
            raise InputError("this node has gone back to the device plugin API; delete the pod")
        if resource := resource_of(claimed.slot, self._api.node_name, state.resources.placeable):
            return resource
        raise _NotYet(f"this node no longer offers the pool {claimed.slot.pool}")

    def _check_remembered(self, claim: Claim, users: Sequence[User]) -> None:
        """Refuses a claim whose devices a restart would give away.

        If the record cannot be written, only the kubelet's list is left. That has a claim only if
        a container that keeps running uses it.
        """
        listed = (user.slots for user in users if user.spec.role is not Role.INIT)
        if all(slots.isdisjoint(claim.slots) for slots in listed):
            for trouble in self._records.store.warnings():
                raise InputError(trouble)

    async def _write_status(self, claim: Claim, devices: Mapping[ClaimedSlot, Device]) -> None:
        try:
            await write_status(self._api, claim.name, {s.slot: devices[s] for s in claim.slots})
        except (ApiError, TimeoutError) as error:
            log.warning("Cannot name the devices in the claim %s/%s: %r", *claim.name[:2], error)


def _recorded(
    state: NodeState, claims: Sequence[Claim], consumer: Consumer | None
) -> dict[ClaimedSlot, Allocation]:
    """The records of these claims, and of the pod's others.

    The kubelet does not ask about a claim that it has prepared for another pod.
    """
    asked = {claim.name for claim in claims}
    uses = consumer.uses.values() if consumer else ()
    others = {(claims[0].name.namespace, name) for each in uses for name, _ in each}
    others -= {name[:2] for name in asked}
    return {
        record.claimed: record
        for record in state.allocations.records
        if record.claimed and (record.claimed.claim in asked or record.claimed.claim[:2] in others)
    }


def _free(state: NodeState, needed: Mapping[str, int]) -> Grants:
    """The IDs to choose among. Raises _NotYet if they are too few."""
    free = {name: state.allocations.free(each) for name, each in state.resources.placeable.items()}
    for resource, size in needed.items():
        if resource in state.unverified:
            raise _NotYet(f"the kubelet has not listed its pods, so {resource} must wait")
        if len(free[resource]) < size:
            have = f"only {len(free[resource])} of {resource} are free and healthy"
            raise _NotYet(f"{have}, and the pod needs {size}; see `devplugin status`")
    return free


def _have_predecessor(empty: Collection[ClaimedSlot], state: NodeState) -> bool:
    """Whether another claim is still prepared on any of these slots."""
    taken = {record.claimed.slot for record in state.allocations.records if record.claimed}
    return any(each.slot in taken for each in empty)


def _strategy(claims: Sequence[Claim], consumer: Consumer | None, state: NodeState) -> str | None:
    """The one that the claims name, or else the pod's annotation, or else their classes."""
    named = {name for claim in claims for name in claim.strategies}
    if not named and consumer and consumer.spec.strategy is not None:
        return consumer.spec.strategy
    named = named or {name for claim in claims for name in claim.class_strategies}
    if len(named) > 1:
        both = " and ".join(repr(name[:63]) for name in sorted(named))
        raise InputError(f"a pod's claims are placed together, but these name {both}; keep one")
    if (strategy := min(named, default=None)) and strategy not in state.strategies:
        raise InputError(unknown("strategy", strategy[:63], state.strategies))
    return strategy


def _device(record: Allocation, state: NodeState) -> Device:
    [device] = record.ids
    if found := state.snapshot.machine.devices.get(device):
        return found
    raise InputError(f"the claim holds {device}, which is no longer on this node; delete the pod")
