"""The host's interfaces, which sysfs shows to a pod too, and their addresses, which it does not."""

import contextlib
import fcntl
import ipaddress
import re
import socket
from pathlib import Path

from devplugin.hardware.sysfs import attribute, entries, names
from devplugin.tools.doctor.facts import Addresses, Interface, Unknown

_SIOCGIFADDR = 0x8915
_ONLY_ON_THE_HOST = "sys/net/core/netdev_max_backlog"  # no other network namespace has it


def interfaces(sysfs: Path) -> dict[str, Interface] | Unknown:
    found = {path.name: _read(path) for path in entries(sysfs / "class/net") if path.is_dir()}
    return found or Unknown(f"{sysfs}/class/net lists no interfaces")


def _read(path: Path) -> Interface:
    kind, mtu = re.search(r"DEVTYPE=(\w+)", attribute(path / "uevent")), attribute(path / "mtu")
    return Interface(
        name=path.name,
        up=attribute(path / "operstate") in ("up", "unknown"),
        mtu=int(mtu) if mtu.isdecimal() else 0,
        kind=kind[1] if kind else "",
        lower=tuple(n.removeprefix("lower_") for n in names(path) if n.startswith("lower_")),
    )


def addresses(sysfs: Path, proc: Path) -> Addresses | Unknown:
    own = [name for _, name in socket.if_nameindex()]
    cards = {path.name for path in entries(sysfs / "class/net") if (path / "device").exists()}
    if not (proc / _ONLY_ON_THE_HOST).exists() or not cards or not cards <= set(own):
        return Unknown("the host's network cannot be seen from here; run on the host")
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for name in own:
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(handle, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[name] = socket.inet_ntoa(answer[20:24])
    # Sorted, since a routable address then comes before an interface's fe80:: one.
    for row in sorted(_table(proc / "net/if_inet6")):
        found.setdefault(row[-1], str(ipaddress.IPv6Address(int(row[0], 16))))
    routes = {row[0] for row in _table(proc / "net/route") if row[1] == row[7] == "00000000"}
    return Addresses(by_interface=found, default_routes=frozenset(routes))


def _table(path: Path) -> list[list[str]]:
    try:
        return [line.split() for line in path.read_text(errors="replace").splitlines() if line]
    except OSError:
        return []
