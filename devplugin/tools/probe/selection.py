"""Which devices are ours to load: those granted to this pod, or else those that no pod holds."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from devplugin.hardware.rdma import node_exists, physical_function
from devplugin.model import InputError, Listing, Machine, Nic
from devplugin.model.pci import pci_address
from devplugin.node.conflicts import holders
from devplugin.node.grants import read_ledger
from devplugin.node.ledger import Claim
from devplugin.tools.probe.results import Obstacle

_LIST_SECONDS = 10
_ANYWAY = "give --include-held to measure anyway"


def granted(machine: Machine, env: Mapping[str, str], dev: Path, kubelet: bool) -> set[str] | None:
    """The IDs of this pod's own devices. None on a host, and in a pod that has none."""
    visible = env.get("NVIDIA_VISIBLE_DEVICES", "")
    nics = {
        n.id for n in machine.nics if n.name in env.get("DEVPLUGIN_RDMA_DEVICES", "").split(",")
    }
    gpus = {gpu.id for gpu in machine.gpus if gpu.id in visible.split(",")}
    # A privileged container has the host's nodes, /dev/kmsg among them. Any other has its grant.
    confined = "KUBERNETES_SERVICE_HOST" in env and not os.access(dev / "kmsg", os.F_OK)
    if confined and (nics or gpus or not kubelet):
        nics = nics or {n.id for n in machine.nics if n.uverbs and node_exists(dev, n.uverbs)}
        if visible != "all":
            gpus = gpus or {gpu.id for gpu in machine.gpus}
    return nics | gpus or None


def has_kubelet(kubelet_dir: Path) -> bool:
    """Even one that is stopped, and has no socket: its pods run on."""
    try:
        return any((kubelet_dir / name).exists() for name in ("pod-resources", "device-plugins"))
    except OSError:  # it is there, but not for this user
        return True


def refuse_a_kubelet_elsewhere(kubelet_dir: Path, proc: Path) -> None:
    from devplugin.kube.process import kubelet_runs

    if kubelet_runs(proc):
        raise InputError(
            f"{kubelet_dir}: a kubelet runs, but not in this folder; "
            f"correct --kubelet-dir, or {_ANYWAY}"
        )


async def held(
    machine: Machine, kubelet_dir: Path, state_dir: Path, sysfs: Path
) -> dict[str, Obstacle]:
    from devplugin.kube.podresources import PodResources, Unavailable  # gRPC is slow to import

    async with contextlib.AsyncExitStack() as stack:
        pod_resources = PodResources(kubelet_dir)
        stack.push_async_callback(pod_resources.close)
        try:
            listing = await pod_resources.list(_LIST_SECONDS)
        except Unavailable as error:
            raise InputError(
                f"{kubelet_dir}: the kubelet does not say which devices pods hold ({error.cause}); "
                f"run as root, correct --kubelet-dir, or {_ANYWAY}"
            ) from None
    cure = f"Wait for the pod to end, or {_ANYWAY}."
    return {
        device: Obstacle(f"held by {claim.pod} as {claim.resource[:200]}", cure, skipped=True)
        for device, claim in holders_of(listing, machine, state_dir, sysfs).items()
    }


def holders_of(
    listing: Listing, machine: Machine, state_dir: Path, sysfs: Path
) -> dict[str, Claim]:
    """One for each held device, by its ID."""
    claims = list(read_ledger(state_dir).claims_in(listing))
    found = {device: theirs[0] for device, theirs in holders(claims, machine).items()}
    for claim in claims:
        if claim.candidate not in machine.owners and not claim.companions:
            found = dict.fromkeys(_may_stand_for(claim, machine), claim) | found
    # A virtual function shares its wire with its physical function, and with that one's others.
    functions = {claim.candidate: claim for claim in claims if pci_address(claim.candidate)} | found
    wires = {_physical(function, sysfs): claim for function, claim in functions.items()}
    beside = {n.id: wires[wire] for n in machine.nics if (wire := _physical(n.id, sysfs)) in wires}
    return beside | found


def _physical(function: str, sysfs: Path) -> str:
    return physical_function(sysfs / "bus/pci/devices" / function) or function


def _may_stand_for(claim: Claim, machine: Machine) -> Iterable[str]:
    """For an ID that is no device's: a pool's, or another plugin's own spelling."""
    if named := [gpu.id for gpu in machine.gpus if gpu.id in claim.id]:
        return named
    if claim.resource.startswith("nvidia.com/") and re.search("gpu|mig", claim.resource):
        return [gpu.id for gpu in machine.gpus]
    if claim.id.isdecimal():
        return [nic.id for nic in machine.nics]
    return [device.id] if (device := machine.find(claim.candidate)) else []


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
