"""The allocation store: the one record of who holds which device, kept true and kept on disk.

`node.allocations` has the rules. This module asks the kubelet and the API server, applies those
rules to their answers, and shares the result with other instances through the state folder.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from devplugin.kube import Pods
from devplugin.kube.podresources import PodResources, Unavailable
from devplugin.model import Listing, PodName, Specs
from devplugin.model.claims import ClaimName
from devplugin.node.allocations import Allocation, Allocations, Evidence
from devplugin.node.allocations_file import AllocationsFile, SavedAllocations, merge
from devplugin.node.idle_gate import IdleGate
from devplugin.node.timeouts import NodeTimeouts
from devplugin.system.worker import Worker


class AllocationStore:
    """An async context manager, which reads the saved records on entry."""

    def __init__(
        self,
        state_dir: Path,
        pod_resources: PodResources,
        pods: Pods | None,
        timeouts: NodeTimeouts,
        read_only: bool = False,
    ) -> None:
        self.allocations = Allocations()
        self.reconciled = False
        """Whether this process has had a list from a kubelet that knew its pods."""
        self.reconcilable = True
        """False once the PodResources folder has been missed: then no list is worth waiting for."""
        self.listing: Listing | None = None
        """The kubelet's latest answer, or None if it gave none."""
        self.specs: Specs = pods.specs if pods else {}
        self._pod_resources, self._pods, self._timeouts = pod_resources, pods, timeouts
        self._file, self._disk = AllocationsFile(state_dir, read_only), Worker("allocations")
        self._reconciled_for: frozenset[str] = frozenset()
        self._served: frozenset[str] = frozenset()
        self._subscribers: list[Callable[[], None]] = []
        self._listed_at = 0.0
        self._syncing, self._sync_started = asyncio.Lock(), 0.0
        self._syncs: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._disk.__enter__()
        await self.refresh()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._sync_briefly(write=True)
        for task in self._syncs:
            task.cancel()
        self._disk.__exit__()

    @property
    def was_reconciled(self) -> bool:
        """Whether these records have ever been reconciled, by this instance or an earlier one."""
        return bool(self._reconciled_for)

    def subscribe(self, changed: Callable[[], None]) -> None:
        self._subscribers.append(changed)

    def verify(self, fingerprints: Mapping[str, str]) -> frozenset[str]:
        """Notes which resources are to be served, and returns those that must wait for a list.

        `fingerprints` has each one's name, by a text that stands for its IDs. Records that were
        reconciled once stay complete while the same IDs are served, since every grant is written.
        So a restart need not wait for the kubelet.
        """
        self._served = frozenset(fingerprints.values())
        if self.reconciled:
            self._reconciled_for = frozenset(fingerprints)
        waiting = fingerprints.keys() - self._reconciled_for if self.reconcilable else ()
        return frozenset(fingerprints[each] for each in waiting)

    async def grant(self, allocation: Allocation) -> None:
        """Records a grant, and returns once it is written, or the disk has had its time."""
        self._set(self.allocations.after_grant(allocation))
        await self._sync_briefly(write=True)

    async def set_claims(
        self, claims: Collection[ClaimName], prepared: Iterable[Allocation]
    ) -> None:
        """Like `grant`, for all the records of these claims. With none, the claims are released."""
        self._set(self.allocations.after_claims(claims, prepared))
        await self._sync_briefly(write=True)

    async def refresh(self) -> None:
        """Reads what another instance has recorded, if the disk answers in time."""
        await self._sync_briefly(write=False)

    async def take_over(self) -> None:
        """Reads what another instance has granted. Without the file, only a list can tell."""
        await self._sync_briefly(write=True)
        if self._file.trouble:
            self.reconciled, self._reconciled_for = False, frozenset()
            self._set(self.allocations, is_news=True)

    def learn_available(
        self,
        resource: str,
        available: frozenset[str],
        unavailable: frozenset[str],
        listing: Listing | None,
    ) -> None:
        """Takes in which IDs the kubelet offers in GetPreferredAllocation, and which it keeps."""
        self._set(
            self.allocations.after_available(resource, available, unavailable, listing, self.specs)
        )

    def forget(self, records: Iterable[Allocation]) -> None:
        """Ends records on the operator's word, except those of a pod that the kubelet lists."""
        ended = {record for record in records if record.pod not in (self.listing or {})}
        self._set(replace(self.allocations, records=self.allocations.records - ended))

    async def list(self, seconds: float) -> Listing:
        """Reconciles with the kubelet alone, and returns its list. Raises Unavailable."""
        return await self._reconcile(seconds, ask_api=False)

    async def reconcile(self, seconds: float | None = None) -> bool:
        """Reconciles with the kubelet and the API server. False if the kubelet gave no list."""
        try:
            await self._reconcile(seconds or self._timeouts.source_seconds, ask_api=True)
        except Unavailable:
            return False
        return True

    async def start(self) -> None:
        """Tries briefly to reconcile. `keep_reconciled` goes on."""
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(2 * self._timeouts.first_list_seconds):
                await self.list(self._timeouts.first_list_seconds)
                if self._pods and not self.reconciled and not self.was_reconciled:
                    await self._pods.watch.tried.wait()
                    await self.list(self._timeouts.first_list_seconds)

    async def keep_reconciled(self, idle_gate: IdleGate) -> None:
        """Reconciles when the watch shows a pod ending, and by the clock: no call tells of that."""
        timeouts, live, last = self._timeouts, self.live_pods(), time.monotonic()
        while True:
            await asyncio.sleep(min(timeouts.tick_seconds, timeouts.first_list_seconds))
            before, live = live, self.live_pods()
            is_due = time.monotonic() - last >= timeouts.poll_seconds
            if is_due or before - live or not self.reconciled:
                # A List during an Allocate makes the kubelet forget that reservation.
                await idle_gate.wait(timeouts.quiet_seconds)
                await self.reconcile(timeouts.slow_list_seconds)
                last = time.monotonic()

    async def save(self) -> None:
        """Saves what has changed besides grants, and retries a write that has failed."""
        await asyncio.shield(self._start_sync(write=True))

    async def keep_saved(self) -> None:
        while True:
            await asyncio.sleep(self._timeouts.tick_seconds)
            await self.save()

    def warnings(self) -> Iterable[str]:
        return [trouble] if (trouble := self._file.trouble) else []

    def live_pods(self) -> set[str]:
        """The UIDs of the pods that request devices and have not finished."""
        return {s.uid for s in self.specs.values() if s.wants_devices and not s.finished}

    async def _reconcile(self, seconds: float, ask_api: bool) -> Listing:
        earlier, asked = self.allocations.records, time.monotonic()
        settled = self._is_kubelet_settled()
        gone = await self._gone(earlier) if ask_api else frozenset()

        def evidence(listing: Listing | None) -> Evidence:
            return Evidence(
                listing=listing,
                specs=self.specs,
                api_away=self._pods is not None and not self._pods.current,
                gone=gone,
                earlier=earlier,
                time=asked,
                kubelet_settled=settled,
                served=self._served,
            )

        try:
            listing = await self._list_and_read(seconds)
        except Unavailable:
            reconcilable = self.reconcilable and self._pod_resources.is_mounted()
            self._apply(evidence(None), self.reconciled, reconcilable)
            raise
        if asked >= self._listed_at:  # or a quicker answer has overtaken this one
            self._listed_at, heard = asked, evidence(listing)
            reconciled = self.reconciled or settled or not heard.may_lack_pods
            self._apply(heard, reconciled, self.reconcilable)
        return listing

    async def _list_and_read(self, seconds: float) -> Listing:
        """The kubelet's list. Meanwhile it reads what another instance may have granted."""
        bystanders = self._pods.without_devices if self._pods else frozenset[PodName]()
        reading = asyncio.create_task(self.refresh())
        try:
            return await self._pod_resources.list(seconds, bystanders)
        finally:
            await reading

    def _apply(self, evidence: Evidence, reconciled: bool, reconcilable: bool) -> None:
        is_news = (reconciled, reconcilable) != (self.reconciled, self.reconcilable)
        self.listing, self.reconciled = evidence.listing, reconciled
        self.reconcilable = reconcilable
        allocations = self.allocations.after_evidence(evidence, self._timeouts.absence_seconds)
        self._set(allocations, is_news)

    def _is_kubelet_settled(self) -> bool:
        if (started := self._pod_resources.started()) is None:
            return False
        age = abs(time.time() - started)  # the clock may have been set back
        return age >= self._timeouts.kubelet_start_seconds

    async def _gone(self, records: Set[Allocation]) -> frozenset[str]:
        """The UIDs of the holders that the API server no longer has."""
        if self._pods is None:
            return frozenset()
        holders = {record.uid: record.pod for record in records if record.uid and record.pod}
        return await self._pods.gone(holders, self._timeouts.source_seconds)

    def _set(self, allocations: Allocations, is_news: bool = False) -> None:
        before, self.allocations = self.allocations, allocations
        if is_news or allocations != before:
            for changed in self._subscribers:
                changed()

    def _saved(self) -> SavedAllocations:
        return SavedAllocations(1, self.allocations.records, self._reconciled_for)

    async def _sync(self, write: bool) -> None:
        async with self._syncing:
            self._sync_started, sent = time.monotonic(), self._saved()
            answer = await self._disk.call(lambda: self._file.exchange(sent, write))
            merged = merge(sent, self._saved(), answer)  # ours may have changed meanwhile
            is_news = merged.reconciled_for != self._reconciled_for
            self._reconciled_for = merged.reconciled_for
            self._set(replace(self.allocations, records=merged.allocations), is_news)

    async def _sync_briefly(self, write: bool) -> None:
        """Waits for a slow disk only so long, and not at all for one that is already overdue."""
        waited = time.monotonic() - self._sync_started if self._syncing.locked() else 0
        if (left := self._timeouts.disk_seconds - waited) > 0:
            await asyncio.wait([self._start_sync(write)], timeout=left)

    def _start_sync(self, write: bool) -> asyncio.Task[None]:
        """A sync has a task of its own: one cut short would take another's grant for ended."""
        task = asyncio.create_task(self._sync(write))
        self._syncs.add(task)
        task.add_done_callback(self._syncs.discard)
        return task
