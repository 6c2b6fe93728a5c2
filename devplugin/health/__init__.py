"""Judges the hardware's readings: which devices are out of service, why, and until when."""

from devplugin.health.tracker import Saved, Tracker

__all__ = ["Saved", "Tracker"]
