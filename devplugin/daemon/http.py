"""`/metrics`, `/healthz` and `/readyz`. They are served on the loop, so a stuck loop fails them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from devplugin.model import InputError

log = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 8192
_CLIENT_SECONDS = 5
_TEXT = "text/plain; charset=utf-8"


@contextlib.asynccontextmanager
async def listening(
    address: tuple[str, int], registry: CollectorRegistry, not_ready: Callable[[], str | None]
) -> AsyncIterator[None]:
    def route(method: bytes, path: bytes) -> tuple[HTTPStatus, str, bytes]:
        if method != b"GET":
            return HTTPStatus.METHOD_NOT_ALLOWED, _TEXT, b"only GET\n"
        if path == b"/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(registry)
        if path == b"/readyz" and (reason := not_ready()):
            return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{reason}\n".encode()
        if path in (b"/healthz", b"/readyz"):
            return HTTPStatus.OK, _TEXT, b"ok\n"
        return HTTPStatus.NOT_FOUND, _TEXT, b"try /metrics, /healthz or /readyz\n"

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        hang_ups = OSError, EOFError, ValueError, asyncio.LimitOverrunError
        with contextlib.closing(writer), contextlib.suppress(*hang_ups):
            async with asyncio.timeout(_CLIENT_SECONDS):
                method, target, _ = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
                status, kind, body = route(method, target.partition(b"?")[0])
                head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {kind}\r\n"
                head += f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
                writer.write(head.encode() + body)
                await writer.drain()

    host, port = address
    try:
        # On the host's network, two instances overlap during an upgrade.
        server = await asyncio.start_server(
            answer, host or None, port, limit=_MAX_HEAD_BYTES, reuse_port=port != 0
        )
    except OSError as error:
        raise InputError(f"--listen {host}:{port}: {error.strerror}") from None
    log.info("Listening on %s:%d", *server.sockets[0].getsockname()[:2])
    with contextlib.closing(server):
        yield
