"""What each Xid means for its GPU, after the immediate actions in NVIDIA's Xid catalogue."""

from devplugin.config import XidAction, Xids

CONTAINED_MEMORY_ERROR = 94

_ROWS: tuple[tuple[XidAction, str, tuple[int, ...]], ...] = (
    ("ignore", "an application's work failed", (8, 11, 13, 25, 31, 32, 43, 69, 80)),
    ("ignore", "a copy engine failed a job", (39, 40, 41, 70, 71, 72, 75, 76, 77, 85)),
    ("ignore", "a copy engine failed a job", tuple(range(126, 136))),
    ("ignore", "a media engine failed a job", (60, 68, 82, 83, 84, 86, 88, 89, 139)),
    ("ignore", "a media engine failed a job", tuple(range(96, 106))),
    ("ignore", "a memory error was confined to one application", (CONTAINED_MEMORY_ERROR,)),
    ("ignore", "a notice of memory wear or repair", (63, 92, 93, 157, 160, 161)),
    ("ignore", "a notice that needs no action", (37, 38, 44, 66, 67, 106, 107, 121, 137, 141)),
    ("ignore", "a notice that needs no action", (152, 153, 162, 163, 164, 165)),
    # The Xid that these accompany, or the polled recovery action, decides.
    ("ignore", "a sequel to another event", (45, 154, 171, 172)),
    # Whether these are fatal is in registers that NVML's event leaves out. If one is, the
    # recovery action says so before the hold-down ends.
    ("hold", "an NVLink error", (74, *range(144, 151))),
    ("reset", "memory is corrupt or cannot be repaired", (48, 64, 95, 140)),
    ("reset", "the GPU timed out", (46, 109, 158)),
    ("reset", "the GPU's firmware stopped or failed", (62, 119, 120, 143)),
    ("reset", "the GPU dropped off the PCIe bus", (79,)),
    ("reset", "a power cable is not connected", (54,)),
    ("reset", "a security or key fault", (110, 151)),
    ("reset", "a link cannot be used", (136, 155)),
    ("reset", "part of the GPU is being retired", (156,)),
)
TABLE = {number: (action, meaning) for action, meaning, numbers in _ROWS for number in numbers}


def action(number: int, overrides: Xids) -> XidAction:
    if number in overrides.ignore:
        return "ignore"
    if number in overrides.hold:
        return "hold"
    if number in overrides.reset:
        return "reset"
    return TABLE[number][0] if number in TABLE else overrides.unknown


def describe(number: int) -> str:
    return f"Xid {number} ({TABLE[number][1]})" if number in TABLE else f"Xid {number}"
