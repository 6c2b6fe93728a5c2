"""Hosts connect over real sockets. Only the NICs are pretended; tests/guest has real ones."""

import asyncio
import contextlib
import itertools
import json
import os
import socket
from unittest.mock import AsyncMock

import msgspec
import pytest

from devplugin.model import InputError, LinkLayer, Nic
from devplugin.tools.probe import link, rendezvous
from devplugin.tools.probe.matrix import Matrix
from devplugin.tools.probe.meter import Address, Connect, MeterAnswer, Open, RdmaWrite, Verify
from devplugin.tools.probe.ports import NicPort
from devplugin.tools.probe.rendezvous import Host, Peers, find_self
from devplugin.tools.probe.results import Blocked, Limit, Obstacle, ProbeResult, Standards
from tests.support.clock import in_simulated_time
from tests.support.plugin import eventually, in_loop, running

ADDRESS = {
    "lid": 1,
    "gid": ":".join(["fe80"] * 8),
    "mtu": 5,
    "queue_pairs": (2, 3, 4, 5),
    "rkey": 1,
    "start": 0,
    "size": 1 << 20,
}


def some_hosts(count):
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return sorted(Host(*each.getsockname()) for each in taken)


def port(name, obstacle=None, link_layer=LinkLayer.INFINIBAND):
    return NicPort(
        name=name,
        nic=Nic(id=name, name=name),
        link_layer=link_layer,
        open=Open(nic=name, port=1, gid_index=None, size=1 << 20),
        limit=Limit(400, "the port's rate"),
        obstacle=obstacle,
    )


class Node:
    """A host with its meter, which insists that a write's target is open for that writer alone."""

    def __init__(self, fabric, hosts, own):
        self.fabric, self.hosts, self.own = fabric, hosts, own
        self.ports = [port("mlx5_0"), port("mlx5_1")]
        self.gbps, self.refuses, self.hangs = 390, None, False
        self.forged = {}
        """Fields that it falsifies in each of its results."""
        self.end = self.to = None
        self.writing = self.listening = False

    async def ask(self, request):
        await asyncio.sleep(0)
        if type(request) is self.refuses:
            raise Blocked(Obstacle("refused"))
        match request:
            case Open():
                assert self.end is None
                self.end, self.nic = Address(**ADDRESS, mark=os.urandom(32)), request.nic
                self.fabric[self.end] = self
                return MeterAnswer(address=self.end)
            case Connect():
                self.to = request.to
            case RdmaWrite():
                target, self.writing = self.fabric[self.to], True
                assert (target.end, target.to, target.nic) == (self.to, self.end, self.nic)
                if self.hangs:
                    await asyncio.Future()
                return MeterAnswer(gbps=self.gbps, latency_us=3)
        return MeterAnswer()

    @contextlib.asynccontextmanager
    async def ends(self):
        try:
            yield
        finally:
            self.end = self.to = None

    async def run(self, timeout_s=20, **times):
        found = []

        def record(result):
            found.append(msgspec.structs.replace(Standards().judge(result), **self.forged))
            return found[-1]

        peers = Peers(hosts=self.hosts, own=self.own, redial_s=0.01, heartbeat_s=0.05, **times)
        connections = await find_self(peers, timeout_s)
        async with connections.connecting():
            self.listening = True
            rails = {each.name: each for each in self.ports}
            theirs = await Matrix(connections, self, rails, 1, record).run(peers)
        return {(e.test, e.source, e.target, *e.subject): e for e in found + theirs}


def nodes(count):
    fabric, hosts = {}, some_hosts(count)
    return [Node(fabric, hosts, own) for own in hosts]


def way(a, b):
    return str(a.own), str(b.own)


def failures(found):
    return {key: each.reason for key, each in found.items() if each.status == "fail"}


@pytest.mark.parametrize("count", range(2, 12))
def test_all_pairs_are_measured_in_no_more_rounds_than_there_are_hosts(count):
    hosts = [Host(f"h{n:02}") for n in range(count)]
    left = {host: rendezvous.partners(hosts, host) for host in hosts}
    assert all(sorted([host, *left[host]]) == hosts for host in hosts)
    for _ in range(count):
        for host in [h for h in hosts if left[h] and left[left[h][0]][0] == h]:
            left[host].pop(0)
    assert not any(left.values())


@in_loop
async def test_hosts_that_start_apart_all_get_the_whole_matrix_and_see_the_slow_one():
    everyone = nodes(5)
    everyone[3].gbps = 190
    runs = []
    for node in everyone:
        runs.append(asyncio.create_task(node.run()))
        await eventually(lambda node=node: node.listening)
    first, *others = await asyncio.gather(*runs)
    assert len(first) == 5 * 4 * 3 and all(other == first for other in others)
    assert failures(first) == {
        ("rail", *way(everyone[3], target), rail): "below 80% of 400 Gb/s (the port's rate)"
        for target in everyone[:3] + everyone[4:]
        for rail in ("mlx5_0", "mlx5_1")
    }
    for node in everyone:
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection(node.own.name, node.own.port)


@in_loop
async def test_a_host_that_never_starts_does_not_keep_the_others_apart():
    a, dead, b = nodes(3)
    found, _ = await asyncio.gather(a.run(wait_s=0.7), b.run(wait_s=0.7))
    reason = "not reached in 0.7 s: connection refused"
    assert failures(found) == {("tcp", *way(a, dead)): reason, ("tcp", *way(b, dead)): reason}
    assert found["rail", *way(b, a), "mlx5_1"].gbps == 390


@in_loop
async def test_a_host_that_dies_in_a_measurement_frees_its_partner():
    a, dying = nodes(2)
    dying.hangs = True
    survivor = asyncio.create_task(a.run())
    async with running(dying.run()):
        await eventually(lambda: dying.writing)
    found = await survivor
    assert failures(found)["rail", *way(a, dying)] == "broken off: the peer closed the connection"
    assert found["rail", *way(a, dying), "mlx5_0"].status == "pass"
    assert a.end is None


@in_loop
async def test_a_busy_peer_is_waited_for_until_the_deadline():
    busy, waiting = nodes(2)
    busy.hangs = True
    async with running(busy.run()):
        found = await waiting.run(timeout_s=1, deadline_s=1.3)
    assert [*failures(found).values()] == ["broken off: the time for the matrix ran out"]


@in_simulated_time
async def test_a_peers_results_are_waited_for_until_the_deadline():
    slow, hasty, _ = nodes(3)  # the first waits for the third after it has measured
    async with running(slow.run()):
        found = await hasty.run(wait_s=0.2, deadline_s=0.5)
    assert found["rail", *way(hasty, slow), "mlx5_0"].status == "pass"
    assert "time for the matrix ran out" in failures(found)["rail", *way(slow, hasty)]


@pytest.mark.parametrize("forged", [{"source": "c"}, {"target": "c"}, {"test": "nvlink"}], ids=str)
@in_loop
async def test_a_peer_speaks_only_for_its_own_measurements_between_the_hosts(forged):
    a, b = nodes(2)
    b.forged = forged
    found, _ = await asyncio.gather(a.run(), b.run())
    assert {key[1:3] for key in found} == {way(a, b)}


@in_loop
async def test_a_write_whose_data_does_not_arrive_fails():
    a, b = nodes(2)
    b.refuses = Verify
    found, _ = await asyncio.gather(a.run(), b.run())
    assert failures(found).keys() == {("rail", *way(a, b), each.name) for each in a.ports}


@in_loop
async def test_a_peer_that_opens_its_end_without_an_address_is_left():
    a, b = nodes(2)
    b.ask = AsyncMock(return_value=MeterAnswer())
    found, _ = await asyncio.gather(a.run(), b.run())
    assert failures(found)["rail", *way(a, b)] == "broken off: the peer sent no address"


@in_loop
async def test_each_rail_that_cannot_be_measured_says_at_which_end_and_why():
    a, b = nodes(2)
    held, down = Obstacle("held", skipped=True), Obstacle("down")
    a.ports = [port("held", held), port("down"), port("lone"), port("mixed"), port("no", held)]
    b.ports = [port("held"), port("down", down), port("mixed", link_layer=LinkLayer.ETHERNET)]
    a.ports.append(port("refusing"))
    b.ports.append(port("refusing"))
    b.refuses = Connect
    found, theirs = await asyncio.gather(a.run(), b.run())
    assert found == theirs
    assert {
        k[3]: (e.status, e.reason) for k, e in found.items() if k[3:] and k[1] == str(a.own)
    } == {
        "held": ("skipped", f"{a.own}: held"),
        "down": ("fail", f"{b.own}: down"),
        "lone": ("fail", f"{b.own}: has no such NIC"),
        "mixed": ("fail", "one end is InfiniBand and the other Ethernet"),
        "refusing": ("fail", f"{b.own}: refused"),
    }


@in_loop
async def test_tcp_alone_is_no_pass():
    a, b = nodes(2)
    a.ports = b.ports = []
    b.own = b.hosts[1] = Host("localhost", b.own.port)
    found, _ = await asyncio.gather(a.run(), b.run())
    assert {*failures(found).values()} == {"the two have no usable rail in common"}


@in_loop
async def test_hosts_with_different_lists_refuse_each_other():
    a, b, _ = nodes(3)
    a.hosts = a.hosts[:2]
    async with running(b.run()):
        assert "another list of hosts" in failures(await a.run())["tcp", *way(a, b)]


@in_loop
async def test_a_caller_that_is_no_peer_is_not_answered():
    a, b = nodes(2)
    hello = link.encode(link.Hello(link.PROTOCOL, str(b.own), rendezvous.digest(a.hosts)))

    async def answer(source):
        reader, writer = await asyncio.open_connection(
            a.own.name, a.own.port, local_addr=(source, 0)
        )
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(hello)
            return await reader.readline()

    async with running(a.run()):
        await eventually(lambda: a.listening)
        assert not await answer("127.0.0.2")
        assert json.loads(await answer("127.0.0.1"))["agreed"]


def step(**changes):
    address = ADDRESS | {"mark": bytes(32)} | changes
    return msgspec.json.encode({"type": "Step", "address": address}) + b"\n"


@pytest.mark.parametrize(
    ("sent", "why"),
    [
        (b"", "silent"),
        (b"x" * (link.MAX_LINE_BYTES + 1), "cannot be read"),
        (b'{"type": "Step", "x": ' + b"[" * 100_000 + b"\n", "cannot be read"),
        (b'{"type": "Ready", "rails": {}}\n', "cannot be read"),
        (step(gid="fe80::1 mlx5_0"), "cannot be read"),
        (step(size=1 << 40), "cannot be read"),
        (step(lid=0xFFFF), "cannot be read"),
        (step(queue_pairs=[0, 1, 2, 3]), "cannot be read"),
        (step(queue_pairs=[2]), "cannot be read"),
        (step(gid=":".join(["ff02"] * 8)), "cannot be read"),
        (step(mtu=6), "cannot be read"),
        (step(rkey=1 << 32), "cannot be read"),
        (step(start=-1), "cannot be read"),
        (step(mark=b""), "cannot be read"),
    ],
    ids=itertools.count(),
)
@in_loop
async def test_what_a_peer_sends_is_bounded_and_checked(sent, why):
    reader = asyncio.StreamReader(link.MAX_LINE_BYTES)
    reader.feed_data(step() + sent)
    assert (await link.receive(reader, link.TransferStep, 5)).address.size == 1 << 20
    with pytest.raises(link.Lost, match=why):
        await link.receive(reader, link.TransferStep, 0.01)


def row(count=1, **fields):
    return link.MatrixRow([ProbeResult(test="rail", **fields)] * count)


@pytest.mark.parametrize(
    "message",
    [
        link.Ready({str(n): link.Rail(None, None, None) for n in range(link.MAX_RAILS + 1)}),
        row(count=17_000),
        row(source="x" * 301),
        row(reason="x" * 601),
        row(gbps=-1),
    ],
    ids=itertools.count(),
)
def test_a_peers_lists_words_and_figures_are_bounded(message):
    with pytest.raises(msgspec.ValidationError, match=r"Expected .* [<>]="):
        msgspec.json.decode(link.encode(message), type=type(message))


def test_a_reason_with_its_host_still_fits_a_message():
    message = link.TransferStep(Obstacle("x" * 600).at("host"))
    assert msgspec.json.decode(link.encode(message), type=link.TransferStep) == message


@in_loop
async def test_a_host_must_know_which_peer_it_is_and_have_its_port():
    a, _ = nodes(2)
    with pytest.raises(InputError, match="several are this host"):
        await find_self(Peers(hosts=a.hosts), 1)
    with socket.create_server((a.own.name, a.own.port)), pytest.raises(InputError, match="in use"):
        await a.run()


@in_loop
async def test_a_name_that_means_loopback_here_is_refused_before_anything_is_dialled():
    own = Host("127.0.1.1")
    with pytest.raises(InputError, match="/etc/hosts"):
        await find_self(Peers(hosts=[own, Host("192.0.2.1")], own=own), 1)
