"""Pods that the scheduler has placed, and that the API server does not show as bound yet."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from devplugin.extender.cache import CachedPod, ClusterCache
from devplugin.extender.verdict import PodRequest
from devplugin.model import PodSpec

_MAX_WAITS_IN_VAIN = 2  # between two bindings, or a gang would wait for each of its members


@dataclass
class _Scheduled:
    pod: PodSpec
    node: str
    """Its likeliest."""
    certain: bool


class InFlight:
    """Makes sure that the cache counts the scheduler's last pod before the next is judged.

    The scheduler binds in the background and turns to the next pod at once, without telling an
    extender which node won. So the next pod waits for that binding. If it does not come, as when
    a gang waits for its last member, the pod is assumed to be on its likeliest node.
    """

    def __init__(
        self,
        cache: ClusterCache,
        exists: Callable[[PodSpec], Awaitable[bool]],
        assumed_seconds: float = 30,
    ) -> None:
        self._cache, self._exists, self._assumed_seconds = cache, exists, assumed_seconds
        self._last: _Scheduled | None = None
        # The cache's count of bindings at each of the latest waits that timed out.
        self._waits_in_vain: deque[int] = deque(maxlen=_MAX_WAITS_IN_VAIN)

    def passed(self, pod: PodSpec, nodes: list[str]) -> None:
        """Records the nodes that passed `/filter`."""
        self._last = _Scheduled(pod, nodes[0], certain=len(nodes) == 1) if nodes else None

    def favoured(self, pod: PodSpec, node: str) -> None:
        """Records the node that scored highest in `/prioritize`."""
        if self._last and self._last.pod.uid == pod.uid:
            self._last.node = node

    async def settle(self, next_uid: str, seconds: float) -> None:
        """Accounts for every pod before this one, waiting at most `seconds` for a binding."""
        cache, now = self._cache, time.monotonic()
        for uid, until in list(cache.assumed.items()):
            if until < now or uid == next_uid:
                del cache.assumed[uid]
                cache.count_pod(uid, None)
        last, self._last = self._last, None
        if last is None or last.pod.uid == next_uid:
            return
        uid = last.pod.uid
        if uid not in cache.pods and not await self._exists(last.pod):
            return
        was_seen = uid in cache.pods  # our watch may lag behind the scheduler's

        def is_bound_or_gone() -> bool:
            return bool(cache.pods[uid].node) if uid in cache.pods else was_seen

        has_given_up = self._waits_in_vain.count(cache.bindings) == _MAX_WAITS_IN_VAIN
        if not last.certain and not has_given_up:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not is_bound_or_gone():
                        cache.pod_changed.clear()
                        await cache.pod_changed.wait()
        if not is_bound_or_gone():
            cache.count_pod(uid, CachedPod(last.node, PodRequest.of(last.pod)))
            cache.assumed[uid] = now + self._assumed_seconds
            if not last.certain:
                self._waits_in_vain.append(cache.bindings)
