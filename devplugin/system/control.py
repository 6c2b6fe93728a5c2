"""The socket in the state folder by which an operator's commands reach the running plugin.

A request is one line of JSON, and the answer is the rest of the connection.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from devplugin.model import InputError

log = logging.getLogger(__name__)

_NAME = "control.sock"
_ANSWER_SECONDS = 30
_MAX_REQUEST_BYTES = 4096


@contextlib.contextmanager
def _short_path(folder: Path) -> Iterator[Path]:
    """A path to `folder` that leaves room for a socket's name, in the 107 bytes allowed."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def ask(state_dir: Path, request: bytes) -> bytes:
    """Sends one request, and returns the answer. Raises InputError."""
    try:
        with _short_path(state_dir) as folder, socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(str(folder / _NAME))
            connection.sendall(request + b"\n")
            return b"".join(iter(lambda: connection.recv(1 << 16), b""))
    except OSError as error:
        raise InputError(
            f"{state_dir}: no plugin answers here ({error.strerror or error}); "
            "run this where `serve` runs, as the same user and with the same --state-dir"
        ) from None


async def serve(
    state_dir: Path, answer: Callable[[bytes], Awaitable[bytes]], check_seconds: float = 2
) -> None:
    """Answers until cancelled. The newest instance has the socket; if it dies, another does."""

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                if request := await reader.readline():
                    writer.write(await answer(request))
                    await writer.drain()

    has_warned = False
    while True:
        try:
            listener = _bind(state_dir)
        except OSError as error:
            if not has_warned:
                log.warning("`status` will not work: %s: %s", state_dir, error.strerror)
            has_warned = True
            await asyncio.sleep(check_seconds)
            continue
        server = await asyncio.start_unix_server(converse, sock=listener, limit=_MAX_REQUEST_BYTES)
        with contextlib.closing(server):
            while _is_served(state_dir):  # noqa: ASYNC110
                await asyncio.sleep(check_seconds)


def _bind(state_dir: Path) -> socket.socket:
    state_dir.mkdir(parents=True, exist_ok=True)
    with _short_path(state_dir) as folder, socket.socket(socket.AF_UNIX) as listener:
        fresh = folder / f".{_NAME}.{secrets.token_hex(4)}"
        listener.bind(str(fresh))
        fresh.chmod(0o600)
        listener.listen()
        fresh.replace(folder / _NAME)
        return listener.dup()


def _is_served(state_dir: Path) -> bool:
    with contextlib.suppress(OSError), _short_path(state_dir) as folder:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(str(folder / _NAME))
        return True
    return False
