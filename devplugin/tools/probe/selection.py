"""Finds the devices that the probe may use: this pod's own, or else those that no pod holds."""

import contextlib
import fcntl
import os
from collections.abc import Mapping
from pathlib import Path

from devplugin.hardware.pci import physical_function
from devplugin.hardware.rdma import node_exists
from devplugin.model import InputError, Machine, Nic
from devplugin.model.devices import pci_address
from devplugin.node.allocations import Allocation, Allocations
from devplugin.tools.probe.results import Obstacle

_LIST_SECONDS = 10
_ANYWAY = "give --include-held to measure anyway"


def granted(machine: Machine, env: Mapping[str, str], dev: Path, kubelet: bool) -> set[str] | None:
    """Returns the IDs of this pod's own devices; None on a host, or in a pod that has none."""
    visible = env.get("NVIDIA_VISIBLE_DEVICES", "")
    nic_names = env.get("DEVPLUGIN_RDMA_DEVICES", "").split(",")
    nics = {nic.id for nic in machine.nics if nic.name in nic_names}
    gpus = {gpu.id for gpu in machine.gpus if gpu.id in visible.split(",")}
    # A privileged container has the host's nodes, /dev/kmsg among them. Any other has its grant.
    confined = "KUBERNETES_SERVICE_HOST" in env and not os.access(dev / "kmsg", os.F_OK)
    if confined and (nics or gpus or not kubelet):
        nics = nics or {n.id for n in machine.nics if n.uverbs and node_exists(dev, n.uverbs)}
        if visible != "all":
            gpus = gpus or {gpu.id for gpu in machine.gpus}
    return (nics | gpus) or None


def has_kubelet(kubelet_dir: Path) -> bool:
    """Whether a kubelet uses this folder. A stopped one counts, since its pods run on."""
    try:
        return any((kubelet_dir / name).exists() for name in ("pod-resources", "device-plugins"))
    except OSError:  # it is there, but not for this user
        return True


def refuse_a_kubelet_elsewhere(kubelet_dir: Path, proc: Path) -> None:
    """Raises InputError if a kubelet runs, whose pods we then know nothing of."""
    from devplugin.kube.podresources import kubelet_runs

    if kubelet_runs(proc):
        raise InputError(
            f"{kubelet_dir}: a kubelet runs, but not in this folder; "
            f"correct --kubelet-dir, or {_ANYWAY}"
        )


async def held(
    machine: Machine, kubelet_dir: Path, state_dir: Path, sysfs: Path
) -> dict[str, Obstacle]:
    """Says why each device that a pod holds, or shares a wire with, must be left alone."""
    from devplugin.kube.podresources import Unavailable  # gRPC is slow to import
    from devplugin.node.holders import possibly_held, read_allocations
    from devplugin.node.timeouts import NodeTimeouts

    try:
        allocations, _ = await read_allocations(
            kubelet_dir, state_dir, NodeTimeouts(slow_list_seconds=_LIST_SECONDS)
        )
    except Unavailable as error:
        raise InputError(
            f"{kubelet_dir}: the kubelet does not say which devices pods hold ({error.cause}); "
            f"run as root, correct --kubelet-dir, or {_ANYWAY}"
        ) from None
    found = with_whole_wires(possibly_held(allocations, machine), allocations, machine, sysfs)
    cure = f"Wait for the pod to end, or {_ANYWAY}."
    return {
        device: Obstacle(
            f"held by {record.pod or 'a pod'} as {record.resource[:200]}", cure, skipped=True
        )
        for device, record in found.items()
    }


def with_whole_wires(
    found: Mapping[str, Allocation], allocations: Allocations, machine: Machine, sysfs: Path
) -> dict[str, Allocation]:
    """Adds the NICs that share a wire with a held function: its PF, and that one's other VFs.

    A VF that has moved into its pod's namespace is no longer among the machine's NICs.
    """
    functions = {
        each: record
        for record in allocations.records
        for each in record.candidates
        if pci_address(each)
    }
    functions.update(found)
    wires = {_physical(function, sysfs): record for function, record in functions.items()}
    beside = {n.id: wires[wire] for n in machine.nics if (wire := _physical(n.id, sysfs)) in wires}
    return {**beside, **found}


def _physical(function: str, sysfs: Path) -> str:
    return physical_function(sysfs / "bus/pci/devices" / function) or function


def lock(nic: Nic, sysfs: Path, stack: contextlib.ExitStack) -> Obstacle | None:
    """Keeps two probes on one host off one NIC. Locking its folder in sysfs writes nothing."""
    try:
        descriptor = os.open(sysfs / "class/infiniband" / nic.name, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return Obstacle("another probe is using it", "Wait for that one to end.", skipped=True)
    except OSError:
        pass  # it has gone, which the measurement will report
    return None
