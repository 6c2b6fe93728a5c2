"""The links and access controls of PCIe functions."""

import re
import struct
from collections.abc import Iterable
from pathlib import Path

from devplugin.hardware.pci_tree import PciTree
from devplugin.hardware.sysfs import attribute
from devplugin.model import Device
from devplugin.tools.doctor.facts import PcieFunction

_MAX_WIDTH = 32  # a link that is down or emulated may say 63 or 255
_EXTENDED_START, _CONFIG_BYTES = 0x100, 0x1000
_ACS = 0x000D
_REDIRECTS = 0x04 | 0x08  # requests, completions
_DIRECT_TRANSLATED = 0x40  # set by operators who keep ACS on, and let ATS bypass it


def functions(sysfs: Path, devices: Iterable[Device]) -> dict[str, PcieFunction]:
    tree, found = PciTree(sysfs), {}
    for device in devices:
        for address in filter(None, (*device.pci_bridges, device.pci_address)):
            if address not in found and (path := tree.function(address)):
                found[address] = _read(path, is_bridge=address != device.pci_address)
    return found


def _read(path: Path, is_bridge: bool) -> PcieFunction:
    def number(name: str) -> float:  # `16`, `32.0 GT/s PCIe`, `Unknown`
        match = re.match(r"\d+(\.\d+)?", attribute(path / name))
        return float(match[0]) if match else 0

    def width(name: str) -> int:
        return lanes if (lanes := int(number(name))) <= _MAX_WIDTH else 0

    return PcieFunction(
        width=width("current_link_width"),
        max_width=width("max_link_width"),
        speed_gts=number("current_link_speed"),
        max_speed_gts=number("max_link_speed"),
        acs_redirects=_acs_redirects(path / "config") if is_bridge else None,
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
