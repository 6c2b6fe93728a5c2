"""Keeps the allocation store's records of claims true, when a call was missed or a file lost."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Collection
from http import HTTPStatus
from pathlib import Path

from msgspec import DecodeError

from devplugin.frontends.dra import cdi
from devplugin.frontends.dra.claims import Claim, get_claim
from devplugin.frontends.dra.slots import resource_of
from devplugin.kube import Api, ApiError
from devplugin.kube.podresources import Unavailable
from devplugin.model import InputError
from devplugin.model.claims import CLAIM_MARK, OUR_CLAIMS, ClaimName, listed_under
from devplugin.node.allocations import Allocation
from devplugin.node.state import Node
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.system.locks import awaited_lock
from devplugin.system.worker import in_thread

log = logging.getLogger(__name__)


class ClaimRecords:
    """Every change to those records is made under this one's lock."""

    def __init__(
        self,
        api: Api,
        node: Node,
        store: AllocationStore,
        timeouts: NodeTimeouts,
        state_dir: Path,
        cdi_dir: Path,
    ) -> None:
        self.store, self.cdi_dir = store, cdi_dir
        self._api, self._node, self._timeouts = api, node, timeouts
        self._lock, self._lock_file = asyncio.Lock(), state_dir / "claims.lock"

    @contextlib.asynccontextmanager
    async def locked(self, claims: Collection[Claim]) -> AsyncIterator[None]:
        """Shuts out other calls and other instances, and updates these claims' records."""
        async with self._lock, awaited_lock(self._lock_file):
            with contextlib.suppress(Unavailable):  # it reads the other instance's records even so
                await self.store.list(self._timeouts.source_seconds)
            for claim in claims:
                await self._match(claim)
            yield

    async def release(self, names: Collection[ClaimName]) -> None:
        """Frees these claims' devices, if they have any. It never fails, or no pod could end."""
        async with self._lock, awaited_lock(self._lock_file):
            for name in names:
                with contextlib.suppress(InputError, OSError):
                    await in_thread((self.cdi_dir / cdi.file_name(name)).unlink)
            await self.store.refresh()
            await self.store.set_claims(names, ())

    async def release_orphans(self) -> None:
        """Frees the claims whose Unprepare we have missed, as when the kubelet lost its checkpoint.

        Such a claim is in no list of the kubelet's, and twice in a row not allocated.
        """
        suspects: set[ClaimName] = set()
        while True:
            await asyncio.sleep(self._timeouts.orphan_seconds)
            listing, records = self.store.listing, self.store.allocations.records
            prepared = {record.claimed.claim for record in records if record.claimed}
            unlisted = [c for c in prepared if listing is not None and not listed_under(c, listing)]
            before, suspects = suspects, {name for name in unlisted if await self._has_ended(name)}
            for name in before & suspects:
                log.warning("The claim %s/%s has ended, but was never unprepared", *name[:2])
                await self.release([name])

    async def restore_lost(self) -> None:
        """Records the claims that only the kubelet's list knows, so that their slots count."""
        while True:
            for name in self._unrecorded():
                with contextlib.suppress(InputError, ApiError, DecodeError):
                    if claim := await get_claim(self._api, name):
                        async with self.locked([claim]):
                            pass
            await asyncio.sleep(self._timeouts.poll_seconds)

    async def _match(self, claim: Claim) -> None:
        """Drops the claim's records of slots that it no longer has, and restores lost ones.

        The claim's status says which device each slot had. It is believed where the kubelet agrees.
        """
        records = [record for record in self.store.allocations.records if record.claimed]
        before = {r.claimed: r for r in records if r.claimed and r.claimed.claim == claim.name}
        after = {slot: before[slot] for slot in claim.slots if slot in before}
        offered, node = self._node.state.resources.placeable, self._api.node_name
        for pod, listed in listed_under(claim.name, self.store.listing or {}).items():
            lost = listed.difference(*(record.ids for record in records))
            for slot in set(claim.slots) - after.keys():
                device, resource = claim.named.get(slot.slot), resource_of(slot.slot, node, offered)
                if device and resource and device in lost:
                    ids = frozenset([device])
                    after[slot] = Allocation(resource, ids, pod, ours=True, claimed=slot)
        if after != before:
            await self.store.set_claims([claim.name], after.values())

    def _unrecorded(self) -> set[ClaimName]:
        """Without their UIDs, which the list does not have."""
        lost = self.store.allocations.held_ids(OUR_CLAIMS)
        return {
            ClaimName(pod.namespace, entry.removeprefix(CLAIM_MARK), uid="")
            for pod, entries in (self.store.listing or {}).items()
            for entry, listed in entries.items()
            if not lost.isdisjoint(listed.get(OUR_CLAIMS, ()))
        }

    async def _has_ended(self, name: ClaimName) -> bool:
        try:
            return await get_claim(self._api, name) is None
        except ApiError as error:
            return error.code == HTTPStatus.NOT_FOUND
        except (InputError, DecodeError):
            return False
