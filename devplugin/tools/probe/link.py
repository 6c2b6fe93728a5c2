"""What two hosts say to each other: a line of JSON a message, each bounded and checked."""

import asyncio
import contextlib
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from devplugin.model import LinkLayer
from devplugin.tools.probe.messages import Address
from devplugin.tools.probe.results import Limit, Name, Obstacle, Result
from devplugin.tools.probe.roster import MAX_HOSTS

PROTOCOL = 1
MAX_RAILS = 64
MAX_LINE_BYTES = 4 << 20
_BEAT = b"\n"
T = TypeVar("T", bound=Struct)


class Hello(Struct, frozen=True, tag="Hello"):
    protocol: int
    host: Name
    roster: Name
    """A digest."""


class Welcome(Struct, frozen=True, tag="Welcome"):
    agreed: bool
    """Both speak one protocol, and were given the same hosts."""


class Rail(Struct, frozen=True):
    link_layer: LinkLayer | None
    limit: Limit | None
    obstacle: Obstacle | None


class Ready(Struct, frozen=True, tag="Ready"):
    """The sender's NICs are idle, and stay so for the receiver."""

    rails: Annotated[dict[Name, Rail], Meta(max_length=MAX_RAILS)]


class Step(Struct, frozen=True, tag="Step"):
    obstacle: Obstacle | None = None
    address: Address | None = None


class Row(Struct, frozen=True, tag="Row"):
    """All that the sender measured towards other hosts."""

    results: Annotated[list[Result], Meta(max_length=MAX_HOSTS * (2 * MAX_RAILS + 2))]


class Lost(Exception):
    """The message completes a sentence about the peer."""


def encode(message: Struct) -> bytes:
    return msgspec.json.encode(message) + b"\n"


async def receive(reader: asyncio.StreamReader, kind: type[T], silence_s: float) -> T:
    try:
        while True:
            async with asyncio.timeout(silence_s):
                line = await reader.readuntil()
            if line != _BEAT:
                return msgspec.json.decode(line, type=kind)
    except TimeoutError:
        raise Lost(f"was silent for {silence_s:g} s") from None
    except (OSError, asyncio.IncompleteReadError):
        raise Lost("closed the connection") from None
    except (ValueError, RecursionError, asyncio.LimitOverrunError):
        raise Lost("sent a message that cannot be read") from None


async def beat(writer: asyncio.StreamWriter) -> None:
    """Tells a peer that waits for its turn that we are busy, not dead."""
    with contextlib.suppress(OSError):
        while not writer.is_closing():
            writer.write(_BEAT)
            await writer.drain()
            await asyncio.sleep(0.5)


class Link:
    """Each host speaks on the connection that it made, and listens on the one that it accepted."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, silence_s: float
    ) -> None:
        self._reader, self._writer, self._silence_s = reader, writer, silence_s

    async def swap(self, message: T) -> T:
        """Sends ours, and returns the peer's of the same kind. Raises Lost."""
        if not self._writer.is_closing():
            self._writer.write(encode(message))
        return await receive(self._reader, type(message), self._silence_s)

    def close(self) -> None:
        self._writer.close()
