"""The facts about a node that `doctor` gathers, which are all that its checks may look at."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv6Address
from typing import TypeVar

from devplugin.config import Config
from devplugin.frontends.nri import NriStatus
from devplugin.hardware.cuda import CudaStart
from devplugin.hardware.pci import PcieFunction
from devplugin.model import Distance, Gpu, Machine, Nic, NvmlState, Snapshot
from devplugin.resources import Resources
from devplugin.tools.doctor.report import Skip

T = TypeVar("T")
NICS_HANG = "hangs, so the NICs"
"""Part of discovery's warning that its list of NICs cannot be trusted."""


@dataclass(frozen=True, slots=True)
class UnknownFact:
    """Stands in for a fact that could not be gathered."""

    reason: str


DESCRIBED = UnknownFact("the machine is only described")
NO_KUBELET = UnknownFact("no kubelet")


def need(fact: T | UnknownFact) -> T:
    """Returns the fact, or skips the calling check if it is unknown."""
    if isinstance(fact, UnknownFact):
        raise Skip(fact.reason)
    return fact


@dataclass(frozen=True, kw_only=True, slots=True)
class PortDetail:
    """What sysfs says of an RDMA port, beyond what discovery reads."""

    counters: Mapping[str, int] = field(default_factory=dict)
    roce_v2_gids: tuple[IPv6Address, ...] | None = None
    """None unless it is a RoCE port with a GID table."""
    virtual: bool = False
    """It belongs to an SR-IOV virtual function."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Interface:
    """A network interface of the host."""

    name: str
    up: bool = True
    mtu: int = 0
    kind: str = ""
    """The kernel's DEVTYPE: `bond`, `vlan`, `vxlan`."""
    lower: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Addresses:
    """The host's IP addresses and default routes."""

    by_interface: Mapping[str, str]
    """One address of each that has any, in the order in which NCCL tries them."""
    default_routes: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True, slots=True)
class Memlock:
    """The limit on locked memory, which RDMA needs for all that it registers."""

    limit: int | None
    """In bytes; None is unlimited."""
    runtime: str | None = None
    """The container runtime whose limit it is. Otherwise it is this process's."""
    exempt: bool = False
    """This process has CAP_IPC_LOCK."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Kernel:
    """The kernel's release, its modules, and the devices and nodes that it shows."""

    release: str = ""
    in_vm: bool = False
    modules: frozenset[str] = frozenset()
    nvidia_version: str = ""
    nvidia_is_open: bool | None = None
    rdma_netns_shared: bool | None = None
    gpu_addresses: tuple[str, ...] = ()
    infiniband_addresses: tuple[str, ...] = ()
    dev_nodes: frozenset[str] = frozenset()
    """Under the device root: `gdrdrv`, and those in `infiniband/`."""
    char_links: Mapping[str, bool] = field(default_factory=dict)
    """For each of NVIDIA's character devices, whether `/dev/char` has its link."""


@dataclass(frozen=True, kw_only=True, slots=True)
class PluginFolder:
    """What the kubelet's device-plugins folder shows."""

    kubelet_listens: bool
    served: frozenset[str] = frozenset()
    """The resources for which devplugin has a live socket."""
    other_sockets: frozenset[str] = frozenset()
    registered: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The IDs of each resource in the kubelet's checkpoint."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Holders:
    """Which devices pods hold, by the allocation store and the kubelet's list."""

    error: str | None = None
    """Why the kubelet gave no list."""
    pods: int = 0
    devices: frozenset[str] = frozenset()
    """The IDs of the devices that pods hold, or may."""


@dataclass(frozen=True, kw_only=True, slots=True)
class CudaTrial:
    """An attempt to start CUDA."""

    tried: tuple[str, ...]
    """The IDs of the GPUs that CUDA was shown."""
    outcome: CudaStart


@dataclass(frozen=True, kw_only=True)
class Facts:
    """All that was gathered about the node. A check passes what may be unknown through `need`."""

    config: Config
    snapshot: Snapshot
    resources: Resources
    in_pod: bool
    nccl_env: Mapping[str, str]
    kernel: Kernel | UnknownFact
    memlock: Memlock | UnknownFact
    ports: Mapping[tuple[str, int], PortDetail] | UnknownFact
    """The RDMA ports, by NIC ID and port number."""
    pcie: Mapping[str, PcieFunction] | UnknownFact
    """By address: the devices, and the bridges above them."""
    interfaces: Mapping[str, Interface] | UnknownFact
    addresses: Addresses | UnknownFact
    """Unknown outside the host's network namespace."""
    plugin_folder: PluginFolder | UnknownFact
    holders: Holders | UnknownFact
    permissions: Mapping[tuple[str, str], bool] | UnknownFact
    """Whether the API server allows each resource and verb."""
    cuda: CudaTrial | UnknownFact
    nri: NriStatus | UnknownFact | None
    """As the running plugin tells it. None if there is none, or it does not use NRI."""

    @property
    def machine(self) -> Machine:
        return self.snapshot.machine

    @property
    def in_job(self) -> bool:
        """Whether we run in a pod other than the plugin's, which has only some of the devices."""
        return self.in_pod and self.holders == NO_KUBELET

    @property
    def nics_hang(self) -> bool:
        return any(NICS_HANG in text for text in self.snapshot.warnings)

    def nics(self) -> list[Nic]:
        """Lists the advertised NICs, as no other can fail a node. Skips the check if none are."""
        if self.nics_hang:
            raise Skip("reading the NICs hangs")
        if nics := [nic for nic in self.machine.nics if nic.id not in self.resources.left_out]:
            return nics
        raise Skip("the config offers no NIC" if self.machine.nics else "no RDMA devices")

    def gpus(self) -> tuple[Gpu, ...]:
        """Lists the GPUs. Skips the check if there are none."""
        if self.machine.gpus:
            return self.machine.gpus
        expected = isinstance(self.kernel, Kernel) and self.kernel.gpu_addresses
        stalled = self.snapshot.nvml is NvmlState.STALLED
        raise Skip("NVML lists no GPUs" if expected or stalled else "no NVIDIA GPUs")

    def near_nics(self, gpu: Gpu) -> list[Nic]:
        """Lists the advertised NICs with which NCCL gives this GPU GPUDirect RDMA over PCIe."""
        return [n for n in self.nics() if self.machine.distance(gpu.id, n.id) <= Distance.PXB]

    def rails(self) -> set[str]:
        """Returns the IDs of the advertised NICs that are near some GPU."""
        return {nic.id for gpu in self.machine.gpus for nic in self.near_nics(gpu)}
