"""A child process's end of the pipes to its parent, and the framing that both ends use.

`child.py` has the parent's end. This one is apart so that a child need not import asyncio.
"""

import ctypes
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

HEADER_BYTES = 4
_PR_SET_PDEATHSIG = 1


class Codec(Struct, frozen=True):
    """How one end of the pipes encodes what it sends, and decodes what it receives."""

    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]

    def frame(self, message: object) -> bytes:
        """Returns the message as it travels: its length, and then its bytes."""
        body = self.encode(message)
        return len(body).to_bytes(HEADER_BYTES) + body


PICKLE = Codec(pickle.dumps, pickle.loads)


def json_codec(receives: Any = Any) -> Codec:
    """Returns a codec that checks each incoming message against the type `receives`."""
    return Codec(msgspec.json.encode, msgspec.json.Decoder(receives).decode)


class Parent:
    """The parent, as its child sees it. A child makes one first, and from then on dies with it."""

    def __init__(self, codec: Codec) -> None:
        pid, *self.arguments = sys.argv[1:]
        # Watching the pipe is not enough: a call that hangs may hold the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != int(pid):  # it died before the line above
            sys.exit()
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # what a library or a stage prints goes to the log, not among the messages
        self._codec = codec
        self._sending = threading.Lock()

    def requests(self) -> Iterator[Any]:
        """Yields each message from the parent, until it closes the pipe."""
        while length := int.from_bytes(sys.stdin.buffer.read(HEADER_BYTES)):
            yield self._codec.decode(sys.stdin.buffer.read(length))

    def send(self, message: object) -> None:
        """Sends one message. Any thread may call it."""
        frame = self._codec.frame(message)
        with self._sending:
            self._pipe.write(frame)
            self._pipe.flush()
