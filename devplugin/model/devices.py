"""GPUs and NICs. What a source does not say stays None or empty; nothing is guessed."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class LinkLayer(StrEnum):
    INFINIBAND = "infiniband"
    ETHERNET = "ethernet"


@dataclass(frozen=True, kw_only=True, slots=True)
class Device:
    id: str
    """What the kubelet knows it by: `GPU-<uuid>`, a NIC's PCI address, or else its name."""
    name: str
    """What people know it by: `GPU0`, `mlx5_0`."""
    pci_address: str | None = None
    """As sysfs spells it: `0000:1b:00.0`."""
    pci_bridges: tuple[str, ...] = ()
    """The way down to it: the host bridge (`pci0000:16`), then each PCI bridge's address."""
    numa_node: int | None = None
    """The node of its nearest CPUs; never negative, and never a GPU's own memory node."""

    def __str__(self) -> str:
        return self.name if self.name == self.id else f"{self.name} ({self.id})"


@dataclass(frozen=True, kw_only=True, slots=True)
class MigInstance:
    id: str
    """`MIG-<uuid>`."""
    index: int
    """NVML's index of it within its GPU."""
    profile: str
    """As `nvidia-smi` spells it: `1g.10gb`, `1g.10gb+me`, `1c.2g.20gb`."""
    capabilities: tuple[str, ...] = ()
    """The nodes that open it, under `/dev`: `nvidia-caps/nvidia-cap21`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Gpu(Device):
    index: int
    """NVML's index, which can change from boot to boot."""
    minor: int | None = None
    """The N of `/dev/nvidiaN`."""
    product: str | None = None
    memory_mib: int | None = None
    cpu_affinity: str | None = None
    """Its nearest CPUs, such as `0-47,96-143`. Stands in for an unknown NUMA node."""
    mig: tuple[MigInstance, ...] | None = None
    """Its instances, by index. None unless it is in MIG mode."""
    clique: str | None = None
    """`<cluster UUID>.<clique ID>`: equal for GPUs that NVLink joins, across nodes too."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Port:
    number: int
    state: str = "ACTIVE"
    physical_state: str = "LinkUp"
    link_layer: LinkLayer | None = None
    rate_gbps: float = 0

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


@dataclass(frozen=True, kw_only=True, slots=True)
class DmaFunction:
    """A second PCI function through which a NIC reaches GPU memory: NVIDIA's Data Direct.

    The fields are those of a `Device`.
    """

    pci_address: str
    pci_bridges: tuple[str, ...] = ()
    numa_node: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Nic(Device):
    """An RDMA device."""

    ports: tuple[Port, ...] = ()
    netdevs: tuple[str, ...] = ()
    vendor: str | None = None
    """The PCI vendor ID in four lower-case hex digits: `15b3`."""
    model: str | None = None
    """The PCI device ID, spelled like the vendor's."""
    driver: str | None = None
    uverbs: str | None = None
    """Its node under `/dev/infiniband`: `uverbs3`."""
    umad: tuple[str, ...] = ()
    issm: tuple[str, ...] = ()
    physical_function: str | None = None
    """If it is an SR-IOV virtual function (VF), the PCI address of the PF whose link it shares."""
    dma_function: DmaFunction | None = None
    """If it has one, its distances are measured from there."""

    @property
    def link(self) -> str:
        """Equal for a PF and its VFs, which send over the same cable."""
        return self.physical_function or self.pci_address or self.id

    @property
    def link_layers(self) -> frozenset[LinkLayer]:
        return frozenset(port.link_layer for port in self.ports if port.link_layer)

    @property
    def rate_gbps(self) -> float:
        """What its active ports carry together."""
        return sum(port.rate_gbps for port in self.ports if port.active)


def count_links(devices: Iterable[Device]) -> int:
    """The NICs among `devices`, with a PF and its VFs counted as one."""
    return len({device.link for device in devices if isinstance(device, Nic)})
