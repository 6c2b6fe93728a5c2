"""Answers GetPreferredAllocation and Allocate. An error here kills a pod; a stall, the node."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from devplugin.daemon.admissions import Admissions
from devplugin.daemon.node import Node
from devplugin.daemon.reporter import Reporter
from devplugin.daemon.sandbox import Sandbox
from devplugin.handover import Handover, hand_over
from devplugin.kubelet import Refused
from devplugin.model.pci import pci_order
from devplugin.planner import Decision, Question, decide, runs_third_party_code

_SANDBOX_SECONDS = 0.05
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

        found = await self._admissions.find(resource, size, self._node.config)
        holdings, offers = self._admissions.holdings, self._node.offers.resources
        hint = None
        if offer := offers.get(resource):
            hint = holdings.correct(offer, ids, must) or found.subject.numa_hint(offer, must)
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
        decision = await self._decide(question)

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
            subject = (await self._admissions.find(resource, len(ids), self._node.config)).subject
        holds = self._admissions.record(subject, resource, granted)

        entries = self._node.ever_offered[resource]
        devices = sorted({entries[i].device for i in granted}, key=pci_order)
        handover = hand_over(devices, self._node.snapshot, self._node.config)
        report, seconds = self._reporter.allocated, time.monotonic() - started
        asyncio.get_running_loop().call_soon(report, subject, holds, decision, seconds)
        return handover

    async def _decide(self, question: Question) -> Decision:
        offers, strategies = self._node.offers, self._node.strategies
        if not runs_third_party_code(question, offers, strategies):
            return decide(question, offers, strategies)
        outcome = await self._sandbox.decide(question, offers, _SANDBOX_SECONDS)
        if isinstance(outcome, Decision):
            return outcome
        return decide(question, offers, strategies, instead=outcome)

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
