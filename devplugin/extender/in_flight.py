"""Pods that the scheduler has placed, and that the API server does not show as bound yet.

The scheduler binds in the background and turns to the next pod at once, without telling an extender
which node won. So the next pod waits for that binding. If it does not come, as when a gang waits
for its last member, the pod is counted on its likeliest node.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from devplugin.extender.fleet import Booking, Fleet
from devplugin.extender.verdict import Wish
from devplugin.model import PodSpec

BINDING_SECONDS = 1.0
PRESUMED_SECONDS = 30


@dataclass
class _Placed:
    pod: PodSpec
    node: str
    certain: bool


class InFlight:
    def __init__(self, fleet: Fleet, exists: Callable[[PodSpec], Awaitable[bool]]) -> None:
        self._fleet, self._exists = fleet, exists
        self._last: _Placed | None = None
        self._presumed: dict[str, float] = {}  # until when, by UID
        self._waits_in_vain = 0  # since the last binding
        self._news = asyncio.Event()
        fleet.on_pod = self._heard

    def passed(self, pod: PodSpec, nodes: list[str]) -> None:
        self._last = _Placed(pod, nodes[0], len(nodes) == 1) if nodes else None

    def favoured(self, pod: PodSpec, node: str) -> None:
        if self._last and self._last.pod.uid == pod.uid:
            self._last.node = node

    async def settle(self, next_uid: str) -> None:
        """Accounts for every pod before this one."""
        now = time.monotonic()
        for uid in [u for u, until in self._presumed.items() if until < now or u == next_uid]:
            del self._presumed[uid]
            self._fleet.book(uid, None)
        last, self._last = self._last, None
        if last is None or (uid := last.pod.uid) == next_uid:
            return
        pods = self._fleet.pods
        if uid not in pods and not await self._exists(last.pod):
            return
        unseen = uid not in pods  # our watch lags behind the scheduler's

        def is_settled() -> bool:
            return bool(pods[uid].node) if uid in pods else not unseen

        if not last.certain and self._waits_in_vain < 2:  # or a gang would wait for each member
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BINDING_SECONDS):
                    while not is_settled():
                        self._news.clear()
                        await self._news.wait()
        if not is_settled():
            self._fleet.book(uid, Booking(last.node, Wish.of(last.pod)))
            self._presumed[uid] = now + PRESUMED_SECONDS
            self._waits_in_vain += not last.certain

    def _heard(self, uid: str) -> None:
        booking = self._fleet.pods.get(uid)
        if booking is None or booking.node:
            self._presumed.pop(uid, None)
        if booking and booking.node and booking.started == math.inf:
            self._waits_in_vain = 0
        self._news.set()
