"""The protocols by which pods get devices, one folder each. None imports another.

A front end only queues an account of each answer. Logging, counting and explaining come later.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devplugin.model import Container, Grants
from devplugin.node.state import NodeState
from devplugin.placement import Decision
from devplugin.system.changes import Changes


class Decided(NamedTuple):
    """Devices were proposed for a container."""

    decision: Decision
    seconds: float
    list_seconds: float


class Allocated(NamedTuple):
    """A container was granted devices. `holds` is all that it has by now."""

    container: Container
    holds: Grants
    decision: Decision | None
    state: NodeState
    seconds: float


class Denied(NamedTuple):
    """A container was refused devices, which fails its pod."""

    container: Container
    why: str


class Placed(NamedTuple):
    """A container with all its devices, and the decisions that led there."""

    container: Container
    holds: Grants
    decisions: Sequence[Decision]


class Prepared(NamedTuple):
    """A pod's claims were prepared. `placed` is empty if they had their devices already."""

    placed: Sequence[Placed]
    state: NodeState
    seconds: float


Answer = Decided | Allocated | Denied | Prepared


class Answers:
    """The answers that have been sent, and not yet reported."""

    def __init__(self) -> None:
        self._waiting, self._changes = deque[Answer](), Changes()

    def add(self, answer: Answer) -> None:
        self._waiting.append(answer)
        self._changes.notify()

    async def until_any(self) -> bool:
        return await self._changes.until(lambda: self._waiting)

    def take(self) -> Iterator[Answer]:
        """Yields and removes each, oldest first."""
        while self._waiting:
            yield self._waiting.popleft()
