"""Gathers what a NodeResourceTopology is made from, asking the kubelet as seldom as will do."""

import asyncio
import math
import time
from pathlib import Path
from typing import Any

from devplugin.frontends.deviceplugin.admissions import Admissions
from devplugin.hardware.numa import read_numa_nodes
from devplugin.kube.inventory import take_inventory
from devplugin.kube.podresources import Unavailable
from devplugin.model import InputError
from devplugin.node.idle_gate import IdleGate
from devplugin.node.node import Node
from devplugin.publish.topology_manager import ManagerSource
from devplugin.publish.zones import topology

_POLL_SECONDS = 10  # other plugins' devices come and go unannounced
_RETRY_SECONDS = 2
_STALE_SECONDS = 60


class ZoneSource:
    def __init__(
        self,
        node: Node,
        admissions: Admissions,
        lulls: IdleGate,
        managers: ManagerSource,
        kubelet_dir: Path,
        sysfs: Path,
    ) -> None:
        self._node, self._admissions, self._lulls = node, admissions, lulls
        self._managers, self._kubelet_dir, self._sysfs = managers, kubelet_dir, sysfs
        self._news: object = None
        self._due = 0.0
        self._failing_since = math.inf
        self._made: dict[str, Any] | str | None = None

    async def content(self) -> dict[str, Any] | None:
        """None while the kubelet may yet answer. Raises InputError if it cannot be whole."""
        specs = self._admissions.specs.values()
        pods = {(spec.uid, spec.awaiting_admission, spec.finished) for spec in specs}
        news = pods, self._lulls.calls, self._node.resources
        if news != self._news or time.monotonic() >= self._due:
            self._news, self._due = news, time.monotonic() + _POLL_SECONDS
            try:
                self._made, self._failing_since = await self._make(), math.inf
            except InputError as error:
                self._made = str(error)
            except Unavailable as error:
                self._made = self._without_kubelet(error.cause)
        if isinstance(self._made, str):
            raise InputError(self._made)
        return self._made

    async def _make(self) -> dict[str, Any]:
        manager = await self._managers.current()
        if isinstance(manager, str):
            raise InputError(manager)
        nodes = await asyncio.to_thread(read_numa_nodes, self._sysfs)
        inventory = await take_inventory(self._kubelet_dir)
        specs, claims = dict(self._admissions.specs), self._admissions.holdings.claims()
        running = (s for s in specs.values() if not s.awaiting_admission and not s.finished)
        if not inventory.pods and any(running):
            raise Unavailable("it lists no pods")  # as a starting kubelet does
        resources = self._node.resources
        return await asyncio.to_thread(
            topology, nodes, inventory, resources, claims, specs, manager
        )

    def _without_kubelet(self, cause: str) -> str | None:
        now = time.monotonic()
        self._due, self._failing_since = now + _RETRY_SECONDS, min(self._failing_since, now)
        if now - self._failing_since < _STALE_SECONDS:
            return None
        return f"the kubelet's PodResources fails: {cause}"
