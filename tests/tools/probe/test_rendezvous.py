"""One real host and a peer that misbehaves, over loopback and in simulated time."""

import asyncio
import contextlib
import socket

import pytest

from devplugin.model import InputError
from devplugin.tools.probe import link
from devplugin.tools.probe.rendezvous import Host, Peers, digest, find_self
from devplugin.tools.probe.results import Blocked
from tests.support.clock import in_simulated_time, now
from tests.support.plugin import running

TIMEOUT_S = 10


def free_host():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return Host(*taken.getsockname())


@contextlib.asynccontextmanager
async def connecting(peer):
    own = free_host()
    peers = Peers(hosts=[own, peer], own=own, wait_s=30, heartbeat_s=5)
    rendezvous = await find_self(peers, TIMEOUT_S)
    async with rendezvous.connecting():
        yield rendezvous


@contextlib.asynccontextmanager
async def idle_peer():
    """A peer that welcomes each call, and then neither reads nor calls back."""
    writers = []

    def welcome(_, writer):
        writers.append(writer)
        writer.write(link.encode(link.Welcome(agreed=True)))

    server = await asyncio.start_server(welcome, "127.0.0.1", 0)
    yield Host(*server.sockets[0].getsockname())
    for each in server, *writers:
        each.close()


@in_simulated_time
async def test_only_the_first_call_of_a_listed_peer_of_our_protocol_is_welcome():
    async with idle_peer() as peer, connecting(peer) as rendezvous:
        own = rendezvous.own
        await rendezvous.reached(peer)

        async def answer(protocol, host):
            reader, writer = await asyncio.open_connection(own.name, own.port)
            with contextlib.closing(writer), contextlib.suppress(link.Lost):
                writer.write(link.encode(link.Hello(protocol, str(host), digest([own, peer]))))
                return (await link.receive(reader, link.Welcome, TIMEOUT_S)).agreed
            return "hung up"

        assert await answer(link.PROTOCOL, "unlisted") == "hung up"
        assert await answer(link.PROTOCOL + 1, peer) is False
        assert await answer(link.PROTOCOL, peer) is True
        assert await answer(link.PROTOCOL + 1, peer) == "hung up"


@in_simulated_time
async def test_a_caller_that_sends_only_heartbeats_is_hung_up_on():
    async with idle_peer() as peer, connecting(peer) as rendezvous:
        await rendezvous.reached(peer)
        reader, writer = await asyncio.open_connection(rendezvous.own.name, rendezvous.own.port)
        with contextlib.closing(writer), pytest.raises(link.Lost, match="closed the connection"):
            async with running(link.heartbeat(writer, 3)):
                await link.receive(reader, link.Welcome, 2 * TIMEOUT_S)


@in_simulated_time
async def test_a_peer_that_never_calls_back_is_given_up():
    async with idle_peer() as peer, connecting(peer) as rendezvous:
        with pytest.raises(Blocked, match="made none to us"):
            await rendezvous.link(peer)


@in_simulated_time
async def test_a_peer_that_stops_reading_does_not_keep_us_from_ending():
    async with idle_peer() as peer:
        async with connecting(peer) as rendezvous:
            writer = await rendezvous.reached(peer)
            writer.write(bytes(16 << 20))
        assert writer.transport.get_write_buffer_size()
        writer.transport.abort()


@in_simulated_time
async def test_an_attempt_to_connect_that_hangs_is_followed_by_another(monkeypatch):
    attempts = iter([lambda *_, **__: asyncio.Future(), asyncio.open_connection])
    monkeypatch.setattr(asyncio, "open_connection", lambda *a, **k: next(attempts)(*a, **k))
    async with idle_peer() as peer, connecting(peer) as rendezvous:
        await rendezvous.reached(peer)


@in_simulated_time
async def test_a_peer_of_another_address_family_is_not_dialled():
    async with connecting(peer := Host("::1")) as rendezvous:
        with pytest.raises(Blocked, match="no address of this host's family"):
            await rendezvous.reached(peer)


@pytest.mark.parametrize(("address", "waited"), [("0.0.0.0", 0), ("192.0.2.1", 0), (None, 30)])
@in_simulated_time
async def test_a_wrong_self_is_refused_and_only_a_name_that_is_unknown_is_waited_for(
    address, waited, monkeypatch
):
    async def resolve(_):
        if address is None:
            raise socket.gaierror
        return [address]

    monkeypatch.setattr(Host, "addresses", resolve)
    with pytest.raises(InputError, match="--self: me is not an address of this host"):
        await find_self(Peers(hosts=[Host("me")], own=Host("me"), wait_s=30), TIMEOUT_S)
    assert round(now()) == waited
