"""Each NIC's ports: how to open one, what it should carry, or why it cannot be measured."""

import contextlib
import ipaddress
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from devplugin.hardware.sysfs import attribute, entries
from devplugin.model import LinkLayer, Nic, Port
from devplugin.tools.probe import pcie
from devplugin.tools.probe.messages import MAX_MESSAGE_BYTES, MIN_MESSAGE_BYTES, Open
from devplugin.tools.probe.results import Limit, Obstacle

_BYTES_PER_GBPS = 12_500  # in 100 us


@dataclass(frozen=True, kw_only=True)
class Routing:
    """For RoCE."""

    gid_index: int | None = None
    traffic_class: int = 0


@dataclass(frozen=True, kw_only=True)
class NicPort:
    name: str
    """The NIC's, with `:<port>` from port 2 on."""
    nic: Nic
    link_layer: LinkLayer | None
    open: Open
    limit: Limit | None
    obstacle: Obstacle | None


def survey(nic: Nic, sysfs: Path, routing: Routing, barred: Obstacle | None) -> Iterator[NicPort]:
    """The active ports. An uncabled one beside them is no fault, but a NIC with none is."""
    device = sysfs / "class/infiniband" / nic.name
    for port in [port for port in nic.ports if port.active] or nic.ports[:1]:
        gid_index = None
        if port.link_layer is LinkLayer.ETHERNET:
            gid_index = _roce_v2_gid(device / "ports" / str(port.number), routing.gid_index)
        limits = [pcie.limit(nic, sysfs), Limit(port.rate_gbps, "the port's rate")]
        size = min(max(int(port.rate_gbps * _BYTES_PER_GBPS), MIN_MESSAGE_BYTES), MAX_MESSAGE_BYTES)
        yield NicPort(
            name=nic.name if port.number == 1 else f"{nic.name}:{port.number}",
            nic=nic,
            link_layer=port.link_layer,
            open=Open(
                nic=nic.name,
                port=port.number,
                gid_index=gid_index,
                size=size - size % MIN_MESSAGE_BYTES if port.rate_gbps else MAX_MESSAGE_BYTES,
                cpus=_cpus(sysfs, nic.numa_node),
                traffic_class=routing.traffic_class,
            ),
            limit=min((each for each in limits if each and each.gbps), default=None),
            obstacle=barred or _obstacle(device, port, gid_index),
        )


def _obstacle(device: Path, port: Port, gid_index: int | None) -> Obstacle | None:
    if port.link_layer is None or attribute(device / "node_type").endswith("RNIC"):
        cure = "Use its vendor's tools."
        return Obstacle("neither InfiniBand nor RoCE, such as EFA or iWARP", cure, skipped=True)
    if not port.active:
        cure = "Check its cable and its switch port, or leave it out with --devices."
        return Obstacle(f"the port is {port.state} ({port.physical_state})", cure)
    if port.link_layer is LinkLayer.ETHERNET and gid_index is None:
        cure = "Give its interface an IP address, run in its network namespace, or fix --gid-index."
        return Obstacle("the port has no RoCE v2 GID with an address", cure)
    return None


def _roce_v2_gid(port: Path, wanted: int | None) -> int | None:
    """IPv4 first. A link-local GID is always there, and crosses no router."""
    found = []
    for entry in entries(port / "gids"):
        with contextlib.suppress(ValueError):
            index, gid = int(entry.name), ipaddress.IPv6Address(attribute(entry))
            usable = index == wanted if wanted is not None else not gid.is_link_local
            if usable and attribute(port / "gid_attrs/types" / entry.name) == "RoCE v2":
                found.append((gid.ipv4_mapped is None, index))
    return min(found)[1] if found else None


def _cpus(sysfs: Path, numa_node: int | None) -> frozenset[int]:
    cpus: set[int] = set()
    for span in attribute(f"{sysfs}/devices/system/node/node{numa_node}/cpulist").split(","):
        first, _, last = span.partition("-")
        if first.isdecimal():
            cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus)
