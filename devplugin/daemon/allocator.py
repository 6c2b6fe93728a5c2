"""Answers GetPreferredAllocation and Allocate. An error here kills a pod; a stall, the node."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from devplugin.admission.conflicts import clashes
from devplugin.daemon.admissions import Admissions
from devplugin.daemon.node import Node
from devplugin.daemon.reporter import Reporter
from devplugin.daemon.sandbox import Sandbox
from devplugin.daemon.timeouts import seconds_to_wait
from devplugin.handover import Handover, hand_over
from devplugin.kubelet import Refused
from devplugin.offers import Entry
from devplugin.planner import Decision, Question
from devplugin.planner.parcels import parcel

_ALLOCATE_FOLLOWS_SECONDS = 1


class Allocator:
    def __init__(
        self, node: Node, admissions: Admissions, sandbox: Sandbox, reporter: Reporter
    ) -> None:
        self._node, self._admissions = node, admissions
        self._sandbox, self._reporter = sandbox, reporter
        self._answered: tuple[Decision, float] | None = None

    async def prefer(
        self, resource: str, available: Sequence[str], must_include: Sequence[str], size: int
    ) -> Sequence[str]:
        started = time.monotonic()
        must = frozenset(must_include)
        ids = must.union(self._node.ever_offered.get(resource, {}).keys() & available)
        self._check_known(resource, must if len(ids) >= size else [*must, *available])
        if not max(1, len(must)) <= size <= len(ids):
            raise Refused(f"cannot choose {size} of {len(ids)} IDs, {len(must)} of them required")

        if resource in self._node.offers.pools:
            return [*must, *sorted(ids - must)][:size]

        found = await self._admissions.find(resource, size, self._node.offers, started)
        holdings, offers = self._admissions.holdings, self._node.offers.resources
        hint = None
        if offer := offers.get(resource):
            hint = holdings.correct(offer, ids, must) or found.subject.numa_hint(offer, must)
        if len(safe := must | ids - self._clashes(resource, ids)) >= size:
            ids = safe
        question = Question(
            resource=resource,
            size=size,
            available=ids,
            must_include=must,
            subject=found.subject,
            free={name: holdings.free(each) for name, each in offers.items()},
            numa_hint=hint,
            fallbacks=found.fallbacks,
        )
        decision = await self._sandbox.decide(
            question, self._node.offers, self._node.strategies, seconds_to_wait(started)
        )

        now = time.monotonic()
        self._answered = decision, now
        report = self._reporter.decided  # once the answer has left
        asyncio.get_running_loop().call_soon(report, decision, now - started, found.list_seconds)
        return decision.answer

    async def allocate(self, resource: str, ids: Sequence[str]) -> Handover:
        started, granted = time.monotonic(), frozenset(ids)
        self._check_known(resource, granted)
        if not ids or len(granted) < len(ids):
            raise Refused("Allocate needs at least one ID, and none twice")

        if decision := self._decision_for(resource, granted):
            subject = decision.question.subject
        else:
            found = await self._admissions.find(resource, len(ids), self._node.offers, started)
            subject = found.subject
        node, entries = self._node, self._entries(resource, granted)
        if why := self._refusal(resource, granted, entries):
            asyncio.get_running_loop().call_soon(self._reporter.refused, subject, why)
            raise Refused(why)
        holds = self._admissions.record(subject, resource, granted)

        carried = parcel(node.offers, subject, holds, resource, entries)
        extra = frozenset(nic.id for nic in carried.nics) - {e.device.id for e in entries}
        uid = subject.spec.uid if subject.spec else None
        self._admissions.holdings.ledger.granted(resource, granted, subject.pod, uid, extra)
        if (
            not (offered := node.offers.advertised.get(resource))
            or granted - offered.entries.keys()
        ):
            node.refresh()  # its new IDs must not be given as well
        handover = hand_over(carried, node.snapshot, node.config, node.resolvable or frozenset())
        report, seconds = self._reporter.allocated, time.monotonic() - started
        asyncio.get_running_loop().call_soon(report, subject, holds, decision, seconds)
        return handover

    def _entries(self, resource: str, ids: Iterable[str]) -> list[Entry]:
        listed = map(self._node.ever_offered[resource].__getitem__, ids)
        return [entry for entry in listed if isinstance(entry, Entry)]

    def _clashes(self, resource: str, ids: Iterable[str]) -> set[str]:
        return clashes(self._admissions.holdings.claims(), resource, self._entries(resource, ids))

    def _refusal(self, resource: str, ids: frozenset[str], entries: Sequence[Entry]) -> str | None:
        offers = self._node.offers
        if (offer := offers.resources.get(resource)) and (why := offer.refusal(ids)):
            return why
        if any(entry.mib for entry in entries) and not (offer and ids <= offer.entries.keys()):
            return f"{resource} has just changed its unit, or its GPUs"
        if len(entries) < len(ids) and resource not in offers.pools:
            return f"{resource} has just stopped being a pool"
        if clashing := self._clashes(resource, ids):
            return f"another pod still holds {min(clashing)}, under an earlier config"
        return None

    def _decision_for(self, resource: str, ids: frozenset[str]) -> Decision | None:
        """The kubelet may skip the question, and is free to ignore the answer."""
        answered, self._answered = self._answered, None
        if answered is None or time.monotonic() - answered[1] > _ALLOCATE_FOLLOWS_SECONDS:
            return None
        asked = answered[0].question
        same = (asked.resource, asked.size) == (resource, len(ids)) and ids <= asked.available
        return answered[0] if same else None

    def _check_known(self, resource: str, ids: Iterable[str]) -> None:
        if strangers := set(ids).difference(self._node.ever_offered.get(resource, ())):
            raise Refused(f"{resource} has no devices with the IDs {sorted(strangers)[:8]!r}")
