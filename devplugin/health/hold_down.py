"""Keeps one device out for a while after its fault clears, and longer each time it relapses."""

from dataclasses import dataclass, replace

from devplugin.config import Health
from devplugin.health.findings import NO_DRIVER, Finding

# How a sound device looks while the node boots.
_COMING_UP = frozenset({"link_down", "port_down", "no_uverbs", "fabric_not_ready"})
_MOST_DOUBLINGS = 32


@dataclass(slots=True)
class HoldDown:
    cause: Finding | None = None
    """The latest fault, until the device is back in service."""
    _came_up: bool = False
    _quiet: float | None = None
    """Seconds since the fault cleared, or since the device returned. None while the fault lasts."""
    _strikes: int = 0

    def step(self, faults: list[Finding], elapsed: float, settings: Health) -> Finding | None:
        """What keeps the device out now, `elapsed` seconds after the last step."""
        if NO_DRIVER in faults:  # no fault of the GPU's, which will come up anew with the driver
            self._came_up = False
            return NO_DRIVER
        if not self._came_up and faults and all(f.reason in _COMING_UP for f in faults):
            return faults[0]
        self._came_up = True
        self._quiet = 0 if self._quiet is None else self._quiet + elapsed
        base = settings.hold_down_seconds
        cap = max(base, settings.max_hold_down_seconds)
        if self.cause is None and cap:
            forgiven, self._quiet = divmod(self._quiet, cap)
            self._strikes = max(0, self._strikes - int(forgiven))
        if faults:
            # Only a fault in service is a strike, or one burst of Xids would reach the cap.
            if self.cause is None and self._strikes < _MOST_DOUBLINGS and self._length(base) < cap:
                self._strikes += 1
            self.cause, self._quiet = faults[0], None
            return self.cause
        if self.cause is None:
            return None
        if self._quiet < (length := min(self._length(base), cap)):
            return replace(self.cause, cure=f"that is over, and it returns after {length:g} s")
        self.cause, self._quiet = None, 0
        return None

    def pardon(self) -> None:
        """The latest fault has turned out to be none."""
        self.cause, self._strikes = None, max(0, self._strikes - 1)

    def _length(self, base: float) -> float:
        return base * 2.0 ** (self._strikes - 1)
