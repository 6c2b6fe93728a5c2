"""Why each container got its devices: kept while its pod runs, and through an upgrade.

Each explanation has a file of its own, so instances that overlap need no lock.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Set
from functools import partial
from pathlib import Path
from typing import Self

from devplugin.node.idle_gate import IdleGate
from devplugin.node.state import Node
from devplugin.placement import Decision, Outcome, third_party_strategies
from devplugin.placement.explanation import Explanation, explain, rivals
from devplugin.system.changes import Changes
from devplugin.system.files import StateFile, write_atomically
from devplugin.system.worker import Worker

_LATEST = 20  # are kept even if their pods have ended
_SEARCH_SECONDS = 2
_DISK_SECONDS = 1
_QUIET_SECONDS = 0.25


class History:
    """An async context manager. While `run` runs, placements are explained and saved."""

    def __init__(self, node: Node, state_dir: Path, idle_gate: IdleGate) -> None:
        self._node, self._folder, self._idle_gate = node, state_dir / "decisions", idle_gate
        self._disk, self._changes = Worker("decisions"), Changes()
        # These go by the Unix time of the placement in nanoseconds, which names its file.
        self._explained: dict[int, Explanation] = {}
        self._outcomes: dict[int, Outcome] = {}
        """Those that have no runner-up yet, since that takes several searches."""
        self._unsaved: set[int] = set()

    async def __aenter__(self) -> Self:
        self._disk.__enter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._explained:
            await self._sync()
        self._disk.__exit__()

    def add(self, outcome: Outcome) -> None:
        now = time.time_ns()
        self._explained[now] = explain(outcome, (), now / 1e9)
        if not _has_third_party_stage(outcome):  # those never run in this process
            self._outcomes[now] = outcome
        self._unsaved.add(now)
        self._forget_old()
        self._changes.notify()

    async def explanations(self) -> list[Explanation]:
        """The explanations, oldest first. Those for which time runs out have no runner-up yet."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SEARCH_SECONDS):
                while self._outcomes:
                    await self._find_runner_up(quiet_seconds=0)
        await self._sync()
        return [self._explained[when] for when in sorted(self._explained)]

    async def run(self) -> None:
        while await self._changes.until(lambda: self._unsaved or self._outcomes):
            await self._idle_gate.wait(_QUIET_SECONDS)
            if self._unsaved:
                await self._sync()
            if self._outcomes:
                await self._find_runner_up(_QUIET_SECONDS)

    async def _find_runner_up(self, quiet_seconds: float) -> None:
        """Completes the latest explanation that lacks one."""
        when, outcome = next(reversed(self._outcomes.items()))
        found: list[Decision] = []
        for rival in rivals(outcome):
            found.append(rival)
            await asyncio.sleep(0.001)  # a call of the kubelet's may be waiting, and comes first
            await self._idle_gate.wait(quiet_seconds)
        if self._outcomes.pop(when, None):
            self._explained[when] = explain(outcome, found, when / 1e9)
            self._unsaved.add(when)

    def _forget_old(self) -> None:
        """Keeps the latest few, and the last of each container whose pod holds devices."""
        holders = {str(each.pod) for each in self._node.state.allocations.records if each.pod}
        in_order = sorted(self._explained.items())
        last = {(e.pod, e.container): when for when, e in in_order if e.pod in holders}
        for when in {when for when, _ in in_order[:-_LATEST]}.difference(last.values()):
            del self._explained[when]
            self._outcomes.pop(when, None)
            self._unsaved.discard(when)

    async def _sync(self) -> None:
        """Saves ours, takes in other processes', and deletes the files of those forgotten.

        One that we have forgotten comes back as another's, and is then forgotten for good.
        """
        changed, self._unsaved = self._unsaved, set()
        exchange = self._disk.call(partial(self._exchange, dict(self._explained), changed))
        if (await asyncio.wait([exchange], timeout=_DISK_SECONDS))[0]:
            known = exchange.result() | self._explained
            self._explained = dict(known)
            self._forget_old()
            for when in known.keys() - self._explained.keys():
                self._disk.call(partial(self._delete, when))

    def _exchange(
        self, ours: Mapping[int, Explanation], changed: Set[int]
    ) -> dict[int, Explanation]:
        saved: set[int] = set()
        with contextlib.suppress(OSError):  # the allocation store warns of an unwritable folder
            saved = {int(f.stem) for f in self._folder.glob("*.json") if f.stem.isdecimal()}
            for when in changed | (ours.keys() - saved):
                file = self._file(when)
                write_atomically(file.path, file.dump(ours[when]), fsync=False)
        return {when: found for when in saved - ours.keys() if (found := self._file(when).load())}

    def _delete(self, when: int) -> None:
        with contextlib.suppress(OSError):
            self._file(when).path.unlink()

    def _file(self, when: int) -> StateFile[Explanation]:
        return StateFile.of_json(self._folder / f"{when}.json", Explanation)


def _has_third_party_stage(outcome: Outcome) -> bool:
    return any(
        third_party_strategies(decision.request, outcome.resources, outcome.strategies)
        for decision in outcome.decisions
    )
