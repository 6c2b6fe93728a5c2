"""What the hardware says at one moment, and the verdict that `health` gives on a device."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field

from devplugin.model.devices import Device, Gpu
from devplugin.model.machine import Machine
from devplugin.model.numa import parse_cpu_list

UnixTime = Annotated[float, Meta(ge=0, lt=1 << 36)]
"""When decoded, it is one that a date can show and the node's report can carry."""

CONTROL_NODES = "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"
IMEX_CHANNEL = "nvidia-caps-imex-channels/channel0"
# The two reasons for which a device is out of service with nothing wrong with it.
CORDONED, HELD_ELSEWHERE = "cordoned", "held_elsewhere"


class RecoveryAction(StrEnum):
    """What NVIDIA's driver says that a GPU needs."""

    NONE = "none"
    RESET = "reset"
    REBOOT = "reboot"
    DRAIN_P2P = "drain_p2p"
    DRAIN_AND_RESET = "drain_and_reset"


class Vitals(Struct, frozen=True, kw_only=True):
    """One GPU's polled state. None is what this GPU or driver does not tell."""

    lost: bool = False
    error: str | None = None
    """Why it could not be polled: a call failed, or hangs. The other fields are then stale."""
    uncorrected_ecc: int | None = None
    """Since the last reset or driver load."""
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    recovery_action: RecoveryAction | None = None
    fabric_ready: bool | None = None
    fabric_health: int = 0
    """NVML's health mask, once the GPU is on its fabric. `health` decodes it."""
    nvlinks: int = 0
    """Active."""
    most_nvlinks: int = 0
    """The most that it has been seen with."""


class Xid(Struct, frozen=True, kw_only=True):
    """One error event from NVIDIA's driver."""

    serial: int
    """Rises with each event in the life of this process, so that each is judged once."""
    gpu: str
    """The GPU's ID."""
    number: int


class Absence(StrEnum):
    """The way in which a device that was here is not."""

    HIDDEN = "hidden"  # its PCI function and driver are there: it may be in a pod's namespace
    MISSING = "missing"


class NvmlState(StrEnum):
    """Whether NVML answers."""

    RUNNING = "running"
    UNAVAILABLE = "unavailable"  # no driver, or not yet
    STALLED = "stalled"  # every call hangs, so what is said of the GPUs is from before
    RELEASED = "released"  # by the operator; likewise


class Snapshot(Struct, frozen=True, kw_only=True):
    """The machine and its readings at one moment."""

    machine: Machine
    """With the absent devices, as they last were."""
    described: bool = False
    """It comes from a description, so its device nodes do not exist on this host."""
    remembered: bool = False
    """It is from before a restart, and stands in until the hardware has been read again."""
    rdma_cm: bool = False
    """Whether `/dev/infiniband/rdma_cm` exists."""
    nvidia_nodes: frozenset[str] = frozenset()
    """Those of `CONTROL_NODES` and `IMEX_CHANNEL` that exist under `/dev`."""
    warnings: tuple[str, ...] = ()
    """What could not be read, or had to be assumed; a sentence each."""
    vitals: Mapping[str, Vitals] = field(default_factory=dict)
    """By GPU ID."""
    xids: tuple[Xid, ...] = ()
    """The latest few hundred at most, oldest first."""
    absent: Mapping[str, Absence] = field(default_factory=dict)
    """Devices that were here before, by ID."""
    nvml: NvmlState = NvmlState.UNAVAILABLE
    gpus_on_bus: bool = False
    """Whether the PCI bus has GPUs that NVML should list, or cannot be read to tell."""
    blind_to_gpus: str | None = None
    """Why the GPUs cannot be watched, once that has outlasted its grace."""
    blind_to_nics: str | None = None
    """The same of the NICs."""
    node_cpus: Mapping[int, frozenset[int]] = field(default_factory=dict)
    """This host's CPUs, by NUMA node."""

    def cpus_near(self, gpus: Iterable[Device]) -> frozenset[int]:
        """The CPUs of these GPUs' NUMA nodes. Empty unless they are known for every one."""
        found = []
        for gpu in gpus:
            of_node = None if gpu.numa_node is None else self.node_cpus.get(gpu.numa_node)
            own = parse_cpu_list(gpu.cpu_affinity or "") if isinstance(gpu, Gpu) else None
            # A description is believed first. Otherwise a cloud's XML may have corrected the node.
            found.append((own or of_node) if self.described else (of_node or own))
        return frozenset[int]().union(*filter(None, found)) if all(found) else frozenset()


class Condition(Struct, frozen=True, kw_only=True):
    """Something that is wrong with a device. A device with nothing wrong has no condition."""

    healthy: bool
    """True if it is only degraded, and is still given to pods."""
    reason: str
    """One of a few stable words, fit for a metric label: `xid`, `link_down`."""
    detail: str
    """For people: what was seen, and what will bring it back."""
    since: UnixTime
    """Unix time."""

    @property
    def is_fault(self) -> bool:
        """Whether the device has failed: it is not just degraded, cordoned or changing mode."""
        return not self.healthy and self.reason not in (CORDONED, HELD_ELSEWHERE)
