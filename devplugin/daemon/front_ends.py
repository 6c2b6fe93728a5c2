"""Runs the front end that `--api` names, and the other for the sake of its earlier pods.

Pods from before a change of API still need the old one. A device plugin's could not restart a
container without it, and a claim's could not end. So it lingers, and grants nothing new.
"""

import asyncio
import contextlib
import logging
import os
import random
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from devplugin.frontends.deviceplugin.plugin import DevicePlugin
from devplugin.node.state import Node
from devplugin.node.store import AllocationStore
from devplugin.system import locks

if TYPE_CHECKING:
    from devplugin.frontends.dra.driver import Driver

log = logging.getLogger(__name__)

_STANDING_BY = "another instance serves this node through the other API; this one waits for its end"
_PAUSE_SECONDS = 0.02, 0.1


class FrontEnds:
    """Serves the kubelet while `run` runs."""

    def __init__(
        self,
        device_plugin: DevicePlugin,
        make_driver: Callable[[], "Driver"] | None,
        node: Node,
        store: AllocationStore,
        kubelet_dir: Path,
        state_dir: Path,
    ) -> None:
        """Without the API server there is no `make_driver`."""
        self._device_plugin, self._make_driver = device_plugin, make_driver
        self._node, self._store = node, store
        self._registry, self._state_dir = kubelet_dir / "plugins_registry", state_dir
        self._driver: Driver | None = None
        self._is_standing_by = False

    async def run(self) -> None:
        async with self._only_api(), asyncio.TaskGroup() as tasks:
            tasks.create_task(self._device_plugin.run())
            if self._make_driver:
                # The kubelet unprepares even a claim that we refused, and have no record of.
                if not self._dra and not (self._has_served_dra() and self._may_register()):
                    await self._node.until(self._has_claims)
                self._driver = self._driver or self._make_driver()
                tasks.create_task(self._driver.run())

    async def until_watched(self, seconds: float) -> None:
        """Waits at most this long for the kubelet to ask the device plugin for its devices."""
        await self._device_plugin.endpoints.until_streaming(seconds)

    def is_watched(self, resource: str) -> bool:
        """Whether the kubelet can get this resource from us."""
        if self._dra:
            return self._driver is not None and self._driver.registered
        return self._device_plugin.endpoints.streaming.get(resource, False)

    def not_ready(self) -> str | None:
        """One that stands by is ready, or a rolling update would never stop the other."""
        if (self._dra or self._has_claims()) and not self._may_register():
            needs = f"the API server and a writable {self._registry}"
            return f"claims need {needs}; check the chart's kubeletDir and dra.finishClaims"
        if self._is_standing_by:
            return None
        if why := self._device_plugin.not_ready():
            return why
        if self._dra:
            return self._driver.not_ready() if self._driver else "the DRA driver is starting"
        return None

    def warnings(self) -> list[str]:
        return [_STANDING_BY] if self._is_standing_by else []

    @property
    def _dra(self) -> bool:
        return self._node.state.resources.by_claims

    def _may_register(self) -> bool:
        return self._make_driver is not None and os.access(self._registry, os.W_OK)

    def _has_served_dra(self) -> bool:
        return os.access(self._state_dir / "dra.lock", os.F_OK)

    def _has_claims(self) -> bool:
        return any(record.is_of_our_claims for record in self._store.allocations.records)

    @contextlib.asynccontextmanager
    async def _only_api(self) -> AsyncIterator[None]:
        """Waits until no other instance serves the other API, and keeps any from starting to."""
        own, other = (self._state_dir / f"{api}.lock" for api in ("device-plugin", "dra"))
        own, other = (other, own) if self._dra else (own, other)
        with contextlib.ExitStack() as held:
            while True:
                with contextlib.suppress(OSError):  # without a state folder, nobody can tell
                    held.enter_context(locks.shared(own))
                if not locks.is_held(other):
                    break
                held.close()  # that one may be waiting for us
                if not self._is_standing_by:
                    log.warning("Standing by: %s", _STANDING_BY)
                self._is_standing_by = True
                await asyncio.sleep(random.uniform(*_PAUSE_SECONDS))
            if self._is_standing_by:
                await self._store.take_over()
                self._is_standing_by = False
            yield
