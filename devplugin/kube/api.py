"""Requests to the API server. Answers stay bytes, so that a caller decodes only what it needs."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    import httpx2

_MAX_EVENT_BYTES = 16 << 20  # etcd stores no object above 1.5 MiB by default


class ApiError(Exception):
    """A request failed. `code` is its HTTP status, or None if no answer came."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class ApiStatus(msgspec.Struct):
    """The body of a refusal, or of a watch's ERROR event."""

    code: int | None = None
    message: str = ""

    def error(self) -> ApiError:
        return ApiError(f"status {self.code}: {self.message[:300]!r}", self.code)


class Api:
    """A client of the API server. Every failure is an ApiError."""

    def __init__(self, http: "httpx2.AsyncClient", node_name: str) -> None:
        self.node_name = node_name
        self._http = http

    async def get(self, path: str, query: Mapping[str, str], seconds: float) -> bytes:
        async with self._request(path, query, seconds) as response:
            return await response.aread()

    async def post(self, path: str, body: object, seconds: float) -> bytes:
        return await self.send("POST", path, {}, body, seconds)

    async def send(
        self, method: str, path: str, query: Mapping[str, str], body: object, seconds: float
    ) -> bytes:
        """A PATCH is a JSON merge patch."""
        async with self._request(path, query, seconds, method, body) as response:
            return await response.aread()

    @contextlib.asynccontextmanager
    async def stream(
        self, path: str, query: Mapping[str, str], silence_seconds: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The lines of a watch, as they come."""
        async with self._request(path, query, silence_seconds) as response:
            yield _lines(response.aiter_bytes())

    async def close(self) -> None:
        await self._http.aclose()

    @contextlib.asynccontextmanager
    async def _request(
        self,
        path: str,
        query: Mapping[str, str],
        seconds: float,
        method: str = "GET",
        body: object = None,
    ) -> AsyncIterator["httpx2.Response"]:
        import httpx2
        from lightkube import ConfigError

        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        timeout = httpx2.Timeout(seconds, connect=min(seconds, 10))
        try:
            async with self._http.stream(
                method, path, params=query, json=body, headers=headers, timeout=timeout
            ) as response:
                if not response.is_success:
                    raise _refusal(response.status_code, await response.aread())
                yield response
        except (httpx2.HTTPError, ConfigError, OSError, KeyError, ValueError) as error:
            # The last three come from token files and credential programs.
            raise ApiError(f"{type(error).__name__}: {error}") from error


def _refusal(code: int, body: bytes) -> ApiError:
    try:
        message = msgspec.json.decode(body, type=ApiStatus).message
    except ValueError:
        message = body.decode(errors="replace")
    return ApiStatus(code, message).error()


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    # httpx's own line reader also splits at U+0085, which any annotation may hold.
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) > _MAX_EVENT_BYTES:
            raise ApiError(f"a watch event is over {_MAX_EVENT_BYTES} bytes")
        for line in filter(None, lines):
            yield line
