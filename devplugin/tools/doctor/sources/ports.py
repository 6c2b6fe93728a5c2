"""What sysfs says of RDMA ports, beyond what discovery reads."""

from collections.abc import Iterable
from pathlib import Path

from devplugin.hardware.sysfs import attribute, names
from devplugin.model import LinkLayer, Nic
from devplugin.tools.doctor.facts import PortDetail


def details(
    sysfs: Path, nics: Iterable[Nic], counters: Iterable[str]
) -> dict[tuple[str, int], PortDetail]:
    """Only the named counters are read, since each is a question to the firmware."""
    found = {}
    for nic in nics:
        device = sysfs / "class/infiniband" / nic.name
        iwarp = "RNIC" in attribute(device / "node_type")
        for port in nic.ports:
            path = device / "ports" / str(port.number)
            values = {name: attribute(path / "counters" / name) for name in counters}
            roce = port.link_layer is LinkLayer.ETHERNET and not iwarp
            found[nic.id, port.number] = PortDetail(
                counters={name: int(value) for name, value in values.items() if value.isdecimal()},
                roce_v2_gids=_roce_v2_gids(path) if roce else None,
                virtual=(device / "device/physfn").is_symlink(),
            )
    return found


def _roce_v2_gids(port: Path) -> tuple[str, ...] | None:
    if not (slots := names(port / "gids")):
        return None
    # An empty slot's type cannot be read.
    used = (slot for slot in slots if attribute(f"{port}/gid_attrs/types/{slot}") == "RoCE v2")
    gids = (attribute(f"{port}/gids/{slot}") for slot in used)
    return tuple(sorted(gid for gid in gids if gid.strip("0:")))
