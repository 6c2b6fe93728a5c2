"""Answers NodePrepareResources and NodeUnprepareResources.

Unlike a device plugin's calls, those of different pods overlap, each may take 45 s, and an error
only has the kubelet try again in a minute or so.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from msgspec import DecodeError

from devplugin.frontends import Answers, Placed, Prepared
from devplugin.frontends.dra import cdi
from devplugin.frontends.dra.claims import Claim, Consumer, get_claim, get_consumer, write_status
from devplugin.frontends.dra.plan import plan, users_of
from devplugin.frontends.dra.slots import is_slot_of
from devplugin.kube import Api, ApiError
from devplugin.kube.podresources import Unavailable
from devplugin.model import Device, Grants, InputError
from devplugin.model.claims import ClaimedSlot, ClaimName, listed_under
from devplugin.model.errors import unknown
from devplugin.node.allocations import Allocation
from devplugin.node.sandbox import Sandbox
from devplugin.node.state import Node, NodeState
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.system.changes import Changes
from devplugin.system.files import write_atomically
from devplugin.system.locks import awaited_lock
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
    """The backend of the driver's gRPC service."""

    def __init__(
        self,
        api: Api,
        node: Node,
        store: AllocationStore,
        sandbox: Sandbox,
        answers: Answers,
        timeouts: NodeTimeouts,
        state_dir: Path,
        cdi_dir: Path,
    ) -> None:
        self._api, self._node, self._store, self._sandbox = api, node, store, sandbox
        self._answers, self._timeouts, self._cdi_dir = answers, timeouts, cdi_dir
        # One plan at a time: among our own calls, and with an instance that overlaps with us.
        self._planning, self._lock_file = asyncio.Lock(), state_dir / "claims.lock"
        self._changes = Changes()
        node.subscribe(lambda *_: self._changes.notify())

    async def prepare(self, names: Sequence[ClaimName]) -> list[PreparedSlot]:
        """Prepares one pod's claims: fetch, place and record, write the specs, answer.

        Raises InputError, ApiError, DecodeError or OSError.
        """
        started = time.monotonic()
        claims = [await self._allocated(name) for name in names]
        consumer = await get_consumer(self._api, claims)
        placed = await self._grant_when_possible(claims, consumer, started)

        state, prepared = self._node.state, list[PreparedSlot]()
        devices = {
            slot: _device(record, state)
            for slot, record in _recorded(state, claims, consumer).items()
        }
        users = users_of(devices, consumer)
        self._answers.add(Prepared(placed, state, time.monotonic() - started))
        for claim in claims:
            text, cdi_names = cdi.spec_and_names(claim, devices, users, state)
            await in_thread(partial(write_atomically, self._spec(claim.name), text, mode=0o444))
            prepared += (PreparedSlot(s, devices[s], cdi_names[s]) for s in claim.slots)
        await asyncio.gather(*(self._write_status(claim, devices) for claim in claims))
        return prepared

    async def unprepare(self, names: Collection[ClaimName]) -> None:
        """Frees these claims' devices, if they have any. It never fails: their pods could not end."""
        async with self._planning, awaited_lock(self._lock_file):
            for name in names:
                with contextlib.suppress(InputError, OSError):
                    await in_thread(self._spec(name).unlink)
            await self._store.refresh()
            await self._store.set_claims(names, ())

    async def release_orphans(self) -> None:
        """Frees the claims whose Unprepare we have missed, as when the kubelet lost its checkpoint.

        Such a claim is in no list of the kubelet's, and twice in a row not allocated.
        """
        suspects: set[ClaimName] = set()
        while True:
            await asyncio.sleep(self._timeouts.orphan_seconds)
            records = self._store.allocations.records if self._store.listing is not None else ()
            prepared = {record.claimed.claim for record in records if record.claimed}
            unlisted = {name for name in prepared if not self._listed(name)}
            before, suspects = suspects, {name for name in unlisted if await self._has_ended(name)}
            for name in before & suspects:
                log.warning("The claim %s/%s has ended, but was never unprepared", *name[:2])
                await self.unprepare([name])

    async def _allocated(self, name: ClaimName) -> Claim:
        self._spec(name)  # a UID that names no file is refused before anything is recorded
        if claim := await get_claim(self._api, name):
            return claim
        raise InputError(f"claim {name.name} is no longer allocated")

    async def _has_ended(self, name: ClaimName) -> bool:
        try:
            return await get_claim(self._api, name) is None
        except ApiError as error:
            return error.code == HTTPStatus.NOT_FOUND
        except (InputError, DecodeError):
            return False

    async def _grant_when_possible(
        self, claims: Sequence[Claim], consumer: Consumer | None, started: float
    ) -> list[Placed]:
        """After a forced delete the scheduler reuses slots whose pod still runs, so this waits."""
        timeouts = self._timeouts
        await self._node.until_confirmed(timeouts.source_seconds)
        while True:
            may_wait = time.monotonic() - started < timeouts.predecessor_seconds
            try:
                async with self._planning, awaited_lock(self._lock_file):
                    return await self._grant(claims, consumer, may_wait)
            except _NotYet:
                if not may_wait:
                    raise
            seen = self._node.state
            await self._changes.until(
                lambda: self._node.state != seen,  # noqa: B023
                timeouts.source_seconds,
            )

    async def _grant(
        self, claims: Sequence[Claim], consumer: Consumer | None, may_wait: bool
    ) -> list[Placed]:
        """Records a device for each slot that has none."""
        with contextlib.suppress(Unavailable):  # it reads the other instance's records even so
            await self._store.list(self._timeouts.source_seconds)
        recorded, names = _recorded(self._node.state, claims, consumer), [c.name for c in claims]
        slots = [slot for claim in claims for slot in claim.slots if slot not in recorded]
        if not slots:
            return []
        await self._store.set_claims(names, recorded.values())  # a claim may have changed its slots
        state = self._node.state
        resources = {slot: self._resource_of(slot, state) for slot in slots}
        strategy = _strategy(claims, consumer, state)
        free = self._free(state, Counter(resources.values()), names)
        if may_wait and _have_predecessor(slots, state):
            raise _NotYet  # there are enough without its devices, but those may be the best

        # A settled device that is no longer offered can take no part in a plan.
        settled = {
            slot: min(record.ids)
            for slot, record in recorded.items()
            if state.resources.devices({record.resource: record.ids})
        }
        decide = partial(
            self._sandbox.decide, resources=state.resources, strategies=state.strategies
        )
        known = {slot: recorded[slot].resource for slot in settled} | resources
        chosen, placed = await plan(known, settled, consumer, strategy, free, decide)

        pod, uid = (consumer.spec.name, consumer.spec.uid) if consumer else (None, None)
        new = [
            Allocation(resource, frozenset([chosen[slot]]), pod, uid, ours=True, claimed=slot)
            for slot, resource in resources.items()
        ]
        await self._store.set_claims(names, [*recorded.values(), *new])
        return placed

    def _resource_of(self, claimed: ClaimedSlot, state: NodeState) -> str:
        if not state.resources.by_claims:
            raise InputError("this node has gone back to the device plugin API; delete the pod")
        for resource in state.resources.placeable:
            if is_slot_of(claimed.slot, self._api.node_name, resource):
                return resource
        raise _NotYet(f"this node no longer offers the pool {claimed.slot.pool}")

    def _free(
        self, state: NodeState, needed: Mapping[str, int], names: Iterable[ClaimName]
    ) -> Grants:
        """The IDs to choose among. Raises _NotYet if they are too few."""
        # If our records were lost, the kubelet still lists what we gave these claims, and would add
        # a new answer to that one. So they get the same devices again.
        known = (record.ids for record in state.allocations.records if record.claimed)
        forgotten = frozenset[str]().union(*map(self._listed, names)).difference(*known)
        free = {}
        for resource, advertised in state.resources.placeable.items():
            own, size = forgotten & advertised.entries.keys(), needed.get(resource, 0)
            free[resource] = own if own and len(own) >= size else state.allocations.free(advertised)
            if size and resource in state.unverified:
                raise _NotYet(f"the kubelet has not listed its pods, so {resource} must wait")
            if len(free[resource]) < size:
                have = f"only {len(free[resource])} of {resource} are free and healthy"
                raise _NotYet(f"{have}, and the pod needs {size}; see `devplugin status`")
        return free

    def _listed(self, name: ClaimName) -> frozenset[str]:
        """The IDs of our devices that the kubelet's latest list has under this claim."""
        return frozenset[str]().union(*listed_under(name, self._store.listing or {}).values())

    def _spec(self, name: ClaimName) -> Path:
        return self._cdi_dir / cdi.file_name(name)

    async def _write_status(self, claim: Claim, devices: Mapping[ClaimedSlot, Device]) -> None:
        try:
            await write_status(self._api, claim.name, {s.slot: devices[s] for s in claim.slots})
        except (ApiError, TimeoutError) as error:
            log.warning("Cannot name the devices in the claim %s/%s: %r", *claim.name[:2], error)


def _recorded(
    state: NodeState, claims: Sequence[Claim], consumer: Consumer | None
) -> dict[ClaimedSlot, Allocation]:
    """The records of these claims' slots, and of the pod's other claims.

    The kubelet does not ask about a claim that it has prepared for another pod.
    """
    asked = {slot for claim in claims for slot in claim.slots}
    uses = consumer.uses.values() if consumer else ()
    others = {(claims[0].name.namespace, name) for each in uses for name, _ in each}
    others -= {claim.name[:2] for claim in claims}
    return {
        record.claimed: record
        for record in state.allocations.records
        if record.claimed and (record.claimed in asked or record.claimed.claim[:2] in others)
    }


def _have_predecessor(slots: Collection[ClaimedSlot], state: NodeState) -> bool:
    """Whether another claim is still prepared on any of these slots."""
    return any(
        record.claimed.slot == own.slot and record.claimed.claim != own.claim
        for record in state.allocations.records
        if record.claimed
        for own in slots
    )


def _strategy(claims: Sequence[Claim], consumer: Consumer | None, state: NodeState) -> str | None:
    """The one that the claims name, or else the pod's annotation, or else their classes."""
    annotated = consumer.spec.strategy if consumer else None
    named = {claim.strategy.lower() for claim in claims if claim.strategy}
    if len(named) > 1:
        both = " and ".join(repr(name[:63]) for name in sorted(named))
        raise InputError(f"a pod's claims are placed together, but these name {both}; keep one")
    if not named and annotated is not None:
        return annotated
    strategy = next((s for s in (*named, *(c.class_strategy for c in claims)) if s), None)
    if strategy and strategy not in state.strategies:
        raise InputError(unknown("strategy", strategy[:63], state.strategies))
    return strategy


def _device(record: Allocation, state: NodeState) -> Device:
    [device] = record.ids
    if found := state.snapshot.machine.devices.get(device):
        return found
    raise InputError(f"the claim holds {device}, which is no longer on this node; delete the pod")
