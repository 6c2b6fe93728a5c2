"""The node as it now is: config, snapshot, health and holdings, and the offers that follow."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence, Set

from devplugin.admission import Holdings
from devplugin.daemon.config_source import Loaded
from devplugin.daemon.memory import Memory
from devplugin.health import Tracker
from devplugin.model import Condition, Device, Machine, PodName, Snapshot
from devplugin.offers import Entry, Offers, offer
from devplugin.planner import warm_up

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5  # a hold-down ends with no news from the hardware


class Node:
    def __init__(
        self, loaded: Loaded, holdings: Holdings, memory: Memory, gpus_on_bus: bool = False
    ) -> None:
        self.config, self.strategies = loaded.config, loaded.strategies
        self.snapshot = Snapshot(machine=Machine.build())
        self.offers = offer(self.snapshot, self.config)
        self.ever_offered: dict[str, dict[str, Entry]] = {}
        """The kubelet may allocate an ID just as we withdraw it, and that pod must not fail."""
        self.on_lists: Callable[[Mapping[str, Sequence[Entry]]], None] = lambda lists: None
        self.on_health: Callable[[Device, Condition | None], None] = lambda device, now: None
        self._holdings, self._memory, self._gpus_on_bus = holdings, memory, gpus_on_bus
        self._tracker = Tracker(memory.faults(), memory.boot_id)
        self._inputs: object = None

    def configure(self, loaded: Loaded) -> None:
        self.config, self.strategies = loaded.config, loaded.strategies
        if self._inputs:
            self._refresh()

    def observe(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._refresh()

    def clear(self, device_id: str) -> None:
        self._tracker.clear(device_id)
        self._refresh()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._inputs:
                self._refresh()

    def _refresh(self) -> None:
        held = self._holdings.by_device()
        known = frozenset(held) if self._holdings.listed else None
        conditions = self._tracker.assess(self.snapshot, self.config.health, known, time.time())
        self._memory.keep_faults(self._tracker.saved)  # at every tick, to retry a failed write
        if not self.snapshot.described:
            self._memory.keep_machine(self.snapshot.machine)
        conditions = {**self._held_elsewhere(held), **conditions}
        inputs = self.snapshot, self.config, self.strategies, conditions
        if inputs != self._inputs:
            before = self.offers
            self.offers = offer(
                self.snapshot, self.config, conditions, gpus_on_bus=self._gpus_on_bus
            )
            self._inputs = inputs
            for name, offered in self.offers.resources.items():
                self.ever_offered.setdefault(name, {}).update(offered.entries)
            self.on_lists({r: list(o.entries.values()) for r, o in self.offers.resources.items()})
            self._report(before, self.offers)
            warm_up(self.offers)

    def _held_elsewhere(self, held: Mapping[str, Set[tuple[str, PodName]]]) -> dict[str, Condition]:
        """The kubelet counts each resource apart, so a renamed one would give a device twice."""
        machine, config, found = self.snapshot.machine, self.config, {}
        for devices, ours in (
            (machine.gpus, config.gpus.resource),
            (machine.nics, config.nics.resource),
        ):
            for device in devices:
                if others := {resource for resource, _ in held.get(device.id, ())} - {ours}:
                    before = self.offers.conditions.get(device.id)
                    found[device.id] = Condition(
                        healthy=False,
                        reason="held_elsewhere",
                        detail=f"a pod holds it as {min(others)}; it is offered once that pod ends",
                        since=before.since if before else time.time(),
                    )
        return found

    def _report(self, before: Offers, now: Offers) -> None:
        for warning in now.warnings:
            if warning not in before.warnings:
                log.warning("%s", warning)
        for name, offered in now.resources.items():
            if (
                name not in before.resources
                or offered.entries.keys() != before.resources[name].entries.keys()
            ):
                names = " ".join(c.device.name for c in offered.candidates.values())
                log.info("Offering %d of %s: %s", len(offered.entries), name, names)
        for device in now.machine.devices.values():
            old, new = before.conditions.get(device.id), now.conditions.get(device.id)
            changed = (old and (old.healthy, old.reason)) != (new and (new.healthy, new.reason))
            if changed and device.id not in now.left_out:
                self.on_health(device, new)
