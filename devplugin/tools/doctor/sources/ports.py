"""What sysfs says of RDMA ports, beyond what discovery reads."""

from collections.abc import Iterable
from pathlib import Path

from devplugin.hardware import rdma
from devplugin.hardware.pci import physical_function
from devplugin.hardware.sysfs import attribute
from devplugin.model import LinkLayer, Nic
from devplugin.tools.doctor.facts import PortDetail


def details(
    sysfs: Path, nics: Iterable[Nic], counters: Iterable[str]
) -> dict[tuple[str, int], PortDetail]:
    """Only the named counters are read, since each is a question to the firmware."""
    found = {}
    for nic in nics:
        device = sysfs / "class/infiniband" / nic.name
        iwarp = rdma.is_iwarp(device)
        for port in nic.ports:
            path = device / "ports" / str(port.number)
            values = {name: attribute(path / "counters" / name) for name in counters}
            roce = port.link_layer is LinkLayer.ETHERNET and not iwarp
            gids = rdma.roce_v2_gids(path) if roce else None
            found[nic.id, port.number] = PortDetail(
                counters={name: int(value) for name, value in values.items() if value.isdecimal()},
                roce_v2_gids=None if gids is None else tuple(gids.values()),
                virtual=physical_function(device / "device") is not None,
            )
    return found
