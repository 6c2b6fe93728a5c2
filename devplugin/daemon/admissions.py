"""Feeds `admission` from PodResources and the API server, and never waits long for either."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

from devplugin.admission import Attribution, Holdings, Subject
from devplugin.admission.ledger import Ledger
from devplugin.cluster import Pods
from devplugin.kubelet import PodResources, Unavailable
from devplugin.model import Grants, Listing, PodName, PodSpec
from devplugin.offers import Mode, Offers
from devplugin.planner import Cause, Fallback

log = logging.getLogger(__name__)

_LIST_SECONDS = 0.05
_FIRST_LIST_SECONDS = 0.3
_FETCH_SECONDS = 0.12
# When both are slow the get gives way, for a third-party stage and then `topology` may follow.
_WAITS_END_AFTER_SECONDS = 0.135
_POLL_SECONDS = 5  # no call tells us that a pod has gone


class Found(NamedTuple):
    subject: Subject
    fallbacks: tuple[Fallback, ...]
    list_seconds: float = 0


class Admissions:
    def __init__(self, pod_resources: PodResources, pods: Pods | None, ledger: Ledger) -> None:
        self.holdings = Holdings(ledger)
        self.listing: Listing = {}
        self._pod_resources, self._pods = pod_resources, pods
        self.specs: Mapping[PodName, PodSpec] = pods.specs if pods else {}
        self._attribution = Attribution()
        self._calls = 0

    async def find(self, resource: str, size: int, offers: Offers) -> Found:
        """The container being admitted. Never raises."""
        self._calls += 1
        counted = [r for r, offer in offers.resources.items() if offer.mode is not Mode.MEMORY]
        self._attribution.pair(
            next((r for r in counted if r in offers.gpu_resources), ""),
            next((r for r in counted if r in offers.nic_resources), ""),
        )
        try:
            return await self._find(resource, size)
        except Exception as error:
            log.exception("Cannot tell which container is being admitted")
            self._attribution = Attribution()
            fallback = Fallback(Cause.INTERNAL_ERROR, repr(error))
            return Found(Subject(wants={resource: size}), (fallback,))

    def record(self, subject: Subject, resource: str, ids: frozenset[str]) -> Grants:
        """Notes an Allocate, and returns all that the container now holds."""
        self._calls += 1
        self.holdings.allocated(resource, ids, subject.pod)
        return self._attribution.record(resource, ids, time.monotonic())

    async def start(self) -> None:
        """Waits longer than a call can, for the first list says which devices must be withheld."""
        await self.refresh(_FIRST_LIST_SECONDS)

    async def refresh(self, seconds: float | None = None) -> None:
        calls = self._calls
        with contextlib.suppress(Unavailable):
            listing = await self._list(seconds or _LIST_SECONDS)
            if calls == self._calls:  # otherwise we already know something newer
                self._hold(listing)

    async def poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS if self.holdings.listed else _FIRST_LIST_SECONDS)
            await self.refresh()

    async def _find(self, resource: str, size: int) -> Found:
        started, fallbacks, listing = time.monotonic(), [], None
        try:
            listing = await self._list(_LIST_SECONDS)
        except Unavailable as error:
            fallbacks.append(Fallback(Cause.NO_POD_RESOURCES, error.cause))
        list_seconds = time.monotonic() - started
        if self._pods and listing is not None:
            missing = self._attribution.specs_to_fetch(listing, self.specs, resource, size)
            seconds = min(_FETCH_SECONDS, _WAITS_END_AFTER_SECONDS - list_seconds)
            await self._pods.fetch(missing, seconds)
        subject = self._attribution.identify(listing, self.specs, resource, size, time.monotonic())
        if listing is not None:
            self._hold(listing)
        if subject.spec is None:
            cause = "the API server has none that fits" if self._pods else "no API server"
            fallbacks.append(Fallback(Cause.NO_POD_SPEC, cause))
        return Found(subject, tuple(fallbacks), list_seconds)

    async def _list(self, seconds: float) -> Listing:
        """Without the pods that neither want nor hold a device, which are most of them."""
        return {
            pod: held
            for pod, held in (await self._pod_resources.list(seconds)).items()
            if (spec := self.specs.get(pod)) is None or spec.wants_devices or any(held.values())
        }

    def _hold(self, listing: Listing) -> None:
        self.listing = listing
        self.holdings.update(listing, self._attribution.given(listing, self.specs), self.specs)
