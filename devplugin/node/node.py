"""The node as it now is: config, snapshot, health and holdings, and the offers that follow."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from devplugin.edits.gpus import cdi_name, extra_cdi_names
from devplugin.health import Tracker
from devplugin.model import Condition, Device, Machine, Snapshot
from devplugin.node.config_source import Loaded
from devplugin.node.conflicts import held_on_contested_links, holders, withheld
from devplugin.node.holdings import Holdings
from devplugin.node.ledger import Claim
from devplugin.node.state_store import StateStore
from devplugin.placement import warm_up
from devplugin.resources import AdvertisedId, Resources, build_resources
from devplugin.topology.nccl_tree import NcclTree
from devplugin.topology.overlay import overlay

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5  # a hold-down ends with no news from the hardware


class Node:
    def __init__(
        self,
        loaded: Loaded,
        holdings: Holdings,
        memory: StateStore,
        gpus_on_bus: bool,
        nccl_tree: NcclTree | None,
    ) -> None:
        self.config, self.strategies = loaded.config, loaded.strategies
        self.snapshot = Snapshot(machine=Machine.build())
        self.resources = build_resources(self.snapshot, self.config)
        self.ever_advertised: dict[str, dict[str, AdvertisedId]] = {}
        """The kubelet may allocate an ID just as we withdraw it, and that pod must not fail."""
        self.resolvable: frozenset[str] | None = None
        """The CDI names that the host has specs for, once they have been read."""
        self.changed = asyncio.Event()
        self.on_lists: Callable[[Mapping[str, Sequence[AdvertisedId]]], None] = lambda lists: None
        self.on_health: Callable[[Device, Condition | None], None] = lambda device, now: None
        self._holdings, self._memory, self._gpus_on_bus = holdings, memory, gpus_on_bus
        self._nccl_tree = nccl_tree
        self._tracker = Tracker(memory.faults(), memory.boot_id)
        self._inputs: object = None
        self._plain: tuple[object, Resources] = None, self.resources

    def configure(self, loaded: Loaded) -> None:
        self.config, self.strategies = loaded.config, loaded.strategies
        if self._inputs:
            self.refresh()

    def observe(self, snapshot: Snapshot) -> None:
        self.snapshot = overlay(snapshot, self._nccl_tree)
        self.refresh()

    def clear(self, device_id: str) -> None:
        self._tracker.clear(device_id)
        claims = holders(self._holdings.claims(), self.snapshot.machine).get(device_id, ())
        self._holdings.ledger.forget((claim.resource, claim.id) for claim in claims)
        self.refresh()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._inputs:
                self.refresh()

    @property
    def healthy_resources(self) -> Resources:
        """As if nothing were wrong with any device."""
        return self._plain[1]

    def resolve(self, names: frozenset[str] | None) -> None:
        self.resolvable = names
        self.refresh()

    def refresh(self) -> None:
        if (inputs := (self.snapshot, self.config)) != self._plain[0]:
            self._plain = inputs, build_resources(*inputs, gpus_on_bus=self._gpus_on_bus)
        claims, plain = self._holdings.claims(), self._plain[1]
        held = frozenset(holders(claims, plain.machine)) if self._holdings.listed else None
        health = self._tracker.assess(self.snapshot, self.config.health, held, time.time())
        self._memory.keep_faults(self._tracker.saved)  # at every tick, to retry a failed write
        self._memory.keep_ledger(self._holdings.ledger)
        if not self.snapshot.described:
            self._memory.keep_machine(self.snapshot.machine)
        conditions = {
            **self._without_cdi_spec(plain),
            **health,
            **self._held_elsewhere(claims, plain),
            **{device: condition for device, condition in health.items() if not condition.healthy},
        }
        kept = held_on_contested_links(claims, plain)
        everything = *inputs, self.strategies, conditions, self.resolvable, kept
        if everything != self._inputs:
            self._inputs = everything
            self._publish(
                build_resources(*inputs, conditions, gpus_on_bus=self._gpus_on_bus, held=kept)
            )

    def _publish(self, resources: Resources) -> None:
        handover = self.config.gpus.handover
        if handover.uses_cdi and self.resolvable is not None:
            missing = (name for name in extra_cdi_names(handover) if name not in self.resolvable)
            warnings = (f"no CDI spec has {name}, so pods do not get it" for name in missing)
            resources = replace(resources, warnings=(*resources.warnings, *warnings))
        before, self.resources = self.resources, resources
        for name, offered in resources.advertised.items():
            self.ever_advertised.setdefault(name, {}).update(offered.entries)
        self.on_lists({r: list(o.entries.values()) for r, o in resources.advertised.items()})
        self.changed.set()
        self._report(before, resources)
        warm_up(resources)

    def _held_elsewhere(
        self, claims: Sequence[Claim], resources: Resources
    ) -> dict[str, Condition]:
        detail = "a pod holds it as {}, in a way that is no longer offered; it waits for that pod"
        return {
            device: self._condition(device, False, "held_elsewhere", detail.format(resource))
            for device, resource in withheld(claims, resources).items()
        }

    def _without_cdi_spec(self, resources: Resources) -> dict[str, Condition]:
        """Only degraded: the runtime may have folders that we do not see, and it retries."""
        handover = self.config.gpus.handover
        if not handover.uses_cdi or self.resolvable is None:
            return {}
        entries = (
            e for r in resources.gpu_resources for e in resources.placeable[r].entries.values()
        )
        names = {cdi_name(entry, handover): entry.device.id for entry in entries}
        detail = "no CDI spec has {}, so its pods cannot start; run `nvidia-ctk cdi generate`"
        return {
            device: self._condition(device, True, "no_cdi_spec", detail.format(name))
            for name, device in names.items()
            if name not in self.resolvable
        }

    def _condition(self, device: str, healthy: bool, reason: str, detail: str) -> Condition:
        before = self.resources.conditions.get(device)
        since = before.since if before and before.reason == reason else time.time()
        return Condition(healthy=healthy, reason=reason, detail=detail, since=since)

    def _report(self, before: Resources, now: Resources) -> None:
        for warning in now.warnings:
            if warning not in before.warnings:
                log.warning("%s", warning)
        for name, offered in now.advertised.items():
            was = before.advertised.get(name)
            if was is None or offered.entries.keys() != was.entries.keys():
                names = " ".join(device.name for device in offered.members)
                log.info("Offering %d of %s: %s", len(offered.entries), name, names)
        for device in now.machine.devices.values():
            old, new = before.conditions.get(device.id), now.conditions.get(device.id)
            changed = (old and (old.healthy, old.reason)) != (new and (new.healthy, new.reason))
            if changed and device.id not in now.left_out:
                self.on_health(device, new)
