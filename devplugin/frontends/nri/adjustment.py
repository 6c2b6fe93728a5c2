"""What a container gets as it is created. In any doubt it is left as it is.

The runtime fails a container if two plugins set the same thing, and the container crash-loops on a
limit that the runtime may not set, or on a CPU that it may not use.
"""

import math
from collections.abc import Set

from devplugin.config import Nri
from devplugin.edits.nri import GPUS, NICS, granted
from devplugin.frontends.nri import nri_pb2 as pb
from devplugin.model import Snapshot
from devplugin.model.numa import cpu_list

UNLIMITED = 2**64 - 1
_MEMLOCK = "RLIMIT_MEMLOCK"
_SHARES_PER_CPU, _SHARES_WITHOUT_REQUEST = 1024, 2
_OPT_OUT = "devplugin/cpus"
_SEEN = "devplugin/nri:seen"
"""We put this annotation on each container with a grant. No pod can, for it has a colon.

The runtime shows each plugin what those before it have done, so of two instances that overlap in an
upgrade, the second finds it and does nothing.
"""


def wanted_memlock(settings: Nri) -> int:
    """The limit that the config asks for, in bytes."""
    return settings.memlock_mib << 20 if settings.memlock_mib else UNLIMITED


def preset_memlock(container: pb.Container) -> int | None:
    """The limit that a container with a NIC has from elsewhere. It may be another plugin's."""
    limits = (limit.soft for limit in container.rlimits if limit.type == _MEMLOCK)
    return next(limits, None) if granted(container.annotations, NICS) else None


def adjustment(
    pod: pb.PodSandbox,
    container: pb.Container,
    settings: Nri,
    snapshot: Snapshot,
    memlock: int,
    usable_cpus: Set[int],
) -> pb.ContainerAdjustment | None:
    """None for a container that has no grant of ours, or that an instance has already seen."""
    gpus, nics = (granted(container.annotations, kind) for kind in (GPUS, NICS))
    if _SEEN in container.annotations or not (gpus or nics):
        return None
    made = pb.ContainerAdjustment(annotations={_SEEN: "true"})
    if nics and preset_memlock(container) is None:
        made.rlimits.add(type=_MEMLOCK, hard=memlock, soft=memlock)

    wants_near = pod.annotations.get(_OPT_OUT, "near").strip().lower() == "near"
    cpu, devices = container.linux.resources.cpu, snapshot.machine.devices
    if settings.cpus == "near" and wants_near and not cpu.cpus and gpus <= devices.keys():
        near = snapshot.cpus_near(devices[gpu] for gpu in gpus)
        shares = cpu.shares.value
        if shares <= _SHARES_WITHOUT_REQUEST:  # its pod may have made one for all its containers
            shares = pod.linux.pod_resources.cpu.shares.value
        # A few may be offline or reserved. If most are, it is more likely we who are confined.
        fewest = max(1, math.ceil(shares / _SHARES_PER_CPU), len(near) / 2)
        if len(cpus := near & usable_cpus) >= fewest:
            made.linux.resources.cpu.cpus = cpu_list(cpus)
    return made


def described(made: pb.ContainerAdjustment) -> str:
    """Names what an adjustment changes. Empty if it only marks the container as seen."""
    cpus = made.linux.resources.cpu.cpus
    parts = [f"{size(limit.soft)} locked memory" for limit in made.rlimits]
    return " and ".join([*parts, f"the CPUs {cpus}"] if cpus else parts)


def size(limit: int) -> str:
    if limit == UNLIMITED:
        return "unlimited"
    return f"{limit >> 10} KiB of" if limit % (1 << 20) else f"{limit >> 20} MiB of"
