"""What the probe asks of its child, and the answers. An `Address` also travels between hosts."""

from typing import Annotated

from msgspec import Meta, Struct

from devplugin.tools.probe.results import Figure, Obstacle

QUEUE_PAIRS = 4
MARK_BYTES = 32
MIN_MESSAGE_BYTES, MAX_MESSAGE_BYTES = 64 << 10, 4 << 20
_QueuePairNumber = Annotated[int, Meta(ge=2, lt=1 << 24)]


class Address(Struct, frozen=True, kw_only=True):
    """All that one end must know to write to the other."""

    lid: Annotated[int, Meta(ge=0, lt=0xC000)]  # those above are for multicast
    gid: Annotated[str, Meta(pattern=r"\A(?!ff)[0-9a-f]{4}(:[0-9a-f]{4}){7}\Z")]
    mtu: Annotated[int, Meta(ge=1, le=5)]
    """An `ibv_mtu`."""
    queue_pairs: Annotated[
        tuple[_QueuePairNumber, ...], Meta(min_length=QUEUE_PAIRS, max_length=QUEUE_PAIRS)
    ]
    rkey: Annotated[int, Meta(ge=0, lt=1 << 32)]
    start: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
    size: Annotated[int, Meta(ge=MIN_MESSAGE_BYTES, le=MAX_MESSAGE_BYTES)]
    mark: Annotated[bytes, Meta(min_length=MARK_BYTES, max_length=MARK_BYTES)]
    """What its buffer begins with, and so what the other's must after a write."""


class Open(Struct, frozen=True, tag="Open", kw_only=True):
    """Makes an end. Ends are numbered from 0, in the order of their making."""

    nic: str
    port: int
    gid_index: int | None
    """None on InfiniBand, which routes by LID."""
    size: int
    cpus: frozenset[int] = frozenset()
    traffic_class: int = 0
    gpu: str | None = None
    """The ID of the GPU whose memory it uses, in place of the host's."""


class Connect(Struct, frozen=True, tag="Connect"):
    end: int
    to: Address


class Write(Struct, frozen=True, tag="Write"):
    end: int
    seconds: float


class Verify(Struct, frozen=True, tag="Verify"):
    """Has the other end's data arrived?"""

    end: int


class Close(Struct, frozen=True, tag="Close"):
    """Destroys every end."""


class StartCuda(Struct, frozen=True, tag="StartCuda"):
    gpu: str | None = None
    """Also makes a context on this one."""


class Copy(Struct, frozen=True, tag="Copy"):
    source: str
    target: str


Request = Open | Connect | Write | Verify | Close | StartCuda | Copy


class Answer(Struct, frozen=True, kw_only=True):
    obstacle: Obstacle | None = None
    address: Address | None = None
    via: str | None = None
    gbps: Figure | None = None
    latency_us: Figure | None = None
