"""The variables and files that Multus and its users expect, as the SR-IOV plugin gives them."""

import json
from collections.abc import Sequence

from devplugin.config import Nics
from devplugin.model import Nic
from devplugin.resources import Resources


def env(resource: str, nics: Sequence[Nic], settings: Nics, rdma_cm: bool) -> dict[str, str]:
    def info(nic: Nic) -> dict[str, dict[str, str]]:
        nodes = {
            "uverbs": nic.uverbs,
            "umad": settings.umad and next(iter(nic.umad), None),
            "issm": settings.issm and next(iter(nic.issm), None),
            "rdma_cm": rdma_cm and "rdma_cm",
        }
        paths = {kind: f"/dev/infiniband/{node}" for kind, node in nodes.items() if node}
        return {"generic": {"deviceID": nic.id}, "rdma": {**paths, "rdma_dev": nic.name}}

    name = "PCIDEVICE_" + resource.upper().replace("/", "_").replace(".", "_")
    return {
        name: ",".join(nic.id for nic in nics),
        f"{name}_INFO": json.dumps({nic.id: info(nic) for nic in nics}, separators=(",", ":")),
    }


def device_info(resources: Resources) -> dict[str, str]:
    """The files that Multus copies into a pod's network-status annotation, by name."""
    return {
        f"{resource}-{nic.id}-device.json".replace("/", "-"): json.dumps(
            {
                "type": "pci",
                "version": "1.1.0",
                "pci": {"pci-address": nic.pci_address, "rdma-device": nic.name},
            }
        )
        for resource, advertised in resources.placeable.items()
        for nic in advertised.members
        if advertised.multus and nic.pci_address
    }
