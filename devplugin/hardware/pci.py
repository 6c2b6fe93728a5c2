"""Where a device sits: under which PCI bridges, and by which CPUs."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path

from devplugin.hardware.sysfs import attribute, entries, target

_HOST_BRIDGE = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")
_FUNCTION = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_MAX_WIDTH = 32  # a link that is down or emulated may say 63 or 255
_EXTENDED_START, _CONFIG_BYTES = 0x100, 0x1000
_ACS = 0x000D
_REDIRECTS = 0x04 | 0x08  # requests, completions
_DIRECT_TRANSLATED = 0x40  # set by operators who keep ACS on, and let ATS bypass it


@dataclass(frozen=True, kw_only=True, slots=True)
class Place:
    bridges: tuple[str, ...] = ()
    numa_node: int | None = None
    cpus: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class PcieFunction:
    """Zero is what it does not tell."""

    width: int = 0
    max_width: int = 0
    speed_gts: float = 0
    max_speed_gts: float = 0
    acs_redirects: bool | None = None
    """None if its configuration space may not be read."""


class PciTree:
    """A function is given as its real directory, whose path spells the way down to it."""

    def __init__(self, sysfs: Path) -> None:
        self.sysfs = sysfs
        self._cpu_nodes = _nearest_cpu_nodes(sysfs / "devices/system/node")

    def function(self, address: str | None) -> Path | None:
        return target(self.sysfs / "bus/pci/devices" / address) if address else None

    def pci_class(self, address: str | None) -> str:
        function = self.function(address)
        return attribute(function / "class") if function else ""

    def place(self, function: Path | None) -> Place:
        if function is None:
            return Place()
        way = function.parent.parts
        return Place(
            bridges=tuple(p for p in way if _HOST_BRIDGE.fullmatch(p) or _FUNCTION.fullmatch(p)),
            numa_node=self._cpu_nodes.get(attribute(function / "numa_node")),
            cpus=attribute(function / "local_cpulist") or None,
        )


def function_of(device: Path | None) -> Path | None:
    """The PCI function that `device` is, or hangs below as virtio nodes and subfunctions do."""
    upwards = (device, *device.parents) if device else ()
    return next((path for path in upwards if _FUNCTION.fullmatch(path.name)), None)


def physical_function(function: Path) -> str | None:
    """The address of a VF's PF; None for any other function."""
    parent = target(function / "physfn")
    return parent.name if parent else None


def read_function(path: Path, with_acs: bool = False) -> PcieFunction:
    def number(name: str) -> float:  # `16`, `32.0 GT/s PCIe`, `Unknown`
        match = re.match(r"\d+(\.\d+)?", attribute(path / name))
        return float(match[0]) if match else 0

    def width(name: str) -> int:
        lanes = int(number(name))
        return lanes if lanes <= _MAX_WIDTH else 0

    return PcieFunction(
        width=width("current_link_width"),
        max_width=width("max_link_width"),
        speed_gts=number("current_link_speed"),
        max_speed_gts=number("max_link_speed"),
        acs_redirects=_acs_redirects(path / "config") if with_acs else None,
    )


def _acs_redirects(config: Path) -> bool | None:
    """Reads only the chain of capabilities: some devices misbehave when all registers are read."""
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


def _nearest_cpu_nodes(directory: Path) -> dict[str, int]:
    """For each value of `numa_node` that can be trusted, the node to report.

    The kubelet cannot align a pod to a node without CPUs, so the nearest with some stands in.
    """
    nodes = {
        int(path.name.removeprefix("node")): path
        for path in entries(directory)
        if re.fullmatch(r"node[0-9]+", path.name)
    }
    with_cpus = {node for node, path in nodes.items() if attribute(path / "cpulist")}
    nearest = {str(node): node for node in with_cpus}
    for node in nodes.keys() - with_cpus:
        row = zip(nodes, attribute(nodes[node] / "distance").split(), strict=False)
        distances = {to: int(far) for to, far in row if to in with_cpus and far.isdecimal()}
        closest = [to for to, far in distances.items() if far == min(distances.values())]
        if len(closest) == 1:
            nearest[str(node)] = closest[0]
    return nearest
