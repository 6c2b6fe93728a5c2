"""Judges the hardware's readings: which devices are out of service, why, and until when."""

from devplugin.health.saved import Saved
from devplugin.health.tracker import Tracker

__all__ = ["Saved", "Tracker"]
