"""gRPC over Unix sockets."""

import contextlib
import logging
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

import grpc

log = logging.getLogger(__name__)

MAX_PATH_BYTES = 107
MAX_MESSAGE_BYTES = 4 << 20
"""The largest request that we take. It is also the largest device list that a kubelet takes."""
_NEWBORN_SECONDS = 0.5


def dial(path: Path, max_answer_bytes: int = MAX_MESSAGE_BYTES) -> grpc.aio.Channel:
    options = [
        # Otherwise a new channel inherits the backoff of earlier ones to the same path.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 100),
        ("grpc.default_authority", "localhost"),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.max_receive_message_length", max_answer_bytes),
    ]
    return grpc.aio.insecure_channel(_address(path), options)


async def serve(path: Path, *handlers: grpc.GenericRpcHandler) -> grpc.aio.Server:
    """Starts a server, or raises OSError. Stopping it deletes `path`, whoever owns that by then."""
    options = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
    server = grpc.aio.server(handlers=handlers, options=options)
    try:
        server.add_insecure_port(_address(path))
    except RuntimeError as error:
        raise OSError(f"cannot listen in {path.parent}") from error
    await server.start()
    return server


def is_dead(path: Path) -> bool:
    """Whether it is certain that nobody listens at `path`."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(str(path))
    except OSError as error:
        return isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return False


def is_abandoned(path: Path) -> bool:
    """Whether the socket's owner has died. One that was only just made may be yet to listen."""
    try:
        return abs(time.time() - path.stat().st_mtime) > _NEWBORN_SECONDS and is_dead(path)
    except OSError:
        return True


def remove_abandoned(paths: Iterable[Path]) -> None:
    """Deletes those of these sockets whose instance was killed."""
    for path in paths:
        with contextlib.suppress(OSError):
            if path.is_socket() and is_abandoned(path):
                path.unlink()
                log.info("Removed %s, the socket of a dead instance", path.name)


def _address(path: Path) -> str:
    return f"unix:{quote(bytes(path))}"
