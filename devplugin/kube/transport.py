"""Carries requests to a cluster: its TLS, its proxy and its credentials.

urllib3 blocks, so each request has a thread. It is imported there too: the settings are checked at
once, but a restart does not wait for the library. A request that is cancelled before any answer
keeps its thread until the server answers, or its `seconds` are over.
"""

import asyncio
import base64
import contextlib
import socket
import ssl
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from devplugin.kube.api import ApiError, ApiRequest, ApiResponse
from devplugin.kube.kubeconfig import Cluster, User
from devplugin.kube.login import Credential, Login
from devplugin.model import InputError
from devplugin.system.worker import Worker, in_thread

if TYPE_CHECKING:
    import urllib3

T = TypeVar("T")
_Pem = bytes | str | None
"""Its text, or the path of its file."""
_CONNECT_SECONDS = 10
_IDLE_CONNECTIONS = 8
_CHUNK_BYTES = 1 << 16
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
]


class Transport:
    """One user's way to one cluster. Making it sends nothing, and runs no program.

    It raises OSError or ValueError if the settings are bad. It takes no proxy from the environment.
    """

    def __init__(self, cluster: Cluster, user: User) -> None:
        # As in kubectl, any credential that is written in the kubeconfig comes before the program.
        is_written = user.token or user.token_file or user.username or user.has_certificate
        if user.auth_provider and not is_written:
            raise InputError("the kubeconfig's auth-provider is not supported; use an exec program")
        self._cluster, self._user = cluster, user
        self._login = Login(user.exec, cluster) if user.exec and not is_written else None
        self._connections = _Connections(
            cluster,
            _decoded(user.client_certificate_data) or user.client_certificate,
            _decoded(user.client_key_data) or user.client_key,
        )
        self._credential: Credential | None = None
        self._renewing = asyncio.Lock()  # or each watch would ask the person to log in

    @contextlib.asynccontextmanager
    async def open(self, request: ApiRequest) -> AsyncIterator[ApiResponse]:
        """Sends a request, and once more if its credential was refused and there is a new one."""
        credential = await self._current()
        async with self._connections.open(request, self._headers(credential)) as answer:
            is_refused = answer.status == HTTPStatus.UNAUTHORIZED
            if not is_refused or (renewed := await self._current(credential)) == credential:
                yield answer
                return
        async with self._connections.open(request, self._headers(renewed)) as answer:
            yield answer

    def close(self) -> None:
        self._connections.close()

    def _headers(self, credential: Credential | None) -> dict[str, str]:
        if credential and credential.token:
            return {"Authorization": f"Bearer {credential.token}"}
        if self._user.username and self._user.password:
            return {"Authorization": _basic(self._user.username, self._user.password)}
        return {}

    async def _current(self, refused: Credential | None = None) -> Credential | None:
        async with self._renewing:
            old = self._credential
            if old is None or old is refused or old.expired:
                self._credential = await (
                    self._log_in(self._login) if self._login else self._token()
                )
            return self._credential

    async def _token(self) -> Credential | None:
        """The written token. The kubelet replaces a service account's file now and then."""
        token, file = self._user.token, self._user.token_file
        try:
            token = (await in_thread(Path(file).read_text)).strip() if file else token
            return Credential(token) if token else None
        except (OSError, ValueError) as error:
            raise ApiError(str(error)) from None

    async def _log_in(self, login: Login) -> Credential:
        old, new = self._credential, await login.run()
        certificate, key = new.client_certificate_data or "", new.client_key_data or ""
        if certificate != ((old and old.client_certificate_data) or ""):
            try:  # the server knows each connection by the certificate that it showed
                connections = _Connections(self._cluster, certificate.encode(), key.encode())
            except ssl.SSLError:
                raise login.error("printed a certificate and key that are no PEM pair") from None
            self._connections.close()
            self._connections = connections
        return new


class _Connections:
    """The connections to a cluster, through its proxy, with one client certificate or none."""

    def __init__(self, cluster: Cluster, certificate: _Pem, key: _Pem) -> None:
        self._cluster, self._is_used = cluster, False
        self._proxy = _proxy(cluster.proxy_url) if cluster.proxy_url else None
        has_tls = any(url.startswith("https") for url in (cluster.server, cluster.proxy_url or ""))
        self._tls = _tls(cluster, certificate, key) if has_tls else None

    @contextlib.asynccontextmanager
    async def open(
        self, request: ApiRequest, headers: Mapping[str, str]
    ) -> AsyncIterator[ApiResponse]:
        with Worker("api") as worker:

            async def call(job: Callable[[], T]) -> T:
                return await worker.call(self._errors_named()(job))

            async def chunks() -> AsyncIterator[bytes]:
                while chunk := await call(partial(response.read1, _CHUNK_BYTES)):
                    yield chunk

            response = await call(partial(self._send, request, headers))
            try:
                yield ApiResponse(
                    response.status, response.headers.get("Retry-After", ""), chunks()
                )
            finally:
                with contextlib.suppress(OSError, RuntimeError, ValueError):  # if it was all read
                    response.shutdown()  # wakes the thread from a watch
                worker.post(response.close)

    def close(self) -> None:
        if self._is_used:
            self._pool.clear()

    def _send(self, request: ApiRequest, headers: Mapping[str, str]) -> "urllib3.BaseHTTPResponse":
        import urllib3

        seconds = request.seconds
        encoding = "identity" if self._cluster.disable_compression else "gzip"
        return self._pool.urlopen(
            request.method,
            self._cluster.server.rstrip("/") + request.target,
            body=request.body,
            headers={"Content-Type": request.content_type, "Accept-Encoding": encoding, **headers},
            timeout=urllib3.Timeout(connect=min(seconds, _CONNECT_SECONDS), read=seconds),
            retries=False,
            redirect=False,
            preload_content=False,
        )

    @cached_property
    def _pool(self) -> "urllib3.PoolManager":
        import urllib3

        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)  # it was asked for
        self._is_used, proxy = True, self._proxy
        settings: dict[str, Any] = {
            "maxsize": _IDLE_CONNECTIONS,
            "socket_options": _SOCKET_OPTIONS,
            "ssl_context": self._tls,
            "server_hostname": self._cluster.tls_server_name,
        }
        if proxy is None:
            return urllib3.PoolManager(**settings)
        name, password = unquote(proxy.username or ""), unquote(proxy.password or "")
        if proxy.scheme == "socks5":
            from urllib3.contrib.socks import SOCKSProxyManager

            url = _without_login(proxy._replace(scheme="socks5h"))  # the proxy resolves names
            return SOCKSProxyManager(url, name, password, **settings)
        login = {"Proxy-Authorization": _basic(name, password)} if name else None
        # kubectl too checks an https proxy with the cluster's TLS settings.
        return urllib3.ProxyManager(
            _without_login(proxy), proxy_headers=login, proxy_ssl_context=self._tls, **settings
        )

    @contextlib.contextmanager
    def _errors_named(self) -> Iterator[None]:
        from urllib3.exceptions import HTTPError, NewConnectionError, ProxyError

        try:
            yield
        except (HTTPError, OSError, ValueError) as error:
            what = type(error).__name__
            if self._proxy and isinstance(error, NewConnectionError | ProxyError):
                what = f"cannot connect by the proxy {_without_login(self._proxy)}"
            raise ApiError(f"{what}: {error}") from error


def _decoded(data: str | None) -> bytes:
    return base64.b64decode(data or "")


def _tls(cluster: Cluster, certificate: _Pem, key: _Pem) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority = _decoded(cluster.certificate_authority_data)
    if not authority and cluster.certificate_authority:
        authority = Path(cluster.certificate_authority).read_bytes()
    if authority:
        tls.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    elif cluster.insecure_skip_tls_verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    else:
        tls.load_default_certs()
    if certificate:
        with _as_file(certificate) as certificate_file, _as_file(key or certificate) as key_file:
            tls.load_cert_chain(certificate_file, key_file)
    return tls


@contextlib.contextmanager
def _as_file(pem: bytes | str) -> Iterator[str]:
    """`ssl` takes a key only from a file."""
    if isinstance(pem, str):
        Path(pem).stat()  # its own error would not name the file
        yield pem
        return
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(pem)
        yield file.name


def _proxy(text: str) -> SplitResult:
    with contextlib.suppress(ValueError):  # its text may quote a part of the password
        url = urlsplit(text)
        if url.scheme in ("http", "https", "socks5") and url.hostname and url.port != 0:
            return url
    raise ValueError("the cluster's proxy-url is not an http://, https:// or socks5:// URL")


def _without_login(url: SplitResult) -> str:
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"


def _basic(name: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()
