"""The protocol between two probing hosts. A message is a line of JSON, bounded and checked.

Hosts may run different releases, so the tags and the field names must stay.
"""

import asyncio
import contextlib
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from devplugin.model import LinkLayer
from devplugin.tools.probe.meter import Address
from devplugin.tools.probe.results import Limit, Name, Obstacle, ProbeResult

PROTOCOL = 1
MAX_HOSTS = 128
MAX_RAILS = 64
MAX_LINE_BYTES = 4 << 20
_HEARTBEAT = b"\n"
T = TypeVar("T", bound=Struct)


class Hello(Struct, frozen=True, tag="Hello"):
    """The caller's first message."""

    protocol: int
    host: Name
    hosts_digest: Name = msgspec.field(name="roster")


class Welcome(Struct, frozen=True, tag="Welcome"):
    """The answer to a Hello."""

    agreed: bool
    """Both speak one protocol, and were given the same hosts."""


class Rail(Struct, frozen=True):
    """One NIC port of the sender's, as far as its peer needs to know it."""

    link_layer: LinkLayer | None
    limit: Limit | None
    obstacle: Obstacle | None


class Ready(Struct, frozen=True, tag="Ready"):
    """Begins two hosts' measurements: the sender's NICs are idle, and stay so for its peer."""

    rails: Annotated[dict[Name, Rail], Meta(max_length=MAX_RAILS)]


class TransferStep(Struct, frozen=True, tag="Step"):
    """How the sender's part in one step of a transfer went."""

    obstacle: Obstacle | None = None
    address: Address | None = None


class MatrixRow(Struct, frozen=True, tag="Row"):
    """All that the sender measured towards other hosts."""

    results: Annotated[list[ProbeResult], Meta(max_length=MAX_HOSTS * (2 * MAX_RAILS + 2))]


class Lost(Exception):
    """The peer is of no more use. The text completes a sentence about it."""


def encode(message: Struct) -> bytes:
    return msgspec.json.encode(message) + b"\n"


async def receive(reader: asyncio.StreamReader, kind: type[T], silence_s: float) -> T:
    """Returns the next message, passing over heartbeats. Raises Lost."""
    try:
        while True:
            async with asyncio.timeout(silence_s):
                line = await reader.readuntil()
            if line != _HEARTBEAT:
                return msgspec.json.decode(line, type=kind)
    except TimeoutError:
        raise Lost(f"was silent for {silence_s:g} s") from None
    except (OSError, asyncio.IncompleteReadError):
        raise Lost("closed the connection") from None
    except (ValueError, RecursionError, asyncio.LimitOverrunError):
        raise Lost("sent a message that cannot be read") from None


async def heartbeat(writer: asyncio.StreamWriter, every_s: float) -> None:
    """Sends signs of life, so that a peer that waits for us can tell busy from dead."""
    with contextlib.suppress(OSError):
        while not writer.is_closing():
            writer.write(_HEARTBEAT)
            await writer.drain()
            await asyncio.sleep(every_s)


class PeerLink:
    """The two connections to one peer. Each host writes to the one that it made."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, silence_s: float
    ) -> None:
        self._reader, self._writer, self._silence_s = reader, writer, silence_s

    async def swap(self, message: T) -> T:
        """Sends our message, and returns the peer's of the same kind. Raises Lost."""
        if not self._writer.is_closing():
            self._writer.write(encode(message))
        return await receive(self._reader, type(message), self._silence_s)

    def close(self) -> None:
        self._writer.close()
