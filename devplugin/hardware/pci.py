"""PCI functions in sysfs: where each sits, its link, and its Vital Product Data (VPD)."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from devplugin.hardware.numa import node_folders
from devplugin.hardware.sysfs import attribute, entries, target
from devplugin.model import DmaFunction

_HOST_BRIDGE = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")
_FUNCTION = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_MAX_WIDTH = 32  # a link that is down or emulated may say 63 or 255
_EXTENDED_START, _CONFIG_BYTES = 0x100, 0x1000
_ACS = 0x000D
_REDIRECTS = 0x04 | 0x08  # requests, completions
_DIRECT_TRANSLATED = 0x40  # set by operators who keep ACS on, and let ATS bypass it


@dataclass(frozen=True, kw_only=True, slots=True)
class PciPlace:
    """Where a device sits: under which PCI bridges, from the top, and by which CPUs."""

    bridges: tuple[str, ...] = ()
    numa_node: int | None = None
    cpus: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class PcieFunction:
    """A PCI function's link and access controls. Zero stands for what it does not tell."""

    width: int = 0
    max_width: int = 0
    speed_gts: float = 0
    max_speed_gts: float = 0
    acs_redirects: bool | None = None
    """None if its configuration space may not be read."""


class PciTree:
    """Finds PCI functions and their places.

    A function is given as its real directory, whose path spells the way down to it.
    """

    def __init__(self, sysfs: Path) -> None:
        self.sysfs = sysfs
        self._cpu_nodes = _nearest_cpu_nodes(sysfs)
        self._vf_numbers: dict[str, int] = {}

    def function(self, address: str | None) -> Path | None:
        return target(self.sysfs / "bus/pci/devices" / address) if address else None

    def vf_number(self, function: Path) -> int | None:
        """Returns a VF's number on its PF; None for any other function."""
        if function.name not in self._vf_numbers:  # one look at the PF numbers all its VFs
            for link in entries(function / "physfn"):
                if (named := re.fullmatch(r"virtfn(\d+)", link.name)) and (vf := target(link)):
                    self._vf_numbers[vf.name] = int(named[1])
        return self._vf_numbers.get(function.name)

    def place(self, function: Path | None) -> PciPlace:
        if function is None:
            return PciPlace()
        way = function.parent.parts
        return PciPlace(
            bridges=tuple(p for p in way if _HOST_BRIDGE.fullmatch(p) or _FUNCTION.fullmatch(p)),
            numa_node=self._cpu_nodes.get(attribute(function / "numa_node")),
            cpus=attribute(function / "local_cpulist") or None,
        )


def function_of(device: Path | None) -> Path | None:
    """Finds the PCI function that `device` is, or hangs below as virtio and subfunctions do."""
    upwards = (device, *device.parents) if device else ()
    return next((path for path in upwards if _FUNCTION.fullmatch(path.name)), None)


def physical_function(function: Path) -> str | None:
    """Returns the address of a VF's PF; None for any other function."""
    parent = target(function / "physfn")
    return parent.name if parent else None


def read_function(path: Path, with_acs: bool = False) -> PcieFunction:
    """Reads a function's link and, if asked, whether a bridge's ACS redirects."""

    def number(name: str) -> float:  # `16`, `32.0 GT/s PCIe`, `Unknown`
        match = re.match(r"\d+(\.\d+)?", attribute(path / name))
        return float(match[0]) if match else 0

    def width(name: str) -> int:
        lanes = number(name)
        return int(lanes) if lanes <= _MAX_WIDTH else 0

    return PcieFunction(
        width=width("current_link_width"),
        max_width=width("max_link_width"),
        speed_gts=number("current_link_speed"),
        max_speed_gts=number("max_link_speed"),
        acs_redirects=_acs_redirects(path / "config") if with_acs else None,
    )


def _acs_redirects(config: Path) -> bool | None:
    """Whether Access Control Services send a bridge's peer traffic through the CPU.

    It reads only the chain of capabilities: some devices misbehave when all registers are read.
    """
    offset, seen = _EXTENDED_START, set()
    try:
        with config.open("rb", buffering=0) as file:
            while _EXTENDED_START <= offset <= _CONFIG_BYTES - 8 and offset not in seen:
                seen.add(offset)
                file.seek(offset)
                header, _, control = struct.unpack("<IHH", file.read(8))
                if header & 0xFFFF == _ACS:
                    return bool(control & _REDIRECTS) and not control & _DIRECT_TRANSLATED
                offset = header >> 20 & 0xFFC
    except (OSError, struct.error):  # without CAP_SYS_ADMIN, the file ends after 64 bytes
        return None
    return False


def _nearest_cpu_nodes(sysfs: Path) -> dict[str, int]:
    """Maps each value of `numa_node` that can be trusted to the NUMA node to report.

    The kubelet cannot align a pod to a node without CPUs, so the nearest with some stands in.
    """
    nodes = node_folders(sysfs)
    with_cpus = {node for node, path in nodes.items() if attribute(path / "cpulist")}
    nearest = {str(node): node for node in with_cpus}
    for node in nodes.keys() - with_cpus:
        row = zip(nodes, attribute(nodes[node] / "distance").split(), strict=False)
        distances = {to: int(far) for to, far in row if to in with_cpus and far.isdecimal()}
        closest = [to for to, far in distances.items() if far == min(distances.values())]
        if len(closest) == 1:
            nearest[str(node)] = closest[0]
    return nearest


MELLANOX = "15b3"
_DMA_FUNCTION = "2100"
_MANAGES_NVSWITCHES = b"SMDL=SW_MNG"
_FUNCTIONS_IN_SLOT = 8
_LARGE_RESOURCE, _READ_ONLY_FIELDS = 0x80, 0x90  # tags, from the PCI specification


class VpdCache:
    """The VPD of Mellanox cards, which tells what the rest of sysfs does not.

    Reading one can take seconds, so each function's is read once while it is plugged in.
    """

    def __init__(self) -> None:
        self._contents: dict[str, tuple[int, bytes | None]] = {}

    def read(self, function: Path) -> bytes | None:
        """Returns a VPD: empty if there is none, as with VFs, and None if it cannot be read."""
        try:
            inode = function.stat().st_ino
        except OSError:
            return b""
        if function.name not in self._contents or self._contents[function.name][0] != inode:
            self._contents[function.name] = inode, _read_vpd(function / "vpd")
        return self._contents[function.name][1]

    def manages_nvswitches(self, function: Path) -> bool | None:
        """Whether a function manages NVSwitches, or None if that cannot be told.

        The mark may be on only some functions of the slot.
        """
        slot = function.name.rpartition(".")[0]
        contents = [self.read(function.with_name(f"{slot}.{n}")) for n in range(_FUNCTIONS_IN_SLOT)]
        if any(vpd and _MANAGES_NVSWITCHES in vpd for vpd in contents):
            return True
        return None if None in contents else False

    def card_id(self, function: Path) -> bytes | None:
        """Returns the VPD's field `V3`, which is equal for a NIC and its DMA function."""
        return dict(_vpd_fields(self.read(function) or b"")).get(b"V3") or None


def dma_functions(
    tree: PciTree, vpd: VpdCache, pfs: set[str], warnings: list[str]
) -> dict[str, DmaFunction]:
    """Finds the Data Direct DMA function of each of these PFs that has one, by the PF's address."""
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


def _read_vpd(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError:
        return None


def _vpd_fields(vpd: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields a VPD's read-only fields, as keyword and value. One that is cut short is left out.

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
