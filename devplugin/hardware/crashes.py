"""Finds the GPUs whose calls crash the NVML child, so that the next one can leave them alone."""

from time import monotonic

from devplugin.hardware.messages import Plan
from devplugin.hardware.settings import HardwareTimeouts


class Crashes:
    """One run of crashes. GPUs go by their index, which holds only while NVML's list does."""

    def __init__(self, timeouts: HardwareTimeouts) -> None:
        self._timeouts = timeouts
        self._crashed = False
        self._skipped_until: dict[int, float] = {}

    def note(self, culprit: int | None) -> None:
        self._crashed = True
        if culprit is not None:
            self._skipped_until[culprit] = monotonic() + self._timeouts.skip_s

    def plan(self) -> Plan:
        now = monotonic()
        return Plan(
            poll_s=self._timeouts.poll_s,
            turn_s=self._timeouts.call_s / 2 if self._crashed else None,
            skip_s={index: end - now for index, end in self._skipped_until.items() if end > now},
        )
