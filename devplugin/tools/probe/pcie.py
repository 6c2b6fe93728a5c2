"""What a device's PCIe link can carry."""

import re
from pathlib import Path

from devplugin.hardware.sysfs import attribute
from devplugin.model import Device
from devplugin.tools.probe.results import Limit

_PAYLOAD = 0.85  # what packet headers and flow control leave
_EMULATED = (2.5, 1), (16, 32)  # what QEMU's ports claim, whatever the real slot is


def limit(device: Device, sysfs: Path) -> Limit | None:
    """What both ends are built for. What the link has trained to would excuse a bad one."""
    if not (own := _built_for(sysfs, device.pci_address)):
        return None
    bridge = device.pci_bridges[-1] if device.pci_bridges else None
    slot = _built_for(sysfs, bridge)
    if slot is None or slot in _EMULATED:
        slot = own
    gts, lanes = min(own[0], slot[0]), min(own[1], slot[1])
    encoding = 0.8 if gts < 8 else 128 / 130
    gbps = round(gts * lanes * encoding * _PAYLOAD, 1)
    return Limit(gbps, f"{device.name}'s PCIe link, x{lanes} at {gts:g} GT/s")


def _built_for(sysfs: Path, address: str | None) -> tuple[float, int] | None:
    function = f"{sysfs}/bus/pci/devices/{address}"
    speed = re.match(r"[1-9]\d*(\.\d+)?", attribute(f"{function}/max_link_speed"))  # `32.0 GT/s`
    width = attribute(f"{function}/max_link_width")
    if speed and width.isdecimal() and 0 < int(width) <= 32:
        return float(speed[0]), int(width)
    return None
