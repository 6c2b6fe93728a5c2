"""A small HTTP server on the event loop, so that a stuck loop fails its probes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import NamedTuple

import h11
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from devplugin.model import InputError

log = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 8192
_MAX_CLIENTS = 64
_REQUEST_SECONDS = 5
_IDLE_SECONDS = 120  # Go's client drops an idle connection after 90, and should be the one to


class Response(NamedTuple):
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    kind: str = "text/plain; charset=utf-8"


Routes = Mapping[tuple[str, str], Callable[[bytes], Awaitable[Response]]]
"""By method and path. Each is given the request's body."""


def monitoring(registry: CollectorRegistry, not_ready: Callable[[], str | None]) -> Routes:
    async def metrics(_: bytes) -> Response:
        return Response(generate_latest(registry), kind=CONTENT_TYPE_PLAIN_0_0_4)

    async def alive(_: bytes) -> Response:
        return Response(b"ok\n")

    async def ready(_: bytes) -> Response:
        if reason := not_ready():
            return Response(f"{reason}\n".encode(), HTTPStatus.SERVICE_UNAVAILABLE)
        return Response(b"ok\n")

    return {("GET", "/metrics"): metrics, ("GET", "/healthz"): alive, ("GET", "/readyz"): ready}


@contextlib.asynccontextmanager
async def listening(
    address: tuple[str, int], routes: Routes, max_body_bytes: int = 0
) -> AsyncIterator[int]:
    """Yields the port."""
    clients: dict[asyncio.Task[None], None] = {}

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(clients) >= _MAX_CLIENTS:  # idle connections must not lock out a probe
            oldest = next(iter(clients))
            del clients[oldest]
            oldest.cancel()
        client = asyncio.create_task(_Client(reader, writer, routes, max_body_bytes).serve())
        clients[client] = None
        client.add_done_callback(lambda _: clients.pop(client, None))
        client.add_done_callback(lambda _: writer.close())

    host, port = address
    try:
        # On the host's network, two instances overlap during an upgrade.
        server = await asyncio.start_server(accept, host or None, port, reuse_port=port != 0)
    except OSError as error:
        raise InputError(f"--listen {host}:{port}: {error.strerror}") from None
    host, port = server.sockets[0].getsockname()[:2]
    log.info("Listening on %s:%d", host, port)
    try:
        yield port
    finally:
        server.close()
        for client in clients:
            client.cancel()


class _Client:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, routes: Routes, most: int
    ) -> None:
        self._reader, self._writer, self._routes, self._most = reader, writer, routes, most
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD_BYTES)

    async def serve(self) -> None:
        with contextlib.suppress(OSError, h11.LocalProtocolError):
            try:
                while isinstance(request := await self._next(_IDLE_SECONDS), h11.Request):
                    await self._send(await self._answer(request, await self._body(request)))
                    self._http.start_next_cycle()  # raises if the client is done with us
            except h11.RemoteProtocolError as error:
                await self._send(
                    Response(f"{error}\n".encode(), HTTPStatus(error.error_status_hint))
                )
                # Closing on unread bytes would reset the connection, and lose the answer.
                self._writer.write_eof()
                async with asyncio.timeout(_REQUEST_SECONDS):
                    while await self._reader.read(1 << 16):
                        pass

    async def _next(self, seconds: float | None = None) -> object:
        async with asyncio.timeout(seconds):
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._reader.read(1 << 16))
        return event

    async def _body(self, request: h11.Request) -> bytes:
        too_large = h11.RemoteProtocolError(
            f"the body is over the limit of {self._most} bytes", 413
        )
        if int(dict(request.headers).get(b"content-length", 0)) > self._most:
            raise too_large
        if self._http.they_are_waiting_for_100_continue:
            self._writer.write(
                self._http.send(h11.InformationalResponse(status_code=100, headers=[]))
            )
        body = bytearray()
        async with asyncio.timeout(_REQUEST_SECONDS):
            while isinstance(part := await self._next(), h11.Data):
                body += part.data
                if len(body) > self._most:
                    raise too_large
        return bytes(body)

    async def _answer(self, request: h11.Request, body: bytes) -> Response:
        path = request.target.partition(b"?")[0].decode("latin-1")
        if route := self._routes.get((request.method.decode(), path)):
            try:
                return await route(body)
            except InputError as error:
                return Response(f"{error}\n".encode(), HTTPStatus.BAD_REQUEST)
            except Exception:
                log.exception("Cannot answer %s", path)
                return Response(b"see the log\n", HTTPStatus.INTERNAL_SERVER_ERROR)
        known = any(path == served for _, served in self._routes)
        status = HTTPStatus.METHOD_NOT_ALLOWED if known else HTTPStatus.NOT_FOUND
        return Response(f"try {', '.join(map(' '.join, self._routes))}\n".encode(), status)

    async def _send(self, response: Response) -> None:
        headers = [("Content-Type", response.kind), ("Content-Length", str(len(response.body)))]
        head = h11.Response(
            status_code=response.status, reason=response.status.phrase, headers=headers
        )
        events = head, h11.Data(data=response.body), h11.EndOfMessage()
        self._writer.write(b"".join(self._http.send(event) or b"" for event in events))
        async with asyncio.timeout(_REQUEST_SECONDS):
            await self._writer.drain()
