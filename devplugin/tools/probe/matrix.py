"""Measures RDMA between hosts, rail by rail and both ways.

A rail is a NIC of one name, or of one place in --rails, on every host.

A host has one partner at a time. The two take every step together, each telling the other how its
part went, so they stay in step through any failure and never wait on a clock.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from devplugin.tools.probe.link import Lost, MatrixRow, PeerLink, Rail, Ready, TransferStep
from devplugin.tools.probe.meter import Connect, Meter, MeterAnswer, MeterRequest, RdmaWrite, Verify
from devplugin.tools.probe.ports import NicPort
from devplugin.tools.probe.rendezvous import Host, Peers, Rendezvous, partners
from devplugin.tools.probe.results import Blocked, Obstacle, ProbeResult, Test, blocked

_PAIRING = "If the hosts name their NICs differently, list each one's in order with --rails."
_ITS_LOG = "Look at that host's own output."


class Matrix:
    """This host's part in the measurements between all hosts."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        meter: Meter,
        rails: Mapping[str, NicPort],
        seconds: float,
        record: Callable[[ProbeResult], ProbeResult],
    ) -> None:
        """`record` takes each of this host's results, and returns it judged."""
        self._rendezvous, self._meter, self._rails = rendezvous, meter, rails
        self._seconds, self._record = seconds, record
        self._own = str(rendezvous.own)
        self._row: list[ProbeResult] = []

    async def run(self, peers: Peers) -> list[ProbeResult]:
        """Measures with each peer, and returns what the other hosts measured."""
        until = asyncio.get_running_loop().time() + peers.deadline_s
        links = {}
        for host in partners(peers.hosts, self._rendezvous.own):
            if link := await self._visit(host, until):
                links[host] = link
        row, hosts = MatrixRow(list(self._row)), {str(host) for host in peers.hosts}
        swaps = (self._swap_rows(host, link, row, until) for host, link in links.items())
        theirs = itertools.chain(*await asyncio.gather(*swaps))
        return [result for result in theirs if result.target in hosts]

    async def _visit(self, host: Host, until: float) -> PeerLink | None:
        """Measures with one peer. Returns the link to it, unless that has failed."""
        there = ProbeResult(test=Test.TCP, source=self._own, target=str(host))
        try:
            await self._rendezvous.reached(host)
        except Blocked as error:
            self._share(blocked(there, error.obstacle))
            return None
        self._share(there)
        try:
            link = await self._rendezvous.link(host)
        except Blocked as error:
            self._record(
                blocked(replace(there, source=str(host), target=self._own), error.obstacle)
            )
            return None
        try:
            async with asyncio.timeout_at(until):
                await self._measure(link, str(host))
        except (Lost, TimeoutError) as error:
            link.close()
            self._share(blocked(replace(there, test=Test.RAIL), _broken_off(error)))
            return None
        return link

    async def _swap_rows(
        self, host: Host, link: PeerLink, row: MatrixRow, until: float
    ) -> list[ProbeResult]:
        """Sends our results to a peer, and returns those of its own that it sends back."""
        try:
            async with asyncio.timeout_at(until):
                theirs = await link.swap(row)
        except (Lost, TimeoutError) as error:
            missing = ProbeResult(test=Test.RAIL, source=str(host), target=self._own)
            self._record(blocked(missing, _broken_off(error)))
            return []
        between_hosts = (each for each in theirs.results if each.test in (Test.TCP, Test.RAIL))
        return [each for each in between_hosts if each.source == str(host)]

    async def _measure(self, link: PeerLink, peer: str) -> None:
        """Measures every rail that either host wants, both ways."""
        ours = {n: Rail(p.link_layer, p.limit, p.obstacle) for n, p in self._rails.items()}
        theirs = (await link.swap(Ready(ours))).rails
        outward = ProbeResult(test=Test.RAIL, source=self._own, target=peer)
        tried = False
        for name in sorted(ours.keys() | theirs.keys(), key=lambda name: (len(name), name)):
            ends = {self._own: ours.get(name), peer: theirs.get(name)}
            limits = (rail.limit for rail in ends.values() if rail and rail.limit)
            result = replace(outward, subject=(name,), limit=min(limits, default=None))
            if not any(map(_wanted, ends.values())):
                continue
            if obstacle := _obstacle(ends):
                tried |= not obstacle.skipped
                self._share(blocked(result, obstacle))
                continue
            tried = True
            for sender in sorted(ends):
                if sender == self._own:
                    self._share(await self._send(link, self._rails[name], result))
                else:
                    with contextlib.suppress(Blocked):  # which the sender reports
                        await self._transfer(link, peer, self._rails[name], sending=False)
        if not tried:
            cure = "Free, or grant, the same NICs on both."
            self._share(blocked(outward, Obstacle("the two have no usable rail in common", cure)))

    async def _send(self, link: PeerLink, port: NicPort, result: ProbeResult) -> ProbeResult:
        try:
            figures = await self._transfer(link, str(result.target), port, sending=True)
        except Blocked as error:
            return blocked(result, error.obstacle)
        return replace(result, gbps=figures.gbps, latency_us=figures.latency_us)

    async def _transfer(
        self, link: PeerLink, peer: str, port: NicPort, sending: bool
    ) -> MeterAnswer:
        """Takes part in one measurement of one rail, as sender or receiver. Raises Blocked."""

        async def step(request: MeterRequest | None) -> tuple[MeterAnswer, TransferStep]:
            try:
                answer = await self._meter.ask(request) if request else MeterAnswer()
            except Blocked as error:
                answer = MeterAnswer(obstacle=error.obstacle)
            theirs = await link.swap(TransferStep(answer.obstacle, answer.address))
            for host, obstacle in (self._own, answer.obstacle), (peer, theirs.obstacle):
                if obstacle:
                    raise Blocked(obstacle.at(host))
            return answer, theirs

        async with self._meter.ends():
            _, opened = await step(port.open)
            if opened.address is None:
                raise Lost("sent no address")
            await step(Connect(0, opened.address))
            figures, _ = await step(RdmaWrite(0, self._seconds) if sending else None)
            await step(None if sending else Verify(0))
        return figures

    def _share(self, result: ProbeResult) -> None:
        """Records a result, and adds it to those that the peers will be sent."""
        self._row.append(self._record(result))


def _wanted(rail: Rail | None) -> bool:
    return rail is not None and not (rail.obstacle and rail.obstacle.skipped)


def _obstacle(ends: Mapping[str, Rail | None]) -> Obstacle | None:
    """Says why a rail cannot be measured. Both hosts must agree on whether it can."""
    for host, rail in ends.items():
        if rail is None:
            return Obstacle("has no such NIC", _PAIRING).at(host)
    found = [rail.obstacle.at(host) for host, rail in ends.items() if rail and rail.obstacle]
    if not found and len({rail.link_layer for rail in ends.values() if rail}) > 1:
        return Obstacle("one end is InfiniBand and the other Ethernet", _PAIRING)
    return min(found, key=lambda obstacle: obstacle.skipped, default=None)


def _broken_off(error: Exception) -> Obstacle:
    if isinstance(error, Lost):
        return Obstacle(f"broken off: the peer {error}", _ITS_LOG)
    return Obstacle("broken off: the time for the matrix ran out", "Raise --deadline.")
