"""The hosts of a matrix, which of them this one is, and the order in which they pair up."""

import asyncio
import contextlib
import hashlib
import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from devplugin.model import InputError

DEFAULT_PORT = 9420
MAX_HOSTS = 128
_ENTRY = re.compile(
    r"(?:\[(?P<v6>[0-9a-f:.]{2,45})\]|(?P<name>[a-z0-9_][a-z0-9_.-]{0,252}))(?::(?P<port>[0-9]{1,5}))?"
)


@dataclass(frozen=True, order=True)
class Host:
    name: str
    port: int = DEFAULT_PORT

    def __str__(self) -> str:
        if self.port == DEFAULT_PORT:
            return self.name
        return f"[{self.name}]:{self.port}" if ":" in self.name else f"{self.name}:{self.port}"

    async def addresses(self) -> list[str]:
        """Raises OSError."""
        with contextlib.suppress(ValueError):
            return [str(ipaddress.ip_address(self.name))]
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self.name, None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(each[4][0]) for each in found))


def parse_host(text: str, flag: str) -> Host:
    with contextlib.suppress(ValueError):
        return Host(str(ipaddress.ip_address(text)))
    match = _ENTRY.fullmatch(text.lower())
    port = int(match["port"] or DEFAULT_PORT) if match else 0
    with contextlib.suppress(ValueError):
        if match and 0 < port < 1 << 16:
            name = match["name"] or str(ipaddress.IPv6Address(match["v6"]))
            name.encode("idna")  # as the resolver will; an empty or overlong label raises
            return Host(name, port)
    raise InputError(f"{flag}: {text[:80]!r} is not HOST, HOST:PORT or [IPv6]:PORT")


def parse_hosts(words: Iterable[str], own: Host | None) -> tuple[Host, ...]:
    hosts = sorted({parse_host(word, "--peers") for word in words} | ({own} if own else set()))
    if len(hosts) == 1:
        raise InputError("--peers: a matrix needs two hosts; list them all, this one included")
    if len(hosts) > MAX_HOSTS:
        raise InputError(f"--peers: more than the limit of {MAX_HOSTS} hosts; run it in groups")
    return tuple(hosts)


def digest(hosts: Sequence[Host]) -> str:
    return hashlib.sha256(" ".join(map(str, hosts)).encode()).hexdigest()


def turns(hosts: Sequence[Host], own: Host) -> list[Host]:
    """This host's partners, round by round.

    Hosts i and j meet in round (i + j) mod n, in which nobody has a second partner. All follow
    one order of rounds, so the earliest pair can always go ahead: none waits in a ring.
    """
    place = hosts.index(own)
    partners = (hosts[(turn - place) % len(hosts)] for turn in range(len(hosts)))
    return [host for host in partners if host != own]


async def local_address(host: Host) -> str | None:
    """Binding tells whether an address is ours, and sends nothing."""
    with contextlib.suppress(OSError):
        for address in await host.addresses():
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with contextlib.suppress(OSError), socket.socket(family) as trial:
                trial.bind((address, 0))
                if not ipaddress.ip_address(address).is_unspecified:
                    return address
    return None
