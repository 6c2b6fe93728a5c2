"""Serves HTTP with uvicorn on the caller's event loop, so that a stuck loop fails its probes."""

import asyncio
import contextlib
import logging
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple

from devplugin.model import InputError

log = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 8192
_REST_PER_WORK = 9  # so a flood gets about a tenth of the time
_LEAST_REST_SECONDS = 0.002
_IDLE_SECONDS = 120  # Go's client drops an idle connection after 90, and should be the one to


class Response(NamedTuple):
    """What a route answers. `kind` is its content type."""

    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    kind: str = "text/plain; charset=utf-8"


Routes = Mapping[tuple[str, str], Callable[[bytes], Awaitable[Response]]]
"""By method and path. Each is given the request's body."""


@contextlib.asynccontextmanager
async def bound(address: tuple[str, int]) -> AsyncIterator[Sequence[socket.socket]]:
    """Yields sockets whose clients wait for `serving`. An empty host is every address."""
    host, port = address
    with contextlib.ExitStack() as cleanup:
        try:
            # On the host's network, two instances overlap during an upgrade.
            binder = await asyncio.get_running_loop().create_server(
                asyncio.Protocol, host or None, port, reuse_port=port != 0, start_serving=False
            )
            with contextlib.closing(binder):
                sockets = [cleanup.enter_context(each.dup()) for each in binder.sockets]
            for each in sockets:
                each.listen()
        except OSError as error:
            raise InputError(f"--listen {host}:{port}: {error.strerror}") from None
        log.info("Listening on %s:%d", *sockets[0].getsockname()[:2])
        yield sockets


@contextlib.asynccontextmanager
async def serving(
    sockets: Sequence[socket.socket],
    routes: Routes,
    max_body_bytes: int = 0,
    *,
    max_connections: int = 64,
    body_seconds: float = 5,
) -> AsyncIterator[None]:
    """Serves `routes` while the block runs.

    Only uvicorn's connections are used. Its `Server` would take over the signals, wake ten times
    a second, and at its connection limit refuse the newcomer, which may be a liveness probe.
    """
    from uvicorn import Config
    from uvicorn.protocols.http.h11_impl import H11Protocol
    from uvicorn.server import ServerState

    config = Config(
        _Application(routes, max_body_bytes, body_seconds),
        http="h11",
        ws="none",
        lifespan="off",
        workers=1,
        proxy_headers=False,
        log_config=None,
        log_level="error",  # or any client could fill the log with bad requests
        access_log=False,
        timeout_keep_alive=_IDLE_SECONDS,
        h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
    )
    config.load()
    connections: list[H11Protocol] = []  # the oldest first

    class Connection(H11Protocol):
        def __init__(self) -> None:
            super().__init__(config, ServerState(), app_state={})

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            connections.append(self)
            if len(connections) > max_connections:
                connections.pop(0).transport.abort()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            if self in connections:
                connections.remove(self)
            for request in self.tasks:  # or clients that hang up could pile up their requests
                request.cancel()

    loop = asyncio.get_running_loop()
    servers = [await loop.create_server(Connection, sock=each) for each in sockets]
    try:
        yield
    finally:
        for server in servers:
            server.close()
        for connection in connections:
            connection.transport.abort()


class _Turns:
    """Lets requests through one by one, with rests, so that many cannot crowd out other work."""

    def __init__(self) -> None:
        self._lock, self._rested_at = asyncio.Lock(), 0.0

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        async with self._lock:
            await asyncio.sleep(self._rested_at - time.monotonic())
            started = time.thread_time()
            yield
            rest = (time.thread_time() - started) * _REST_PER_WORK
            self._rested_at = time.monotonic() + max(rest, _LEAST_REST_SECONDS)


@dataclass(frozen=True)
class _Application:
    """The ASGI application: reads a request's body, and answers with what its route returns."""

    routes: Routes
    max_body_bytes: int
    body_seconds: float
    turns: defaultdict[object, _Turns] = field(default_factory=lambda: defaultdict(_Turns))
    """By route, so that a probe never waits behind scrapes."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        with contextlib.suppress(asyncio.CancelledError):  # the client has gone
            # uvicorn drops the body of an answer to HEAD.
            key = "GET" if scope["method"] == "HEAD" else scope["method"], scope["path"]
            body, route = await self._body(scope, receive), self.routes.get(key)
            is_work = route and key[0] == "POST"  # the extender's, which is what it is there for
            async with contextlib.nullcontext() if is_work else self.turns[route].take():
                response = body if isinstance(body, Response) else await self._answer(*key, body)
            headers = [
                (b"content-type", response.kind.encode()),
                (b"content-length", b"%d" % len(response.body)),
            ]
            if response.status is HTTPStatus.REQUEST_TIMEOUT:
                headers.append((b"connection", b"close"))
            await send(
                {"type": "http.response.start", "status": response.status, "headers": headers}
            )
            await send({"type": "http.response.body", "body": response.body})

    async def _body(self, scope: Any, receive: Any) -> bytes | Response:
        """Returns the request's body, or the refusal of one that is too large or too slow."""
        declared = int(dict(scope["headers"]).get(b"content-length", 0))
        body = bytearray()
        try:
            async with asyncio.timeout(self.body_seconds):
                while max(declared, len(body)) <= self.max_body_bytes:
                    part = await receive()
                    body += part.get("body", b"")
                    if not part.get("more_body") and len(body) <= self.max_body_bytes:
                        return bytes(body)
        except TimeoutError:
            return Response(b"the body came too slowly\n", HTTPStatus.REQUEST_TIMEOUT)
        refusal = f"the body is over the limit of {self.max_body_bytes} bytes\n"
        return Response(refusal.encode(), HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    async def _answer(self, method: str, path: str, body: bytes) -> Response:
        if route := self.routes.get((method, path)):
            try:
                return await route(body)
            except InputError as error:
                return Response(f"{error}\n".encode(), HTTPStatus.BAD_REQUEST)
            except Exception:
                log.exception("Cannot answer %s", path)
                return Response(b"see the log\n", HTTPStatus.INTERNAL_SERVER_ERROR)
        known = any(path == served for _, served in self.routes)
        status = HTTPStatus.METHOD_NOT_ALLOWED if known else HTTPStatus.NOT_FOUND
        return Response(f"try {', '.join(map(' '.join, self.routes))}\n".encode(), status)
