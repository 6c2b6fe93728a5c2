"""What the Vital Product Data (VPD) of Mellanox cards tells, and the rest of sysfs does not."""

from collections.abc import Iterator
from pathlib import Path

from devplugin.hardware.pci import PciTree
from devplugin.hardware.sysfs import attribute, entries, target
from devplugin.model import DmaFunction

MELLANOX = "15b3"
_DMA_FUNCTION = "2100"
_MANAGES_NVSWITCHES = b"SMDL=SW_MNG"
_FUNCTIONS_IN_SLOT = 8
_MAX_BYTES = 32 << 10
_LARGE_RESOURCE, _READ_ONLY_FIELDS = 0x80, 0x90  # tags, from the PCI specification


class VpdCache:
    """Reading a VPD can take seconds, so each function's is read once while it is plugged in."""

    def __init__(self) -> None:
        self._contents: dict[str, tuple[int, bytes | None]] = {}

    def read(self, function: Path) -> bytes | None:
        """Empty if it has none, as VFs and many cards do. None if it cannot be read."""
        try:
            inode = function.stat().st_ino
        except OSError:
            return b""
        if function.name not in self._contents or self._contents[function.name][0] != inode:
            self._contents[function.name] = inode, _read(function / "vpd")
        return self._contents[function.name][1]

    def manages_nvswitches(self, function: Path) -> bool | None:
        """None if that cannot be told. The mark may be on only some functions of the slot."""
        slot = function.name.rpartition(".")[0]
        contents = [self.read(function.with_name(f"{slot}.{n}")) for n in range(_FUNCTIONS_IN_SLOT)]
        if any(vpd and _MANAGES_NVSWITCHES in vpd for vpd in contents):
            return True
        return None if None in contents else False

    def card_id(self, function: Path) -> bytes | None:
        """The field `V3`, which is equal for a NIC and its DMA function."""
        return dict(_fields(self.read(function) or b"")).get(b"V3") or None


def dma_functions(
    tree: PciTree, vpd: VpdCache, pfs: set[str], warnings: list[str]
) -> dict[str, DmaFunction]:
    """The Data Direct DMA function of each of these PFs that has one, by the PF's address."""
    on_bus = [
        function
        for link in (entries(tree.sysfs / "bus/pci/devices") if pfs else ())
        if attribute(link / "device") == f"0x{_DMA_FUNCTION}"
        and attribute(link / "vendor") == f"0x{MELLANOX}"
        and (function := target(link))
    ]
    if not on_bus:
        return {}
    of_dma = {function: vpd.card_id(function) for function in on_bus}
    of_pf = {pf: vpd.card_id(function) for pf in pfs if (function := tree.function(pf))}

    unreadable = [function.name for function, card in of_dma.items() if not card]
    if not set(of_dma.values()) <= {*filter(None, of_pf.values())}:  # its NIC may be among these
        unreadable += [pf for pf, card in of_pf.items() if not card]
    if unreadable:
        warnings.append(
            f"The VPD of {', '.join(sorted(unreadable))} cannot be read, or has no V3 field, so "
            "Data Direct NICs may be paired with the wrong GPUs; start again, as root."
        )

    by_card = {card: function for function, card in of_dma.items() if card}
    return {pf: _placed(by_card[card], tree) for pf, card in of_pf.items() if card in by_card}


def _placed(function: Path, tree: PciTree) -> DmaFunction:
    place = tree.place(function)
    return DmaFunction(
        pci_address=function.name, pci_bridges=place.bridges, numa_node=place.numa_node
    )


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES)
    except FileNotFoundError:
        return b""
    except OSError:
        return None


def _fields(vpd: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The read-only fields, as keyword and value. A field that is cut short is left out.

    A VPD is a row of resources, each a tag, two bytes of length and a body. The read-only one's
    body is a row of fields, each two letters, one byte of length and a value.
    """
    while len(vpd) >= 3 and vpd[0] & _LARGE_RESOURCE:
        end = 3 + int.from_bytes(vpd[1:3], "little")
        tag, body, vpd = vpd[0], vpd[3:end], vpd[end:]
        while tag == _READ_ONLY_FIELDS and len(body) >= 3 and len(body) >= 3 + body[2]:
            end = 3 + body[2]
            yield body[:2], body[3:end]
            body = body[end:]
