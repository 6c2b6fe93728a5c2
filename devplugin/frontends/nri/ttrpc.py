"""ttrpc, as NRI carries it: two streams of messages that share one socket.

The socket carries frames, each a piece of one channel's bytes. On each channel, a header precedes
each message.
"""

import asyncio
import struct
from collections import defaultdict
from collections.abc import Callable

from devplugin.frontends.nri import nri_pb2 as pb
from devplugin.system.sockets import MAX_MESSAGE_BYTES

_FRAME = struct.Struct(">II")  # channel, length
_HEADER = struct.Struct(">IIBB")  # length, the call's number, kind, flags
_THEIR_CALLS, _OUR_CALLS = 1, 2
_CALL, _REPLY = 1, 2
_LARGEST_FRAME_BYTES = 4096  # the runtime drops the connection if one overfills its read buffer


class ProtocolError(Exception):
    """The runtime has refused our call, or has sent what no runtime would."""


class Connection:
    """A connection to the runtime."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._unread = defaultdict[int, bytearray](bytearray)

    async def serve(self, first: pb.Call, answer: Callable[[str, bytes], bytes]) -> None:
        """Makes one call, and answers the runtime's by method and payload, until that fails."""
        await self._send(_OUR_CALLS, 1, _CALL, first.SerializeToString())
        while True:
            channel, number, message = await self._receive()
            if channel == _THEIR_CALLS:
                call = pb.Call.FromString(message)
                reply = pb.Reply(payload=answer(call.method, call.payload))
                await self._send(channel, number, _REPLY, reply.SerializeToString())
            elif (status := pb.Reply.FromString(message).status).code:
                raise ProtocolError(f"{first.method} was refused: {status.message[:200]!r}")

    async def _send(self, channel: int, number: int, kind: int, message: bytes) -> None:
        data = _HEADER.pack(len(message), number, kind, 0) + message
        for start in range(0, len(data), _LARGEST_FRAME_BYTES):
            piece = data[start : start + _LARGEST_FRAME_BYTES]
            self._writer.write(_FRAME.pack(channel, len(piece)) + piece)
        await self._writer.drain()

    async def _receive(self) -> tuple[int, int, bytes]:
        """The next whole message on either channel, after its channel and its call's number."""
        while True:
            for channel, unread in self._unread.items():
                if len(unread) >= _HEADER.size:
                    length, number, _, _ = _HEADER.unpack_from(unread)
                    if len(unread) >= (end := _HEADER.size + _checked(length)):
                        message = bytes(unread[_HEADER.size : end])
                        del unread[:end]
                        return channel, number, message
            channel, length = _FRAME.unpack(await self._reader.readexactly(_FRAME.size))
            if channel not in (_THEIR_CALLS, _OUR_CALLS):
                raise ProtocolError("it does not speak NRI")
            self._unread[channel] += await self._reader.readexactly(_checked(length))


def _checked(length: int) -> int:
    if length > _HEADER.size + MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message is over the limit of {MAX_MESSAGE_BYTES} bytes")
    return length
