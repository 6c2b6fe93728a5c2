"""The hosts of a matrix: which of them this one is, and how each connects to every other.

Hosts may start at different times. That they connect is also the test of TCP.
"""

import asyncio
import contextlib
import hashlib
import os
import re
import socket
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address

from devplugin.model import InputError
from devplugin.tools.probe import link
from devplugin.tools.probe.link import MAX_HOSTS, Hello, Lost, PeerLink, Welcome
from devplugin.tools.probe.results import Blocked, Obstacle

DEFAULT_PORT = 9420
_ENTRY = re.compile(
    r"(?:\[(?P<v6>[0-9a-f:.]{2,45})\]|(?P<name>[a-z0-9_][a-z0-9_.-]{0,252}))(?::(?P<port>[0-9]{1,5}))?"
)

_UNREACHABLE = "Start the probe there too, raise --wait, or open the port between the two hosts."
_DISAGREED = Obstacle(
    "it has another list of hosts, or another version", "Give every host the same --peers."
)


@dataclass(frozen=True, order=True)
class Host:
    """One entry of --peers."""

    name: str
    port: int = DEFAULT_PORT

    def __str__(self) -> str:
        if self.port == DEFAULT_PORT:
            return self.name
        return f"[{self.name}]:{self.port}" if ":" in self.name else f"{self.name}:{self.port}"

    async def addresses(self) -> list[str]:
        """Resolves the host's name. Raises OSError."""
        with contextlib.suppress(ValueError):
            return [str(ip_address(self.name))]
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self.name, None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(each[4][0]) for each in found))


def parse_host(text: str, flag: str) -> Host:
    """Parses HOST, HOST:PORT or [IPv6]:PORT. Raises InputError, which names the flag."""
    with contextlib.suppress(ValueError):
        return Host(str(ip_address(text)))
    match = _ENTRY.fullmatch(text.lower())
    port = int(match["port"] or DEFAULT_PORT) if match else 0
    with contextlib.suppress(ValueError):
        if match and 0 < port < 1 << 16:
            name = match["name"] or str(IPv6Address(match["v6"]))
            name.encode("idna")  # as the resolver will; an empty or overlong label raises
            return Host(name, port)
    raise InputError(f"{flag}: {text[:80]!r} is not HOST, HOST:PORT or [IPv6]:PORT")


def parse_hosts(words: Iterable[str], own: Host | None) -> tuple[Host, ...]:
    """Parses --peers into the sorted hosts, this one included. Raises InputError."""
    hosts = sorted({parse_host(word, "--peers") for word in words} | ({own} if own else set()))
    if len(hosts) == 1:
        raise InputError("--peers: a matrix needs two hosts; list them all, this one included")
    if len(hosts) > MAX_HOSTS:
        raise InputError(f"--peers: more than the limit of {MAX_HOSTS} hosts; run it in groups")
    return tuple(hosts)


def digest(hosts: Sequence[Host]) -> str:
    """Returns a digest of the list of hosts, by which peers check that theirs is the same."""
    return hashlib.sha256(" ".join(map(str, hosts)).encode()).hexdigest()


def partners(hosts: Sequence[Host], own: Host) -> list[Host]:
    """Lists the peers in the order in which this host measures with them, one to a round.

    Hosts i and j pair up in round (i + j) mod n, in which nobody has a second partner. All follow
    one order of rounds, so the earliest pair can always go ahead: none waits in a ring.
    """
    place = hosts.index(own)
    by_round = (hosts[(round_ - place) % len(hosts)] for round_ in range(len(hosts)))
    return [host for host in by_round if host != own]


@dataclass(frozen=True, kw_only=True)
class Peers:
    """The hosts of a matrix, this one included, and the time limits between them."""

    hosts: Sequence[Host]
    own: Host | None = None
    wait_s: float = 120
    """How long the other hosts may take to start."""
    deadline_s: float = 3600
    """How long the whole matrix may take."""
    dial_s: float = 5
    """How long one attempt to connect may take."""
    redial_s: float = 0.25
    """The pause between two such attempts."""
    heartbeat_s: float = 0.5
    """The pause between two signs of life to each peer."""


class Rendezvous:
    """This host's connections to its peers. Only a listed peer is let in, and only once."""

    def __init__(self, peers: Peers, own: Host, address: str, timeout_s: float) -> None:
        self.own, self._address = own, address
        self._peers, self._timeout_s = peers, timeout_s
        self._until = asyncio.get_running_loop().time() + peers.wait_s
        self._hello = Hello(link.PROTOCOL, str(own), digest(peers.hosts))
        self._known: dict[str, list[str]] = {str(h): [] for h in peers.hosts if h != own}
        """Each peer's addresses. In a Job, a name resolves only once its pod runs."""
        self._callers = {name: asyncio.Future[asyncio.StreamReader]() for name in self._known}
        self._dials: dict[Host, asyncio.Task[asyncio.StreamWriter | Obstacle]] = {}
        self._tasks: list[asyncio.Task[object]] = []
        self._writers: set[asyncio.StreamWriter] = set()

    async def reached(self, host: Host) -> asyncio.StreamWriter:
        """Waits until our call to `host` is accepted. Raises Blocked."""
        if isinstance(outcome := await self._dials[host], Obstacle):
            raise Blocked(outcome)
        return outcome

    async def link(self, host: Host) -> PeerLink:
        """Waits until both hosts have called each other. Raises Blocked."""
        writer = await self.reached(host)
        # One that welcomed us at the last moment still needs the time to call back.
        left = max(self._until - asyncio.get_running_loop().time(), self._peers.dial_s)
        called, _ = await asyncio.wait([self._callers[str(host)]], timeout=left)
        if not called:
            writer.close()
            raise Blocked(Obstacle("it accepts connections, but made none to us", _UNREACHABLE))
        return PeerLink(called.pop().result(), writer, self._timeout_s)

    @contextlib.asynccontextmanager
    async def connecting(self) -> AsyncIterator[None]:
        """Listens for the peers and dials them in the background; on exit, hangs up."""
        try:
            server = await asyncio.start_server(
                self._accept, self._address, self.own.port, limit=link.MAX_LINE_BYTES
            )
        except OSError as error:
            raise InputError(
                f"--peers: cannot listen as {self.own}: {_cause(error)}; give it another port"
            ) from None
        for host in partners(self._peers.hosts, self.own):
            self._dials[host] = asyncio.create_task(self._dial(host))
        try:
            yield
        finally:
            server.close()
            tasks = [*self._dials.values(), *self._tasks]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._hang_up()

    async def _hang_up(self) -> None:
        for writer in self._writers:
            writer.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout_s):  # our last message may still be unsent
                closing = [writer.wait_closed() for writer in self._writers]
                await asyncio.gather(*closing, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Takes a call only from the address of a peer that has not called yet."""
        source, *_ = writer.get_extra_info("peername") or [None]
        awaited = {
            name
            for name, addresses in self._known.items()
            if source in addresses and not self._callers[name].done()
        }
        if awaited:
            self._tasks.append(asyncio.create_task(self._greet(reader, writer, awaited)))
        else:
            writer.close()  # a stranger, or a second call: nothing that it sent is read

    async def _greet(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, awaited: set[str]
    ) -> None:
        """Answers a caller's Hello, and keeps the connection if it is an awaited peer's."""
        self._writers.add(writer)
        with contextlib.suppress(Lost, TimeoutError):
            async with asyncio.timeout(self._timeout_s):
                hello = await link.receive(reader, Hello, self._timeout_s)
            if (hello.protocol, hello.hosts_digest) != (link.PROTOCOL, self._hello.hosts_digest):
                writer.write(link.encode(Welcome(agreed=False)))
            elif hello.host in awaited and not self._callers[hello.host].done():
                writer.write(link.encode(Welcome(agreed=True)))
                self._callers[hello.host].set_result(reader)
                return
        self._writers.discard(writer)
        writer.close()

    async def _dial(self, host: Host) -> asyncio.StreamWriter | Obstacle:
        """Calls a peer again and again, until it answers or the wait for peers is over."""
        cause = "no answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(self._until):
                while True:
                    try:
                        return await self._call(host)
                    except OSError as error:
                        cause = _cause(error)
                    except Lost as error:
                        cause = f"it {error}; is this host among its --peers?"
                    await asyncio.sleep(self._peers.redial_s)
        return Obstacle(f"not reached in {self._peers.wait_s:g} s: {cause}", _UNREACHABLE)

    async def _call(self, host: Host) -> asyncio.StreamWriter | Obstacle:
        self._known[str(host)] = addresses = await host.addresses()
        alike = [each for each in addresses if (":" in each) == (":" in self._address)]
        if not alike:
            return Obstacle("it has no address of this host's family", "List addresses in --peers.")
        async with asyncio.timeout(self._peers.dial_s):
            # From the address that the peer knows us by, or it would not let us in.
            reader, writer = await asyncio.open_connection(
                alike[0], host.port, local_addr=(self._address, 0)
            )
        with contextlib.ExitStack() as undo:
            undo.callback(writer.close)
            writer.write(link.encode(self._hello))
            if not (await link.receive(reader, Welcome, self._timeout_s)).agreed:
                return _DISAGREED
            undo.pop_all()
        self._writers.add(writer)
        self._tasks.append(asyncio.create_task(link.heartbeat(writer, self._peers.heartbeat_s)))
        return writer


async def find_self(peers: Peers, timeout_s: float) -> Rendezvous:
    """Finds this host among the peers. Given by name, it may take a while to resolve."""
    hosts = [peers.own] if peers.own else peers.hosts
    ours: list[tuple[Host, str]] = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(peers.wait_s):
            while True:
                found = await asyncio.gather(*map(_local_address, hosts))
                ours = [(host, at) for host, at in zip(hosts, found, strict=True) if at]
                if ours or not peers.own or await _is_elsewhere(peers.own):
                    break
                await asyncio.sleep(peers.redial_s)
    if len(ours) == 1:
        await _refuse_loopback(*ours[0], peers)
        return Rendezvous(peers, *ours[0], timeout_s)
    if peers.own:
        raise InputError(f"--self: {peers.own} is not an address of this host; give one that is")
    how_many = "several are" if ours else "none is"
    raise InputError(f"--peers: {how_many} this host; list it once, or name it with --self")


async def _local_address(host: Host) -> str | None:
    """Returns the host's address if it is one of ours. Binding tells, and sends nothing."""
    with contextlib.suppress(OSError):
        for address in await host.addresses():
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with contextlib.suppress(OSError), socket.socket(family) as trial:
                trial.bind((address, 0))
                if not ip_address(address).is_unspecified:
                    return address
    return None


async def _refuse_loopback(own: Host, address: str, peers: Peers) -> None:
    """Raises InputError if this host's name means loopback here, and a peer is remote.

    Debian's and Ubuntu's /etc/hosts give a host's own name the address 127.0.1.1.
    """
    if not ip_address(address).is_loopback:
        return
    for host in peers.hosts:
        with contextlib.suppress(OSError):
            if not any(ip_address(each).is_loopback for each in await host.addresses()):
                raise InputError(
                    f"--peers: here {own} is {address}, which {host} cannot reach; "
                    "list addresses, or correct /etc/hosts"
                )


async def _is_elsewhere(host: Host) -> bool:
    """Whether the name resolves to another machine, which waiting will not mend."""
    with contextlib.suppress(OSError):
        return bool(await host.addresses()) and not await _local_address(host)
    return False


def _cause(error: OSError) -> str:
    if error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return (error.strerror or "no answer").lower()
