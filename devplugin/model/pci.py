"""How far apart two devices are on the PCI tree."""

import re
from enum import IntEnum

from devplugin.model.devices import Device, DmaFunction, Nic

_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


class Distance(IntEnum):
    """The names are `nvidia-smi`'s. NCCL uses GPUDirect RDMA up to PXB."""

    PIX = 1  # through one PCIe switch
    PXB = 2  # through several
    PHB = 3  # through a host bridge
    NODE = 4  # between the host bridges of one NUMA node
    SYS = 5  # between NUMA nodes


def pci_address(text: str) -> str | None:
    """`text` as sysfs spells it (NVML writes `00000000:1B:00.0`), or None if it is no address."""
    match = _ADDRESS.fullmatch(text.strip().lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else None


def pci_distance(one: Device, other: Device) -> Distance:
    """How far data travels between two devices."""
    a, b = _dma_origin(one), _dma_origin(other)
    shared = 0
    for ours, theirs in zip(a.pci_bridges, b.pci_bridges, strict=False):
        if ours != theirs:
            break
        shared += 1
    if shared > 1:
        # A switch is an upstream bridge with one downstream bridge for each of its ports.
        below = max(len(a.pci_bridges), len(b.pci_bridges)) - shared
        return Distance.PIX if below <= 1 else Distance.PXB
    if a.numa_node != b.numa_node:
        return Distance.SYS
    return Distance.PHB if shared else Distance.NODE


def _dma_origin(device: Device) -> Device | DmaFunction:
    return device.dma_function if isinstance(device, Nic) and device.dma_function else device


def pci_order(device: Device) -> tuple[bool, list[str]]:
    """A sort key: by address, then those without one by name."""
    if device.pci_address:
        return False, [device.pci_address.zfill(16), device.id]
    return True, name_order(device)


def name_order(device: Device) -> list[str]:
    """A sort key that puts `mlx5_2` before `mlx5_10`."""
    return [part.zfill(16) if part.isdigit() else part for part in re.split(r"(\d+)", device.name)]
