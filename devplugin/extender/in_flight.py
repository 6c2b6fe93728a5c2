"""Follows the pods that the scheduler has placed and not yet bound.

It binds in the background and turns to the next pod at once, without telling an extender which
node won. So the next pod waits for that binding, or for `nominatedNodeName`. If neither comes, as
when a gang waits for its last member, the node is guessed. A guess moves scores, and nothing else:
were it wrong, a refusal could block a gang that fits.
"""

import collections
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from devplugin.extender.cache import CachedPod, ClusterCache
from devplugin.extender.verdict import BEST_SCORE, PodRequest
from devplugin.model import PodSpec

_MAX_WAITS_IN_VAIN = 2  # between two placements, or a gang would wait for each of its members
_GANG_LABEL = "scheduling.x-k8s.io/pod-group"  # the Coscheduling plugin's


class _Scheduled(NamedTuple):
    pod: PodSpec
    likeliest_node: str


class InFlight:
    """Makes sure that the cache knows of the scheduler's last pod before the next is judged."""

    def __init__(
        self,
        cache: ClusterCache,
        exists: Callable[[PodSpec], Awaitable[bool]],
        guess_seconds: float = 30,
    ) -> None:
        self._cache, self._exists, self._guess_seconds = cache, exists, guess_seconds
        self._last: _Scheduled | None = None
        self._expiries: dict[str, float] = {}  # of the guesses, by pod UID
        # The cache's count of placements at each of the latest waits that timed out.
        self._waits_in_vain: collections.deque[int] = collections.deque(maxlen=_MAX_WAITS_IN_VAIN)

    def passed(self, pod: PodSpec, nodes: list[str]) -> None:
        """Records the nodes that passed `/filter`."""
        self._last = _Scheduled(pod, nodes[0]) if nodes else None

    def scored(self, pod: PodSpec, by_node: dict[str, int]) -> dict[str, int]:
        """Records the likeliest node, and returns the scores to answer with.

        The scheduler breaks ties at random. So where the node may have to be guessed, only one
        keeps the best score. Otherwise ties are left to the scheduler's own preferences.
        """
        if not by_node or self._last is None or self._last.pod.uid != pod.uid:
            return by_node
        best = max(by_node, key=by_node.__getitem__)
        self._last = _Scheduled(pod, best)
        if not self._cache.guessed and _GANG_LABEL not in pod.labels:
            return by_node
        return {n: s if n == best else min(s, BEST_SCORE - 1) for n, s in by_node.items()}

    async def settle(self, next_uid: str, seconds: float) -> None:
        """Accounts for every pod before this one, waiting at most `seconds` for news of it."""
        cache, now = self._cache, time.monotonic()
        for uid, until in list(self._expiries.items()):
            if until < now or uid == next_uid:
                del self._expiries[uid]
                cache.guessed.pop(uid, None)
        last, self._last = self._last, None
        if last is None or last.pod.uid == next_uid:
            return
        (pod, node), uid = last, last.pod.uid
        if uid not in cache.pods and not await self._exists(pod):
            return
        was_seen = uid in cache.pods  # our watch may lag behind the scheduler's

        def is_placed_or_gone() -> bool:
            return bool(cache.pods[uid].destination) if uid in cache.pods else was_seen

        has_given_up = self._waits_in_vain.count(cache.placements) == _MAX_WAITS_IN_VAIN
        if not await cache.pod_changes.until(is_placed_or_gone, 0 if has_given_up else seconds):
            cache.guessed[uid] = CachedPod(node, PodRequest.of(pod), priority=pod.priority)
            self._expiries[uid] = now + self._guess_seconds
            self._waits_in_vain.append(cache.placements)
