"""Keeps the roster of NICs up to date, and waits neither for sysfs nor for verbs."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic

from devplugin.hardware import rdma, verbs
from devplugin.hardware.nic_roster import NicRoster
from devplugin.hardware.nic_scan import Scan, Scanner
from devplugin.hardware.settings import HardwareTimeouts, Roots
from devplugin.model import Machine
from devplugin.system.worker import Worker


class NicWatch:
    def __init__(
        self, roots: Roots, known: Machine, timeouts: HardwareTimeouts, changed: Callable[[], None]
    ) -> None:
        self._roots, self._timeouts, self._changed = roots, timeouts, changed
        self.roster = NicRoster(known.nics)
        self.ready = False
        self.rdma_cm = False
        self.warnings: tuple[str, ...] = ()
        self._applied: object = None
        self._asked: set[tuple[str, str | None]] = set()
        self._opinion: asyncio.Task[verbs.VerbsAnswer] | None = None

    async def run(self) -> None:
        timeouts = self._timeouts
        scanner = Scanner(self._roots, timeouts.settle_s)
        use_verbs = verbs.usable(self._roots.dev)
        first_by = monotonic() + timeouts.first_s
        with Worker("nic-scan") as worker:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    known = tuple(self.roster.nics.values())
                    scan = await self._outwait(worker.call(partial(scanner.scan, known)))
                    if use_verbs:
                        self._ask_verbs(scan, tasks)
                    if self._opinion and not self.ready:
                        await asyncio.wait([self._opinion], timeout=first_by - monotonic())
                    self._take_in(scan)
                    await asyncio.sleep(timeouts.scan_s)

    async def _outwait(self, scan: asyncio.Future[Scan]) -> Scan:
        """Starts no second read beside a stuck one: it would stick too, and cost a thread."""
        limit_s = self._timeouts.call_s if self.ready else self._timeouts.first_s
        await asyncio.wait([scan], timeout=limit_s)
        if not scan.done():
            self.rdma_cm = rdma.node_exists(self._roots.dev, "rdma_cm")
            self._applied = None
            self._say(
                f"A read under {self._roots.sysfs} hangs, so the NICs are shown as they last were."
            )
        return await scan

    def _ask_verbs(self, scan: Scan, tasks: asyncio.TaskGroup) -> None:
        devices = {(nic.name, nic.uverbs) for nic in scan.live}
        if devices != self._asked and (not self._opinion or self._opinion.done()):
            self._asked = devices
            self._opinion = tasks.create_task(verbs.ask(self._timeouts)) if devices else None

    def _take_in(self, scan: Scan) -> None:
        opinion = self._opinion.result() if self._opinion and self._opinion.done() else None
        if (scan, opinion) == self._applied:
            return
        self._applied = scan, opinion
        warnings = list(scan.warnings)
        if isinstance(opinion, verbs.NoVerbs):
            warnings.append(f"NICs are known from sysfs alone: {opinion.reason}.")
        elif opinion:
            merged = verbs.merge(list(scan.live), opinion, warnings)
            scan = replace(scan, live=tuple(map(rdma.without_representors, merged)))
        self.roster.update(scan)
        self.rdma_cm = scan.rdma_cm
        self._say(*warnings)

    def _say(self, *warnings: str) -> None:
        self.ready, self.warnings = True, warnings
        self._changed()
