"""The links and access controls of PCIe functions."""

from collections.abc import Iterable
from pathlib import Path

from devplugin.hardware.pci import PcieFunction, PciTree, read_function
from devplugin.model import Device


def functions(sysfs: Path, devices: Iterable[Device]) -> dict[str, PcieFunction]:
    tree, found = PciTree(sysfs), {}
    for device in devices:
        for address in filter(None, (*device.pci_bridges, device.pci_address)):
            if address not in found and (path := tree.function(address)):
                found[address] = read_function(path, with_acs=address != device.pci_address)
    return found
