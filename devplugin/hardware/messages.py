"""What the children are asked and what they report: a line of tagged JSON each.

Reports come whenever they are ready, so one about a GPU names it, and silence means a hang.
"""

from enum import Enum

import msgspec

from devplugin.model import Port


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class ScanGpus(Message, frozen=True):
    """Answered by `Unavailable`, or by `GpuCount` and then a reading or failure for each GPU."""


class FindPeers(Message, frozen=True):
    """Answered by `Peers` or `GpuFailure`."""

    index: int
    among: tuple[int, ...]


class ScanVerbs(Message, frozen=True):
    """Answered by `Unavailable` or `VerbsDevices`."""


class Unavailable(Message, frozen=True):
    reason: str


class GpuCount(Message, frozen=True):
    count: int


class FarEnd(Enum):
    GPU = "gpu"
    CPU = "cpu"
    SWITCH = "switch"
    UNKNOWN = "unknown"


class Link(msgspec.Struct, frozen=True):
    """An active NVLink."""

    far_end: FarEnd
    pci_address: str | None


class GpuReading(Message, frozen=True):
    index: int
    uuid: str
    pci_address: str | None
    minor: int | None
    product: str | None
    memory_mib: int | None
    links: tuple[Link, ...]
    link_errors: tuple[str, ...]
    """One for each link whose state could not be read."""


class GpuFailure(Message, frozen=True):
    index: int
    reason: str


class Peers(Message, frozen=True):
    """The GPUs that this one reaches over NVLink."""

    index: int
    peers: frozenset[int]


class VerbsDevices(Message, frozen=True):
    ports: dict[str, tuple[Port, ...]]
    """Of each device that opened."""
    errors: dict[str, str]
    """Why each of the others did not."""


Request = ScanGpus | FindPeers | ScanVerbs
Report = Unavailable | GpuCount | GpuReading | GpuFailure | Peers | VerbsDevices


def encode(message: Message) -> bytes:
    return msgspec.json.encode(message) + b"\n"
