"""Keeps one published thing in step with the node, whatever the API server or other writers do."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple, Protocol, TypeVar

from prometheus_client import Counter

from devplugin.kube import Api, ApiError
from devplugin.kube.objects import Mirrored, NodeObject, Write
from devplugin.model.errors import printable
from devplugin.node.idle_gate import IdleGate
from devplugin.publish.options import PublishTimeouts

log = logging.getLogger(__name__)
T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 120.0
_TRIES_BEFORE_WARNING = 3
_RESULTS: dict[int | None, str] = {
    HTTPStatus.CONFLICT: "conflict",
    HTTPStatus.FORBIDDEN: "forbidden",
}


class Plan(NamedTuple):
    """The write that would bring the API server in step, if any, and what stands in the way."""

    write: Write | None = None
    warning: str | None = None


class Unseen(Exception):
    """The object has not been listed. The watch has logged why, or has yet to try."""


class NoNode(Exception):
    """The API server has no Node of our name."""


class Part(Protocol):
    """One thing that is published."""

    kind: str

    async def plan(self) -> Plan:
        """What would bring the API server in step. Raises Unseen or NoNode."""


def seen(mirror: Mirrored[T], cure: str) -> T | None:
    if not mirror.listed:
        raise Unseen(cure if mirror.watch.tried.is_set() else "")
    return mirror.latest


def seen_node(mirror: Mirrored[NodeObject]) -> NodeObject:
    if node := seen(mirror, "cannot list this Node; check the API server, and the role"):
        return node
    raise NoNode("the API server has no such Node; check --node-name")


class Publisher:
    """Carries out one part's plans, backing off from failures and from rival writers."""

    def __init__(
        self, part: Part, api: Api, idle_gate: IdleGate, writes: Counter, timeouts: PublishTimeouts
    ) -> None:
        self._timeouts = timeouts
        self.warning: str | None = None
        self._part, self._api, self._idle_gate, self._writes = part, api, idle_gate, writes
        self._trouble: object = None
        self._failures = self._repairs = 0
        self._last: tuple[Write | None, float] = None, 0
        for result in "ok", "failed", *_RESULTS.values():
            writes.labels(part.kind, result)

    async def run(self, is_newest: Callable[[], bool]) -> None:
        while True:
            pause = self._timeouts.tick_seconds
            try:
                if is_newest():
                    pause = await self._step(is_newest)
            except Unseen as cure:
                self.warning = self._worded(str(cure)) if str(cure) else None
            except NoNode as error:
                self._warn(NoNode, str(error))
            except Exception as error:
                self._warn(type(error), f"a bug of ours: {error!r}", error)
                self._failures += 1
                pause = self._backoff(self._failures)
            await asyncio.sleep(pause)

    async def _step(self, is_newest: Callable[[], bool]) -> float:
        """Makes at most one write, and returns how long to pause."""
        await self._idle_gate.wait(self._timeouts.quiet_seconds)
        calls = self._idle_gate.calls
        write, warning = await self._part.plan()
        if calls != self._idle_gate.calls:
            return 0  # an admission began, so the plan may show half a pod
        if write is None:
            self._failures = 0
            self._warn(warning, warning)
            return self._timeouts.tick_seconds
        last, when = self._last
        undone = write == last and time.monotonic() - when < 2 * _LONGEST_PAUSE_SECONDS
        if undone and time.monotonic() - when < self._backoff(self._repairs):
            # News would go out at once, but a tug of war with another writer slows down.
            return self._timeouts.tick_seconds
        if not is_newest():  # a newer instance began while we waited, and may have written this
            return 0
        try:
            await write.send(self._api)
        except ApiError as error:
            return self._failed(error)
        self._writes.labels(self._part.kind, "ok").inc()
        self._last, self._failures = (write, time.monotonic()), 0
        self._repairs = self._repairs + 1 if undone else 0
        if self._repairs == _TRIES_BEFORE_WARNING:
            log.warning("%s", self._worded("something keeps undoing it, so repairs slow down"))
        self._warn(warning, warning)
        return self._timeouts.pause_seconds

    def _failed(self, error: ApiError) -> float:
        self._writes.labels(self._part.kind, _RESULTS.get(error.code, "failed")).inc()
        self._failures += 1
        if error.code != HTTPStatus.CONFLICT or self._failures > _TRIES_BEFORE_WARNING:
            self._warn((ApiError, error.code), f"cannot write, and will keep trying: {error}")
        return self._backoff(self._failures)

    def _warn(self, trouble: object, text: str | None, bug: Exception | None = None) -> None:
        """Logs only when `trouble` is new."""
        self.warning = self._worded(text) if text else None
        if trouble != self._trouble:
            if self.warning:
                log.warning("%s", self.warning, exc_info=bug)
            else:
                log.info("%s", self._worded("working again"))
        self._trouble = trouble

    def _worded(self, text: str) -> str:
        return f"--publish-{self._part.kind}: {printable(text)}"

    def _backoff(self, count: int) -> float:
        longest = min(self._timeouts.pause_seconds * 2.0 ** min(count, 20), _LONGEST_PAUSE_SECONDS)
        return longest * random.uniform(0.5, 1)  # all nodes fail at once
