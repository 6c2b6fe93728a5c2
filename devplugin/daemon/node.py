"""The node as it now is: the latest config and snapshot, and the offers that follow from them."""

import logging
from collections.abc import Callable, Mapping, Sequence

from devplugin.daemon.config_source import Loaded
from devplugin.model import Machine, Snapshot
from devplugin.offers import Entry, offer
from devplugin.planner import warm_up

log = logging.getLogger(__name__)


class Node:
    def __init__(self, loaded: Loaded) -> None:
        self.config, self.strategies = loaded.config, loaded.strategies
        self.snapshot = Snapshot(machine=Machine.build())
        self.offers = offer(self.snapshot, self.config)
        self.ever_offered: dict[str, dict[str, Entry]] = {}
        """The kubelet may allocate an ID just as we withdraw it, and that pod must not fail."""
        self._listeners: list[Callable[[], None]] = []

    def on_change(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def configure(self, loaded: Loaded) -> None:
        self.config, self.strategies = loaded.config, loaded.strategies
        self._refresh()

    def observe(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._refresh()

    def lists(self) -> Mapping[str, Sequence[Entry]]:
        return {name: list(o.entries.values()) for name, o in self.offers.resources.items()}

    def _refresh(self) -> None:
        before, self.offers = self.offers, offer(self.snapshot, self.config)
        for warning in self.offers.warnings:
            if warning not in before.warnings:
                log.warning("%s", warning)
        for name, offered in self.offers.resources.items():
            self.ever_offered.setdefault(name, {}).update(offered.entries)
            if (
                name not in before.resources
                or before.resources[name].candidates != offered.candidates
            ):
                names = " ".join(c.device.name for c in offered.candidates.values())
                log.info("Offering %d of %s: %s", len(offered.entries), name, names)
        for listener in self._listeners:
            listener()
        warm_up(self.offers)
