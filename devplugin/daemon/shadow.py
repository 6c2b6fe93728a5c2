"""`serve --shadow`: judges the placements that other plugins have made, and changes nothing."""

import asyncio
import logging
from collections.abc import Mapping

from devplugin.model import Grants, PodName
from devplugin.node.sandbox import Sandbox
from devplugin.node.state import Node
from devplugin.node.store import AllocationStore
from devplugin.placement.outcome import Comparison, compare, replay

log = logging.getLogger(__name__)

_Key = tuple[PodName, str, frozenset[tuple[str, frozenset[str]]]]


class Shadow:
    """Compares each running container's devices with those that we would have chosen."""

    def __init__(self, node: Node, store: AllocationStore, sandbox: Sandbox) -> None:
        self._node, self._store, self._sandbox = node, store, sandbox
        self._judged: Mapping[_Key, Comparison] = {}
        self._resources = node.state.resources
        self._lock = asyncio.Lock()

    @property
    def comparisons(self) -> list[Comparison]:
        return sorted(self._judged.values(), key=lambda each: (each.pod, each.container))

    def not_ready(self) -> str | None:
        return None if self._store.reconciled else "the kubelet's PodResources does not answer"

    def is_watched(self, resource: str) -> bool:
        return False

    def warnings(self) -> list[str]:
        return []

    async def run(self) -> None:
        while True:
            await self.update()
            await asyncio.sleep(1)

    async def update(self) -> None:
        """Judges each new container by what is free now. A change of resources judges all anew."""
        async with self._lock:
            if (listing := self._store.listing) is None:
                return
            before = self._judged if self._resources is self._node.state.resources else {}
            self._resources, judged = self._node.state.resources, {}
            for pod, containers in listing.items():
                for name, holds in containers.items():
                    key = pod, name, frozenset(holds.items())
                    if found := before.get(key) or await self._judge(pod, name, holds):
                        judged[key] = found
                        if found != self._judged.get(key):
                            _log(found)
            self._judged = judged

    async def _judge(self, pod: PodName, container: str, holds: Grants) -> Comparison | None:
        resources, spec = self._node.state.resources, self._store.specs.get(pod)
        if not holds or (spec and spec.finished):
            return None
        free = self._node.state.likely_free()
        if not (request := replay(resources, holds, free, spec)):
            return None
        decision = await self._sandbox.decide(request, resources, self._node.state.strategies)
        return compare(pod, container, holds, decision, resources)


def _log(found: Comparison) -> None:
    has, ours = (
        " ".join(name for names in side.values() for name in names)
        for side in (found.devices, found.would_choose)
    )
    verdict = "; ".join(found.shortfall) or "no loss"
    log.info("%s/%s has %s; we would choose %s. %s", found.pod, found.container, has, ours, verdict)
