"""Joins what NVML, sysfs and verbs say into one snapshot."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from devplugin.hardware import nvlink, nvml, rdma, verbs
from devplugin.hardware.child import Patience
from devplugin.hardware.messages import GpuReading
from devplugin.hardware.pci_tree import PciTree
from devplugin.model import Gpu, Machine, Nic, Snapshot


@dataclass(frozen=True, kw_only=True, slots=True)
class Roots:
    """Where the host's trees are mounted."""

    sysfs: Path = Path("/sys")
    dev: Path = Path("/dev")
    driver: Path = Path("/")


_USUAL_PATIENCE = Patience()


async def discover(roots: Roots, patience: Patience = _USUAL_PATIENCE) -> Snapshot:
    """Never raises for missing or sick hardware: `warnings` says what could not be read."""
    tree = await asyncio.to_thread(PciTree, roots.sysfs)
    gpu_warnings: list[str] = []
    nic_warnings: list[str] = []
    (gpus, links), nics = await asyncio.gather(
        _gpus(roots, tree, patience, gpu_warnings), _nics(roots, tree, patience, nic_warnings)
    )
    rdma_cm = (roots.dev / "infiniband/rdma_cm").exists()
    if nics and not rdma_cm:
        nic_warnings.append(
            f"{roots.dev}/infiniband/rdma_cm is missing, so pods cannot use librdmacm; "
            "load the rdma_ucm kernel module."
        )
    return Snapshot(
        machine=Machine.build(gpus, nics, nvlinks=lambda a, b: links.between(a.index, b.index)),
        rdma_cm=rdma_cm,
        warnings=(*gpu_warnings, *nic_warnings),
    )


async def _gpus(
    roots: Roots, tree: PciTree, patience: Patience, warnings: list[str]
) -> tuple[list[Gpu], nvlink.Wiring]:
    async with nvml.session(roots.driver, patience) as session:
        readings = await session.scan(warnings)
        wiring = nvlink.Wiring(readings, tree)
        peers = await session.peers(wiring.in_doubt())
    wiring.settle(peers, warnings)
    return [_placed(reading, tree, warnings) for reading in readings], wiring


def _placed(reading: GpuReading, tree: PciTree, warnings: list[str]) -> Gpu:
    place = tree.place(tree.function(reading.pci_address))
    if not place.bridges:
        warnings.append(
            f"GPU{reading.index} is not in the PCI tree under {tree.sysfs}, so its distances are "
            "unknown; check --sysfs-root."
        )
    return Gpu(
        id=reading.uuid,
        name=f"GPU{reading.index}",
        pci_address=reading.pci_address,
        pci_bridges=place.bridges,
        numa_node=place.numa_node,
        index=reading.index,
        minor=reading.minor,
        product=reading.product,
        memory_mib=reading.memory_mib,
        cpu_affinity=place.cpus if place.numa_node is None else None,
    )


async def _nics(roots: Roots, tree: PciTree, patience: Patience, warnings: list[str]) -> list[Nic]:
    # In a thread, because reading a port's state or a card's VPD waits for its firmware.
    nics = await asyncio.to_thread(rdma.scan, tree, roots.dev, warnings)
    if nics and verbs.usable(roots.dev):
        nics = await verbs.check(nics, patience, warnings)
    return [rdma.without_representors(nic) for nic in nics]
