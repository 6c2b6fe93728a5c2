"""Requests to the API server. Answers stay bytes, so that a caller decodes only what it needs."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from typing import NamedTuple, Protocol
from urllib.parse import urlencode

import msgspec

from devplugin.model.errors import decode_json

MANAGER = "devplugin"
"""Our name in an object's `managedFields`."""
_MAX_EVENT_BYTES = 16 << 20  # etcd stores no object above 1.5 MiB by default
_MAX_RETRY_AFTER_SECONDS = 120


class ApiError(Exception):
    """A request failed. `code` is its HTTP status, or None if no answer came."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class ApiRequest(NamedTuple):
    """One HTTP request. `seconds` is the longest silence that it sits out."""

    method: str
    target: str
    body: bytes | None
    content_type: str
    seconds: float


class ApiResponse(NamedTuple):
    """The head of an HTTP response, and its body as it comes."""

    status: int
    retry_after: str
    chunks: AsyncIterator[bytes]

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks])


class Carrier(Protocol):
    """What takes requests to the server: `transport.Transport`. It raises only ApiError."""

    def open(self, request: ApiRequest) -> contextlib.AbstractAsyncContextManager[ApiResponse]: ...
    def close(self) -> None: ...


class _Details(msgspec.Struct, rename="camel"):
    retry_after_seconds: int = 0


class ApiStatus(msgspec.Struct):
    """The body of a refusal, or of a watch's ERROR event."""

    code: int | None = None
    message: str = ""
    details: _Details = msgspec.field(default_factory=_Details)


class Api:
    """A client of the API server. Every failure is an ApiError.

    When the server asks for a rest with `Retry-After`, every request keeps to it.
    """

    def __init__(self, carrier: Carrier, node_name: str) -> None:
        self.node_name = node_name
        self.namespace = "default"
        """Where a person's command looks for an object that is given by name alone."""
        self._carrier = carrier
        self._rest_until = 0.0

    async def get(self, path: str, query: Mapping[str, str], seconds: float) -> bytes:
        async with self._request(path, query, seconds) as answer:
            return await answer.read()

    async def post(self, path: str, body: object, seconds: float) -> bytes:
        return await self.send("POST", path, {}, body, seconds)

    async def send(
        self, method: str, path: str, query: Mapping[str, str], body: object, seconds: float
    ) -> bytes:
        """A PATCH is a JSON merge patch."""
        form = "merge-patch+json" if method == "PATCH" else "json"
        async with self._request(path, query, seconds, method, body, form) as answer:
            return await answer.read()

    async def apply(self, path: str, ours: object, seconds: float) -> None:
        """Sets our part of an object by server-side apply, which leaves other writers' parts."""
        query = {"fieldManager": MANAGER, "force": "true"}
        async with self._request(path, query, seconds, "PATCH", ours, "apply-patch+yaml") as answer:
            await answer.read()

    @contextlib.asynccontextmanager
    async def stream(
        self, path: str, query: Mapping[str, str], silence_seconds: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The lines of a watch, as they come."""
        async with self._request(path, query, silence_seconds) as answer:
            yield _lines(answer.chunks)

    def refusal(self, status: ApiStatus) -> ApiError:
        """Turns a refusal into its error, and begins the rest that it asks for."""
        seconds = min(status.details.retry_after_seconds, _MAX_RETRY_AFTER_SECONDS)
        rest = max(seconds, 0) * random.uniform(1, 1.5)  # all nodes were told the same
        self._rest_until = max(self._rest_until, time.monotonic() + rest)
        return ApiError(f"status {status.code}: {status.message[:300]!r}", status.code)

    async def close(self) -> None:
        self._carrier.close()

    @contextlib.asynccontextmanager
    async def _request(
        self,
        path: str,
        query: Mapping[str, str],
        seconds: float,
        method: str = "GET",
        body: object = None,
        form: str = "json",
    ) -> AsyncIterator[ApiResponse]:
        if (rest := self._rest_until - time.monotonic()) > seconds:
            raise ApiError("the API server has asked for a rest", HTTPStatus.TOO_MANY_REQUESTS)
        if rest > 0:
            await asyncio.sleep(rest)
        request = ApiRequest(
            method=method,
            target=f"{path}?{urlencode(query)}" if query else path,
            body=None if body is None else msgspec.json.encode(body),
            content_type=f"application/{form}",
            seconds=seconds,
        )
        async with self._carrier.open(request) as answer:
            if not HTTPStatus.OK <= answer.status < HTTPStatus.MULTIPLE_CHOICES:
                raise self.refusal(_status(answer, await answer.read()))
            yield answer


def _status(answer: ApiResponse, body: bytes) -> ApiStatus:
    try:
        message = decode_json(body, ApiStatus).message
    except msgspec.DecodeError:
        message = body.decode(errors="replace")
    wait = answer.retry_after[:9]
    return ApiStatus(answer.status, message, _Details(int(wait) if wait.isdecimal() else 0))


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) > _MAX_EVENT_BYTES:
            raise ApiError(f"a watch event is over {_MAX_EVENT_BYTES} bytes")
        for line in filter(None, lines):
            yield line
