"""`serve --shadow`: judges the placements that other plugins have made, and changes nothing."""

import asyncio
import logging
from collections.abc import Mapping

from devplugin.frontends.deviceplugin.admissions import Admissions
from devplugin.model import Grants, PodName
from devplugin.node.node import Node
from devplugin.node.sandbox import Sandbox
from devplugin.placement.comparison import Comparison, compare, replay

log = logging.getLogger(__name__)

_Key = tuple[PodName, str, frozenset[tuple[str, frozenset[str]]]]


class Shadow:
    def __init__(self, node: Node, admissions: Admissions, sandbox: Sandbox) -> None:
        self._node, self._admissions, self._sandbox = node, admissions, sandbox
        self._judged: Mapping[_Key, Comparison] = {}
        self._resources = node.resources
        self._lock = asyncio.Lock()

    @property
    def comparisons(self) -> list[Comparison]:
        return sorted(self._judged.values(), key=lambda each: (each.pod, each.container))

    async def run(self) -> None:
        while True:
            await self.update()
            await asyncio.sleep(1)

    async def update(self) -> None:
        """A container is judged by what was free when we first saw it, until the offers change."""
        async with self._lock:
            before = self._judged if self._resources is self._node.resources else {}
            self._resources, judged = self._node.resources, {}
            for pod, containers in self._admissions.listing.items():
                for name, holds in containers.items():
                    key = pod, name, frozenset(holds.items())
                    if found := before.get(key) or await self._judge(pod, name, holds):
                        judged[key] = found
                        if found != self._judged.get(key):
                            _log(found)
            self._judged = judged

    async def _judge(self, pod: PodName, container: str, holds: Grants) -> Comparison | None:
        resources, spec = self._resources, self._admissions.specs.get(pod)
        if not holds or (spec and spec.finished):
            return None
        free = {r: self._admissions.holdings.free(each) for r, each in resources.placeable.items()}
        if not (request := replay(resources, holds, free, spec.strategy if spec else None)):
            return None
        decision = await self._sandbox.decide(request, resources, self._node.strategies)
        return compare(pod, container, holds, decision, resources)


def _log(found: Comparison) -> None:
    has, ours = (
        " ".join(name for names in side.values() for name in names)
        for side in (found.devices, found.would_choose)
    )
    verdict = "; ".join(found.shortfall) or "no loss"
    log.info("%s/%s has %s; we would choose %s. %s", found.pod, found.container, has, ours, verdict)
