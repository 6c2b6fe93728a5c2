"""Lays a cloud provider's NCCL topology over the devices that a VM shows.

Only distances change, and the groups that follow from them. The devices stay as they were found,
NUMA nodes included: the kubelet knows only the VM's own nodes, and the devices are remembered
across restarts, when the file may be gone.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from msgspec import structs

from devplugin.model import Device, Distance, Machine, Nic, Snapshot
from devplugin.topology.nccl import NcclTree, TreePlace

FLAT = (
    "the PCI tree is flat, so it does not show which NIC is near which GPU; "
    "on a cloud VM, give the provider's NCCL topology XML to --nccl-topology"
)


def overlay(snapshot: Snapshot, tree: NcclTree | None) -> Snapshot:
    """Returns `snapshot` with the tree's distances. Without a tree, warns of a flat PCI tree.

    The same machine gives the same object again, which the search's caches rely on.
    """
    if tree is None:
        if snapshot.described or not is_flat(snapshot.machine):
            return snapshot
        return structs.replace(snapshot, warnings=(*snapshot.warnings, FLAT))
    machine, warnings = _laid(snapshot.machine, tree)
    kept = (warning for warning in snapshot.warnings if not warning.endswith(FLAT))
    return structs.replace(snapshot, machine=machine, warnings=(*kept, *warnings))


def is_flat(machine: Machine) -> bool:
    """Whether it has several GPUs and NICs, on a PCI tree that looks like a hypervisor's."""
    gpus, nics = machine.gpus, machine.nics
    if len(gpus) < 2 or len(nics) < 2:
        return False
    if any(machine.distance(gpu.id, nic.id) <= Distance.PXB for gpu in gpus for nic in nics):
        return False
    # Real machines without switches, such as Grace, give each GPU a host bridge and a root port.
    return any(len(gpu.pci_bridges) == 1 for gpu in gpus) or any(
        machine.distance(a.id, b.id) == Distance.PHB for a, b in itertools.combinations(gpus, 2)
    )


@functools.lru_cache(maxsize=4)
def _laid(machine: Machine, tree: NcclTree) -> tuple[Machine, tuple[str, ...]]:
    listed = {leaf.address: leaf.place for leaf in tree.leaves if leaf.address}
    matches = {
        id: address
        for id, device in machine.devices.items()
        if (address := _match(device, listed)) is not None
    }
    warnings = tuple(f"{tree.source}: {text}" for text in _warnings(machine, listed, matches))
    if not matches:
        return machine, warnings
    return _rearranged(machine, {id: listed[address] for id, address in matches.items()}), warnings


def _match(device: Device, listed: Mapping[str, TreePlace]) -> str | None:
    """The address under which the file lists `device`, if it does."""
    address = device.pci_address
    if address and address not in listed and isinstance(device, Nic):
        # NCCL lists a card once, under its first function.
        address = device.link if device.link in listed else device.link[:-1] + "0"
    return address if address in listed else None


def _rearranged(machine: Machine, listed: Mapping[str, TreePlace]) -> Machine:
    """Rebuilds the machine with the distances of the `listed` places.

    Mixing the two sources' distances pair by pair would not give a tree. So unlisted devices hang
    beside the file's switches, under the CPU of their listed neighbours if those agree.
    """
    places = dict(listed)
    for id in machine.devices.keys() - listed.keys():
        near = {
            p.numa_node for other, p in listed.items() if machine.distance(id, other) < Distance.SYS
        }
        if len(near) == 1:
            places[id] = TreePlace(near.pop())

    def distance(a: Device, b: Device) -> Distance:
        in_file = Distance.SYS
        if a.id in places and b.id in places:
            in_file = places[a.id].distance(places[b.id])
        if a.id in listed or b.id in listed:
            return in_file
        return min(in_file, machine.distance(a.id, b.id))

    laid = Machine.build(
        machine.gpus,
        machine.nics,
        distance=distance,
        nvlinks=lambda a, b: machine.nvlinks(a.id, b.id),
    )
    derived = {level.name: level for level in laid.levels}
    return replace(laid, levels=tuple(derived.get(level.name, level) for level in machine.levels))


def _warnings(
    machine: Machine, listed: Mapping[str, TreePlace], matches: Mapping[str, str]
) -> Iterator[str]:
    if not matches:
        yield (
            "none of its PCI addresses is that of a GPU or RDMA NIC here, so it is not used; "
            "give the file for this instance type"
        )
        return
    if unlisted := [str(device) for id, device in machine.devices.items() if id not in matches]:
        yield (
            f"it does not list {', '.join(unlisted)}; "
            "an unlisted device is taken to share no PCIe switch with a listed one"
        )
    if unused := sorted(listed.keys() - matches.values()):
        yield (
            f"no GPU or RDMA NIC is at {', '.join(unused)}; "
            "check that the file is for this instance type, and that no device is missing"
        )
