"""Answers GetPreferredAllocation and Allocate. An error here kills a pod; a stall, the node."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from devplugin.admission import Attribution, Holdings, Subject
from devplugin.cluster import Pods
from devplugin.daemon.node import Node
from devplugin.daemon.reporter import Reporter
from devplugin.daemon.sandbox import Sandbox
from devplugin.handover import Handover, hand_over
from devplugin.kubelet import PodResources, Refused, Unavailable
from devplugin.model.pci import pci_order
from devplugin.planner import Cause, Decision, Fallback, Question, decide, runs_third_party_code

log = logging.getLogger(__name__)

_LIST_SECONDS = 0.05
_FETCH_SECONDS = 0.12
_SANDBOX_SECONDS = 0.05
# When everything is slow at once, the get gives way: `topology` may still have to answer.
_WAITS_END_AFTER_SECONDS = 0.135


class _Found(NamedTuple):
    subject: Subject
    fallbacks: tuple[Fallback, ...]
    list_seconds: float = 0


class Allocator:
    def __init__(
        self,
        node: Node,
        pod_resources: PodResources,
        pods: Pods | None,
        sandbox: Sandbox,
        reporter: Reporter,
    ) -> None:
        self._node, self._pod_resources, self._pods = node, pod_resources, pods
        self._sandbox, self._reporter = sandbox, reporter
        self._attribution, self._holdings = Attribution(), Holdings()
        self._expected: tuple[Decision, float] | None = None  # its Allocate comes next

    async def prefer(
        self, resource: str, available: Sequence[str], must_include: Sequence[str], size: int
    ) -> Sequence[str]:
        started = time.monotonic()
        must = frozenset(must_include)
        ids = must.union(self._node.ever_offered.get(resource, {}).keys() & available)
        self._check_known(resource, must if len(ids) >= size else [*must, *available])
        if not max(1, len(must)) <= size <= len(ids):
            raise Refused(f"cannot choose {size} of {len(ids)} IDs, {len(must)} of them required")

        found = await self._find(resource, size, started)
        offers, strategies = self._node.offers, self._node.strategies
        offer = offers.resources.get(resource)
        hint = self._holdings.correct(offer, ids, must) if offer else None
        question = Question(
            resource=resource,
            size=size,
            available=ids,
            must_include=must,
            subject=found.subject,
            free={name: self._holdings.free(each) for name, each in offers.resources.items()},
            numa_hint=hint,
            fallbacks=found.fallbacks,
        )
        if not runs_third_party_code(question, offers, strategies):
            decision = decide(question, offers, strategies)
        elif isinstance(
            got := await self._sandbox.decide(question, offers, _SANDBOX_SECONDS), Decision
        ):
            decision = got
        else:
            decision = decide(question, offers, strategies, instead=got)

        now = time.monotonic()
        self._expected = decision, now
        report = self._reporter.decided  # after the answer has left
        asyncio.get_running_loop().call_soon(report, decision, now - started, found.list_seconds)
        return decision.answer

    async def allocate(self, resource: str, ids: Sequence[str]) -> Handover:
        started, granted = time.monotonic(), frozenset(ids)
        self._check_known(resource, granted)
        if not ids or len(granted) < len(ids):
            raise Refused("Allocate needs at least one ID, and none twice")

        # The kubelet may skip the question, and is free to ignore the answer.
        decision, asked_at = self._expected or (None, 0)
        self._expected = None
        if decision and started - asked_at < 1 and _is_for(decision.question, resource, granted):
            subject = decision.question.subject
        else:
            decision, subject = None, (await self._find(resource, len(ids), started)).subject
        holds = self._attribution.record(resource, granted, time.monotonic())
        self._holdings.allocated(resource, granted, subject.pod)

        entries = self._node.ever_offered[resource]
        devices = sorted({entries[i].device for i in granted}, key=pci_order)
        handover = hand_over(devices, self._node.snapshot, self._node.config)
        report, seconds = self._reporter.allocated, time.monotonic() - started
        asyncio.get_running_loop().call_soon(report, subject, resource, holds, decision, seconds)
        return handover

    def _check_known(self, resource: str, ids: Sequence[str] | frozenset[str]) -> None:
        if strangers := set(ids).difference(self._node.ever_offered.get(resource, ())):
            raise Refused(f"{resource} has no devices with the IDs {sorted(strangers)[:8]!r}")

    async def _find(self, resource: str, size: int, started: float) -> _Found:
        try:
            return await self._identify(resource, size, started)
        except Exception as error:
            log.exception("Cannot tell which container is being admitted")
            self._attribution = Attribution()
            fallback = Fallback(Cause.INTERNAL_ERROR, repr(error))
            return _Found(Subject(wants={resource: size}), (fallback,))

    async def _identify(self, resource: str, size: int, started: float) -> _Found:
        fallbacks, listing = [], None
        specs = self._pods.specs if self._pods else {}
        try:
            listing = await self._pod_resources.list(_LIST_SECONDS)
        except Unavailable as error:
            fallbacks.append(Fallback(Cause.NO_POD_RESOURCES, error.cause))
        list_seconds = time.monotonic() - started
        if self._pods and listing is not None:
            missing = self._attribution.specs_to_fetch(listing, specs, resource, size)
            seconds = min(_FETCH_SECONDS, _WAITS_END_AFTER_SECONDS - list_seconds)
            await self._pods.fetch(missing, seconds)

        config = self._node.config
        self._attribution.pair(config.gpus.resource, config.nics.resource)
        subject = self._attribution.identify(listing, specs, resource, size, time.monotonic())
        if listing is not None:
            self._holdings.update(listing, self._attribution.given(), specs)
        if subject.spec is None:
            cause = "the API server has none that fits" if self._pods else "no API server"
            fallbacks.append(Fallback(Cause.NO_POD_SPEC, cause))
        return _Found(subject, tuple(fallbacks), list_seconds)


def _is_for(question: Question, resource: str, ids: frozenset[str]) -> bool:
    return (question.resource, question.size) == (resource, len(ids)) and ids <= question.available
