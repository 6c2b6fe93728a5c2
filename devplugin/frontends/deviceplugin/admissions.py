"""Feeds `admission` from PodResources and the API server, waiting about a second for each."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

from devplugin.frontends.deviceplugin.attribution import Attribution
from devplugin.kube import Pods
from devplugin.kube.podresources import PodResources, Unavailable
from devplugin.model import Container, Grants, Listing, PodName, PodSpec
from devplugin.node.holdings import Holdings
from devplugin.node.ledger import Ledger
from devplugin.node.timeouts import SOURCE_SECONDS, Breaker, seconds_to_wait
from devplugin.placement import Cause, Fallback
from devplugin.resources import Mode, Resources

log = logging.getLogger(__name__)

_FIRST_LIST_SECONDS = 0.3  # a kubelet that has restarted fails pods if we register a second late
_POLL_SECONDS = 5  # no call tells us that a pod has gone
_NONE_FITS = "the API server has none that fits"


class Found(NamedTuple):
    container: Container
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
        self._list_breaker = Breaker("PodResources", longest_pause_seconds=1)
        self._api_breaker = Breaker("The API server", longest_pause_seconds=5)

    async def find(self, resource: str, size: int, resources: Resources, started: float) -> Found:
        """The container being admitted, for a call that came at `started`. Never raises."""
        self._calls += 1
        counted = [
            r for r, advertised in resources.placeable.items() if advertised.mode is not Mode.MEMORY
        ]
        self._attribution.pair(
            next((r for r in counted if r in resources.gpu_resources), ""),
            next((r for r in counted if r in resources.nic_resources), ""),
        )
        try:
            return await self._find(resource, size, started)
        except Exception as error:
            log.exception("Cannot tell which container is being admitted")
            self._attribution = Attribution()
            fallback = Fallback(Cause.INTERNAL_ERROR, repr(error))
            return Found(Container(wants={resource: size}), (fallback,))

    def record(self, container: Container, resource: str, ids: frozenset[str]) -> Grants:
        """Notes an Allocate, and returns all that the container now holds."""
        self._calls += 1
        self.holdings.allocated(resource, ids, container.pod)
        return self._attribution.record(resource, ids, time.monotonic())

    async def start(self) -> None:
        """Takes the first list, which says which devices must be withheld."""
        await self.refresh(_FIRST_LIST_SECONDS)

    def close(self) -> None:
        self._list_breaker.reset()
        self._api_breaker.reset()

    async def refresh(self, seconds: float = SOURCE_SECONDS) -> bool:
        """Brings the holdings up to date. False if no list came."""
        calls = self._calls
        try:
            listing = await self._list(seconds)
        except Unavailable:
            return False
        if calls == self._calls:  # otherwise we already know something newer
            self._hold(listing)
        return True

    async def poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS if self.holdings.listed else _FIRST_LIST_SECONDS)
            await self.refresh()

    async def _find(self, resource: str, size: int, started: float) -> Found:
        fallbacks, listing = [], None
        try:
            listing = await self._list_unless_skipped()
        except Unavailable as error:
            fallbacks.append(Fallback(Cause.NO_POD_RESOURCES, error.cause))
        list_seconds = time.monotonic() - started
        why_no_spec = _NONE_FITS if self._pods else "no API server"
        if self._pods and listing is not None:
            missing = self._attribution.specs_to_fetch(listing, self.specs, resource, size)
            why_no_spec = await self._fetch_unless_skipped(
                self._pods, missing, seconds_to_wait(started)
            )
        container = self._attribution.identify(listing, self.specs, resource, size, started)
        if listing is not None:
            self._hold(listing)
        if container.pod_spec is None:
            fallbacks.append(Fallback(Cause.NO_POD_SPEC, why_no_spec))
        return Found(container, tuple(fallbacks), list_seconds)

    async def _list_unless_skipped(self) -> Listing:
        if self._list_breaker.tripped:
            raise Unavailable("skipped since it timed out")
        try:
            return await self._list(SOURCE_SECONDS)
        except Unavailable as error:
            if error.cause != "unreachable":  # which costs no time to find out
                self._list_breaker.trip(self.refresh)
            raise

    async def _fetch_unless_skipped(self, pods: Pods, names: list[PodName], seconds: float) -> str:
        """Gets these pods' specs. Returns the cause to give if none of all the specs then fits."""
        if names and self._api_breaker.tripped:
            return "the API server is skipped since it timed out"
        if not await pods.fetch(names, seconds):
            self._api_breaker.trip(lambda: pods.answers_about(names[0], SOURCE_SECONDS))
            return "the API server timed out"
        return _NONE_FITS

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
