"""The verdict on a device's health."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class Condition:
    """Something that is wrong with a device. A device with nothing wrong has no condition."""

    healthy: bool
    """True if it is only degraded, and is still given to pods."""
    reason: str
    """One of a few stable words, fit for a metric label: `xid`, `link_down`."""
    detail: str
    """For people: what was seen, and what will bring it back."""
    since: float
    """Unix time."""
