"""Looks at the NICs again and again, and walks sysfs only when its listings have changed."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from devplugin.hardware import rdma
from devplugin.hardware.pci import PciTree
from devplugin.hardware.settings import Roots
from devplugin.hardware.sysfs import attribute, inodes, names
from devplugin.hardware.vpd import VpdCache
from devplugin.model import Nic

_LOOKS = 4


@dataclass(frozen=True, kw_only=True, slots=True)
class Scan:
    live: tuple[Nic, ...] = ()
    hidden: tuple[Nic, ...] = ()
    barred: frozenset[str] = frozenset()
    """The addresses of functions that manage NVSwitches."""
    rdma_cm: bool = False
    warnings: tuple[str, ...] = ()


class Scanner:
    """Blocks: reading a port's state or a card's VPD waits for its firmware."""

    def __init__(self, roots: Roots, settle_s: float) -> None:
        self._roots, self._settle_s = roots, settle_s
        self._vpd = VpdCache()
        self._listings: object = None
        self._walked = self._last = Scan()

    def scan(self, known: Collection[Nic]) -> Scan:
        # A device comes and goes in several steps, and must not be remembered half gone.
        for _ in range(_LOOKS):
            previous, self._last = self._last, self._look(known)
            if self._last == previous:
                break
            time.sleep(self._settle_s)
        return self._last

    def _look(self, known: Collection[Nic]) -> Scan:
        sysfs = self._roots.sysfs
        if (listings := self._list()) != self._listings:
            self._walked, self._listings = self._walk(), listings
        live = tuple(rdma.with_fresh_ports(nic, sysfs) for nic in self._walked.live)
        ids = {nic.id for nic in live}
        hidden = (rdma.hidden(nic, self._roots) for nic in known if nic.id not in ids)
        return replace(self._walked, live=live, hidden=tuple(filter(None, hidden)))

    def _list(self) -> object:
        """Inodes tell a device from the one that had its name a moment ago."""
        classes = f"{self._roots.sysfs}/class"
        devices = inodes(f"{classes}/infiniband")
        return (
            devices,
            inodes(f"{classes}/infiniband_verbs"),
            inodes(f"{classes}/infiniband_mad"),
            names(self._roots.dev / "infiniband"),
            [
                (
                    names(f"{classes}/infiniband/{name}/ports"),
                    names(f"{classes}/infiniband/{name}/device/net"),
                    attribute(f"{classes}/infiniband/{name}/parent"),
                    attribute(f"{classes}/infiniband/{name}/ports/1/gid_attrs/ndevs/0"),
                )
                for name in sorted(devices)
            ],
        )

    def _walk(self) -> Scan:
        dev = self._roots.dev
        warnings: list[str] = []
        nics, barred = rdma.scan(PciTree(self._roots.sysfs), dev, warnings, self._vpd)
        rdma_cm = rdma.node_exists(dev, "rdma_cm")
        if nics and not rdma_cm:
            warnings.append(
                f"{dev}/infiniband/rdma_cm is missing, so pods cannot use librdmacm; "
                "load the rdma_ucm kernel module."
            )
        return Scan(
            live=tuple(map(rdma.without_representors, nics)),
            barred=barred,
            rdma_cm=rdma_cm,
            warnings=tuple(warnings),
        )
