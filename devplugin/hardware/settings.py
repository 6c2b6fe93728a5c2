"""The settings of discovery: where to look for the hardware, and how long to wait for it."""

from pathlib import Path

from msgspec import Struct


class Roots(Struct, frozen=True, kw_only=True):
    """Where the host's trees are mounted."""

    sysfs: Path = Path("/sys")
    dev: Path = Path("/dev")
    driver: Path = Path("/")


class HardwareTimeouts(Struct, frozen=True, kw_only=True):
    """The periods and time limits of discovery, in seconds."""

    poll_s: float = 1
    """Between two polls of a GPU. Keep it well under half of `call_s`."""
    full_poll_s: float = 10
    """Between two reads of what seldom changes: NVLinks, row remapping and MIG instances."""
    scan_s: float = 0.5
    """Between two scans of sysfs."""
    settle_s: float = 0.02
    """For the rest of a burst of changes."""
    first_s: float = 2
    """How long NVML's start, sysfs or verbs may hold back the first snapshot."""
    straggler_s: float = 1.5
    """How long a GPU may hold it back after its siblings have answered."""
    call_s: float = 5
    """How long calls may fail or hang before we say so."""
    start_s: float = 60
    """Before a child's first report. Without persistence mode, NVML is slow to start."""
    stall_s: float = 120
    """How long old readings vouch for the devices while NVML is stalled or a file read hangs."""
    grace_s: float = 10
    """How long an NVML that has run may fail to start again before the driver counts as gone."""
    skip_s: float = 300
    """How long a GPU whose calls crash NVML is left alone."""
    retry_s: float = 1
    """Before the NVML child is restarted. It doubles each time."""
    longest_retry_s: float = 30
    idle_retry_s: float = 600
    """Takes the place of `longest_retry_s` on a node with no sign of NVIDIA's kernel driver."""
