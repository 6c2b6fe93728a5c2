import asyncio
import contextlib
import logging
import signal
import socket

import pytest
from prometheus_client import CollectorRegistry

from devplugin.model import InputError
from devplugin.system import http, monitoring
from devplugin.system.http import Response
from tests.support.plugin import in_loop

LOCAL = "127.0.0.1", 0


async def echo(body):
    if body == b"bad":
        raise InputError("refused")
    if body == b"bug":
        raise KeyError
    return Response(body)


@contextlib.asynccontextmanager
async def listening(address, *arguments, **settings):
    async with http.bound(address) as sockets, http.serving(sockets, *arguments, **settings):
        yield sockets[0].getsockname()[1]


ROUTES = {**monitoring.routes(CollectorRegistry(), lambda: "starting"), ("POST", "/echo"): echo}


@contextlib.asynccontextmanager
async def sent(port, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(data)
        yield reader


def request(line, body="", header=None):
    header = header or f"Content-Length: {len(body)}"
    return f"{line} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n{header}\r\n\r\n{body}".encode()


async def ask(port, data):
    async with sent(port, data) as reader:
        head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
    return int(head.split()[1]), body


@pytest.mark.parametrize(
    ("data", "status", "body"),
    [
        (request("GET /healthz?verbose"), 200, "ok\n"),
        (request("GET /readyz"), 503, "starting\n"),
        (request("POST /echo", "1234"), 200, "1234"),
        (request("POST /echo", "bad"), 400, "refused"),
        (request("POST /echo", "bug"), 500, "see the log"),
        (request("GET /echo"), 405, "POST /echo"),
        (request("GET /other"), 404, "GET /healthz"),
        (request("POST /echo", "", "Content-Length: 5"), 413, "limit of 4 bytes"),
        (request("POST /echo", "5\r\n12345\r\n0\r\n\r\n", "Transfer-Encoding: chunked"), 413, ""),
        (b"nonsense\r\n\r\n", 400, ""),
    ],
)
@in_loop
async def test_each_request_gets_its_status_and_only_a_bug_is_logged(data, status, body, caplog):
    caplog.set_level(logging.WARNING)
    async with listening(LOCAL, ROUTES, 4) as port:
        answer = await ask(port, data)
    assert (answer[0], body in answer[1]) == (status, True)
    assert len(caplog.records) == (status == 500)


@in_loop
async def test_head_is_answered_like_get_without_the_body():
    async with listening(LOCAL, ROUTES) as port:
        for path, status in {"/healthz": 200, "/readyz": 503, "/metrics": 200}.items():
            assert await ask(port, request(f"HEAD {path}")) == (status, "")


@in_loop
async def test_a_body_that_stalls_loses_its_connection():
    stalled = b"POST /echo HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n1"
    async with listening(LOCAL, ROUTES, 4, body_seconds=0) as port:
        assert (await ask(port, stalled))[0] == 408


@pytest.mark.parametrize("data", [b"", b"GET /hea"])
@in_loop
async def test_the_oldest_stalled_connection_makes_room_for_a_probe(data):
    async with (
        listening(LOCAL, ROUTES, max_connections=2) as port,
        sent(port, data) as oldest,
        sent(port, data),
    ):
        assert await ask(port, request("GET /healthz")) == (200, "ok\n")
        with contextlib.suppress(ConnectionResetError):
            assert await oldest.read() == b""


@pytest.mark.parametrize("who_leaves", ["client", "server"])
@in_loop
async def test_a_request_ends_quietly_with_its_connection(who_leaves, caplog):
    caplog.set_level(logging.WARNING)
    started = asyncio.Future()

    async def hang(_):
        started.set_result(asyncio.current_task())
        await asyncio.Future()

    async with contextlib.AsyncExitStack() as server, contextlib.AsyncExitStack() as client:
        port = await server.enter_async_context(listening(LOCAL, {("GET", "/"): hang}))
        await client.enter_async_context(sent(port, request("GET /")))
        handler = await started
        await (client if who_leaves == "client" else server).aclose()
        await handler
    assert not caplog.records


@in_loop
async def test_two_instances_share_a_port_and_leave_the_signals_alone():
    before = signal.getsignal(signal.SIGTERM)
    with socket.create_server(LOCAL, reuse_port=True) as older:
        async with listening(older.getsockname(), ROUTES):
            assert signal.getsignal(signal.SIGTERM) is before


@in_loop
async def test_a_port_in_use_is_refused_with_the_flag_named():
    with (
        socket.create_server(LOCAL) as other,
        pytest.raises(InputError, match=r"--listen 127.0.0.1:\d+: .*in use"),
    ):
        async with listening(other.getsockname(), ROUTES):
            pass


@pytest.mark.parametrize("path", [b"/metrics", b"/readyz"])
@in_loop
async def test_many_scrapes_or_probes_leave_the_loop_to_other_work(path):
    class Costly:
        scrapes = 0

        def collect(self):
            self.scrapes += 1
            sum(range(100_000))
            return []

    registry = CollectorRegistry()
    registry.register(costly := Costly())
    pipelined = b"GET %s HTTP/1.1\r\nHost: x\r\n\r\n" % path * 5
    async with (
        listening(LOCAL, monitoring.routes(registry, lambda: costly.collect() or None)) as port,
        sent(port, pipelined),
        sent(port, pipelined),
    ):
        seen = []
        while costly.scrapes < 10:
            seen.append(costly.scrapes)
            await asyncio.sleep(0)
    assert min(seen.count(scrapes) for scrapes in range(1, 10)) > 0  # never two in one turn
