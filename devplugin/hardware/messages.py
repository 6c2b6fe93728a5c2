"""What the children are asked and what they report: a line of tagged JSON each.

Reports come whenever they are ready, so one about a GPU names it, and silence means a hang.
"""

from enum import Enum

import msgspec

from devplugin.model import MigInstance, Vitals


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Plan(Message, frozen=True):
    """The NVML child's argument."""

    poll_s: float
    turn_s: float | None
    """If set, the GPUs get their first polls in turn, and each is waited for this long."""
    skip_s: dict[int, float]
    """How long to leave some GPUs alone, by index."""


class FindPeers(Message, frozen=True):
    """Answered by `Peers`."""

    index: int
    among: tuple[int, ...]


class Unavailable(Message, frozen=True):
    reason: str


class GpuCount(Message, frozen=True):
    """Repeated at each poll, as a sign of life."""

    count: int


class Turn(Message, frozen=True):
    """This GPU's first poll is about to start, so a crash before its answer is its doing."""

    index: int


class Outdated(Message, frozen=True):
    """The GPUs are no longer those that this child started with."""


class FarEnd(Enum):
    GPU = "gpu"
    CPU = "cpu"
    SWITCH = "switch"
    UNKNOWN = "unknown"


class Link(msgspec.Struct, frozen=True):
    """An active NVLink."""

    far_end: FarEnd
    pci_address: str | None


class Identity(msgspec.Struct, frozen=True):
    uuid: str
    pci_address: str | None
    minor: int | None
    product: str | None
    memory_mib: int | None


class MigLayout(msgspec.Struct, frozen=True):
    instances: tuple[MigInstance, ...]
    error: str | None
    """Why there may be more."""


class GpuReading(Message, frozen=True):
    index: int
    identity: Identity
    links: tuple[Link, ...]
    link_errors: frozenset[str]
    """Why the state of some links could not be read."""
    event_error: str | None
    """Why its events could not be subscribed to."""
    vitals: Vitals
    mig: MigLayout | None
    clique: str | None


class GpuFailure(Message, frozen=True):
    index: int
    reason: str
    lost: bool = False


class XidEvent(Message, frozen=True):
    uuid: str | None
    number: int


class EventsFail(Message, frozen=True):
    reason: str | None
    """None when they work again."""


class Peers(Message, frozen=True):
    """The GPUs that this one reaches over NVLink."""

    index: int
    peers: frozenset[int]


Report = (
    Unavailable
    | GpuCount
    | Turn
    | GpuReading
    | GpuFailure
    | Peers
    | Outdated
    | XidEvent
    | EventsFail
)
