"""Finds the container that a call is for, from PodResources and the API server.

`attribution` does the reasoning. This module fetches its facts, waiting about a second for each.
"""

import logging
import time
from typing import NamedTuple

from devplugin.frontends.deviceplugin.attribution import Attribution
from devplugin.kube import Pods
from devplugin.kube.podresources import Unavailable
from devplugin.model import Container, Grants, Listing, PodName
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.placement import Cause, Fallback
from devplugin.resources import Resources
from devplugin.system.jobs import Breaker

log = logging.getLogger(__name__)

_NONE_FITS = "the API server has none that fits"


class Identified(NamedTuple):
    """A call's container, and what it took to find it."""

    container: Container
    fallbacks: tuple[Fallback, ...]
    """The facts that were missing."""
    listing: Listing | None = None
    list_seconds: float = 0


class Identifier:
    """Follows the kubelet's admissions from call to call."""

    def __init__(self, store: AllocationStore, pods: Pods | None, timeouts: NodeTimeouts) -> None:
        self._store, self._pods, self._timeouts = store, pods, timeouts
        self._attribution = Attribution()
        self._list_breaker = Breaker("PodResources", longest_pause_seconds=1)
        self._api_breaker = Breaker("The API server", longest_pause_seconds=5)

    async def identify(
        self, resource: str, size: int, resources: Resources, started: float
    ) -> Identified:
        """The container being admitted, for a call that came at `started`. Never raises."""
        counted = [r for r, each in resources.placeable.items() if not each.undivided]
        self._attribution.pair(
            [r for r in counted if r in resources.gpu_resources],
            next((r for r in counted if r in resources.nic_resources), ""),
        )
        try:
            return await self._identify(resource, size, started)
        except Exception as error:
            log.exception("Cannot tell which container is being admitted")
            self._attribution = Attribution()
            fallback = Fallback(Cause.INTERNAL_ERROR, repr(error))
            return Identified(Container(wants={resource: size}), (fallback,))

    def record(self, resource: str, ids: frozenset[str]) -> Grants:
        """Notes an Allocate for the container last identified, and returns all that it holds."""
        return self._attribution.record(resource, ids, time.monotonic())

    def close(self) -> None:
        self._list_breaker.reset()
        self._api_breaker.reset()

    async def _identify(self, resource: str, size: int, started: float) -> Identified:
        fallbacks, listing, specs = [], None, self._store.specs
        try:
            listing = await self._list_unless_skipped(started)
        except Unavailable as error:
            fallbacks.append(Fallback(Cause.NO_POD_RESOURCES, error.cause))
        list_seconds = time.monotonic() - started
        why_no_spec = _NONE_FITS if self._pods else "no API server"
        if self._pods and listing is not None:
            missing = self._attribution.specs_to_fetch(listing, specs, resource, size)
            why_no_spec = await self._fetch_unless_skipped(self._pods, missing, started)
        container = self._attribution.identify(listing, specs, resource, size, started)
        if container.pod_spec is None:
            fallbacks.append(Fallback(Cause.NO_POD_SPEC, why_no_spec))
        return Identified(container, tuple(fallbacks), listing, list_seconds)

    async def _list_unless_skipped(self, started: float) -> Listing:
        if self._list_breaker.tripped:
            raise Unavailable("skipped since it timed out")
        try:
            return await self._store.list(self._timeouts.source_seconds_left(started))
        except Unavailable as error:
            if error.cause != "unreachable":  # which costs no time to find out
                self._list_breaker.trip(self._store.reconcile)
            raise

    async def _fetch_unless_skipped(self, pods: Pods, names: list[PodName], started: float) -> str:
        """Gets these pods' specs. Returns the cause to give if none of all the specs then fits."""
        if names and self._api_breaker.tripped:
            return "the API server is skipped since it timed out"
        if not await pods.fetch(names, self._timeouts.source_seconds_left(started)):
            seconds = self._timeouts.source_seconds
            self._api_breaker.trip(lambda: pods.answers_about(names[0], seconds))
            return "the API server timed out"
        return _NONE_FITS
