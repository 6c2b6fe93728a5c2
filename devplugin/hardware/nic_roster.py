"""Every NIC that we know of: the live ones as they are, and the absent as they last were."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from devplugin.hardware.nic_scan import Scan
from devplugin.model import Absence, Nic

_MAX_MISSING = 64  # the hidden are bounded by the PCI functions that exist


class NicRoster:
    def __init__(self, known: Iterable[Nic]) -> None:
        self.nics = {nic.id: nic for nic in known}
        """The longest absent first."""
        self.absent: dict[str, Absence] = {}

    def update(self, scan: Scan) -> None:
        live = {nic.id: _with_last_rates(nic, self.nics.get(nic.id)) for nic in scan.live}
        newcomers = [nic for nic in scan.live if nic.id not in self.nics]
        hidden = {nic.id: nic for nic in scan.hidden}
        gone = [
            hidden.get(nic.id, nic)
            for nic in self.nics.values()
            if nic.id not in live
            and nic.id not in scan.barred
            and not _renamed(nic, scan.live, newcomers)
        ]
        taken = {word for nic in scan.live for word in (nic.name, *nic.netdevs, *_nodes(nic))}
        held = taken | {node for nic in scan.hidden for node in _nodes(nic)}
        self.nics = {n.id: _without(n, taken if n.id in hidden else held) for n in gone} | live
        self.absent = {n.id: Absence.HIDDEN if n.id in hidden else Absence.MISSING for n in gone}
        for nic_id in [nic.id for nic in gone if nic.id not in hidden][:-_MAX_MISSING]:
            self.forget(nic_id)

    def forget(self, nic_id: str) -> None:
        if self.absent.pop(nic_id, None):
            del self.nics[nic_id]


def _with_last_rates(nic: Nic, before: Nic | None) -> Nic:
    """A port that is down reports a default rate, which says nothing of the link."""
    rates = {port.number: port.rate_gbps for port in before.ports} if before else {}
    ports = (
        port if port.active else replace(port, rate_gbps=rates.get(port.number, port.rate_gbps))
        for port in nic.ports
    )
    return replace(nic, ports=tuple(ports))


def _renamed(old: Nic, live: Iterable[Nic], newcomers: Iterable[Nic]) -> bool:
    """Whether a NIC that went by its name now has another ID."""
    if old.pci_address:
        return False
    return any(nic.name == old.name for nic in live) or any(
        (nic.pci_address, nic.pci_bridges, nic.netdevs) == (None, old.pci_bridges, old.netdevs)
        and (old.netdevs or nic.uverbs == old.uverbs)
        for nic in newcomers
    )


def _nodes(nic: Nic) -> Iterable[str]:
    return filter(None, (nic.uverbs, *nic.umad, *nic.issm))


def _without(nic: Nic, taken: Collection[str]) -> Nic:
    """The kernel reuses names and nodes, and a stale one would hand out another's device."""
    return replace(
        nic,
        name=nic.id if nic.name in taken else nic.name,
        netdevs=tuple(name for name in nic.netdevs if name not in taken),
        uverbs=None if nic.uverbs in taken else nic.uverbs,
        umad=tuple(node for node in nic.umad if node not in taken),
        issm=tuple(node for node in nic.issm if node not in taken),
    )
