"""The latest placements, explained when someone asks."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from devplugin.placement import Decision, Outcome, third_party_strategies
from devplugin.placement.explanation import Explanation, explain
from devplugin.placement.runner_up import rivals

_LENGTH = 20
_SEARCH_SECONDS = 2


@dataclass
class _Entry:
    time: float
    outcome: Outcome
    explanation: Explanation | None = None


class History:
    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=_LENGTH)

    def add(self, outcome: Outcome) -> None:
        self._entries.append(_Entry(time.time(), outcome))

    async def explanations(self) -> list[Explanation]:
        """Oldest first. Those for which time runs out have no runner-up yet."""
        entries, deadline = list(self._entries), time.monotonic() + _SEARCH_SECONDS
        for entry in reversed(entries):
            entry.explanation = entry.explanation or await _with_runner_up(entry, deadline)
        return [entry.explanation or explain(entry.outcome, (), entry.time) for entry in entries]


async def _with_runner_up(entry: _Entry, deadline: float) -> Explanation | None:
    outcome = entry.outcome
    if any(
        third_party_strategies(decision.request, outcome.resources, outcome.strategies)
        for decision in outcome.decisions
    ):
        return None  # never in this process
    found: list[Decision] = []
    searches = rivals(outcome)
    while (started := time.monotonic()) < deadline:
        if (rival := next(searches, None)) is None:
            return explain(outcome, found, entry.time)
        found.append(rival)
        await asyncio.sleep(2 * (time.monotonic() - started))  # the kubelet comes first
    return None
