"""Which devices pods hold, for a program that runs beside the plugin and changes nothing.

`doctor` and `probe` must keep off those devices. They ask the allocation store as the plugin does,
from its file and the kubelet's list, so it does not matter whether the plugin is running.
"""

import asyncio
import math
import re
from collections.abc import Iterable
from pathlib import Path

from devplugin.kube.podresources import PodResources
from devplugin.model import Listing, Machine
from devplugin.model.claims import CLAIM_MARK
from devplugin.model.devices import pci_address
from devplugin.model.ids import candidate_of, is_share_id
from devplugin.node.allocations import Allocation, Allocations
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts

_GPU_RESOURCE = re.compile(r"gpu|^nvidia\.com/mig", re.IGNORECASE)


async def read_allocations(
    kubelet_dir: Path, state_dir: Path, timeouts: NodeTimeouts
) -> tuple[Allocations, Listing]:
    """The node's allocations, and the kubelet's list. Raises Unavailable if it gives none."""
    async with (
        PodResources(kubelet_dir) as pod_resources,
        AllocationStore(state_dir, pod_resources, None, timeouts, read_only=True) as store,
    ):
        listing = await store.list(timeouts.slow_list_seconds)
        if any(since < math.inf for since in store.allocations.unlisted_since.values()):
            await asyncio.sleep(timeouts.absence_seconds)  # one list ends no record
            listing = await store.list(timeouts.slow_list_seconds)
        return store.allocations, listing


def possibly_held(allocations: Allocations, machine: Machine) -> dict[str, Allocation]:
    """One allocation for each device that is held, or may be, by the device's ID."""
    guessed = {
        device: record
        for record in allocations.records
        if not record.ours and not record.companions
        for each in record.ids
        if candidate_of(each) not in machine.owners
        for device in _may_stand_for(record.resource, each, machine)
    }
    return guessed | {device: held[0] for device, held in allocations.by_device(machine).items()}


def _may_stand_for(resource: str, foreign_id: str, machine: Machine) -> Iterable[str]:
    """The devices behind an ID that is no device's: a pool's, or another plugin's own spelling."""
    if resource.startswith(CLAIM_MARK):
        return _claimed(resource, foreign_id.lower(), machine)
    # Plugins that share a GPU add a suffix of their own to its UUID.
    if named := {device for part, device in machine.owners.items() if part in foreign_id}:
        return named
    if device := machine.find(candidate_of(foreign_id)):
        return [device.id]
    devices: list[str] = []
    if _GPU_RESOURCE.search(resource) and not pci_address(foreign_id):
        devices += (gpu.id for gpu in machine.gpus)
    if is_share_id(foreign_id) and not resource.startswith("nvidia.com/gpu"):
        devices += (nic.id for nic in machine.nics)
    return devices


def _claimed(driver: str, name: str, machine: Machine) -> Iterable[str]:
    """The devices behind a name that some DRA driver has given. Most names are DNS labels."""
    labels = {re.sub("[:.]", "-", part.lower()): device for part, device in machine.owners.items()}
    if named := {device for label, device in labels.items() if label in name}:
        return named
    # NVIDIA's driver numbers a GPU by its minor or by its index, depending on the release.
    if number := re.match(r"gpu-([0-9]{1,4})\b", name):
        named = {gpu.id for gpu in machine.gpus if int(number[1]) in (gpu.minor, gpu.index)}
    is_a_gpu = _GPU_RESOURCE.search(f"{driver} {name}")
    return named or [gpu.id for gpu in machine.gpus if is_a_gpu]
