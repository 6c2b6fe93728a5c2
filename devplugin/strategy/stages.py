"""The built-in filters and sorters. One that is about NICs lets GPUs be, and the reverse."""

from dataclasses import dataclass

from devplugin.model import Candidate, Distance, Gpu, LinkLayer, Nic, Request
from devplugin.model.devices import name_order
from devplugin.strategy.pipeline import SortKey


@dataclass(frozen=True)
class OnLinkLayer:
    """Keeps the NICs that have a port on this link layer."""

    layer: LinkLayer

    def keep(self, candidate: Candidate, request: Request) -> bool:
        return not isinstance(candidate.device, Nic) or self.layer in candidate.device.link_layers


@dataclass(frozen=True)
class MinRate:
    """Keeps the NICs whose active ports carry at least this much together."""

    gbps: float

    def keep(self, candidate: Candidate, request: Request) -> bool:
        return not isinstance(candidate.device, Nic) or candidate.device.rate_gbps >= self.gbps


@dataclass(frozen=True)
class OnNumaNodes:
    """Keeps the devices on these NUMA nodes."""

    nodes: tuple[int, ...]

    def keep(self, candidate: Candidate, request: Request) -> bool:
        return candidate.device.numa_node in self.nodes


@dataclass(frozen=True)
class HasNearNic:
    """Keeps the GPUs that have a free NIC at PXB or nearer."""

    def keep(self, candidate: Candidate, request: Request) -> bool:
        if not isinstance(candidate.device, Gpu):
            return True
        offered = {c.device.id for demand in request.demands for c in demand.candidates}
        return any(
            request.machine.distance(candidate.device.id, nic.id) <= Distance.PXB
            for nic in request.machine.nics
            if nic.id in request.idle or nic.id in offered
        )


@dataclass(frozen=True)
class OnRails:
    """Keeps the devices on the pod's rails, if it names any."""

    def keep(self, candidate: Candidate, request: Request) -> bool:
        return not request.rails or candidate.device.id in request.rails


@dataclass(frozen=True)
class HasRoom:
    """Keeps the candidates that can meet an undivided demand alone."""

    def keep(self, candidate: Candidate, request: Request) -> bool:
        return all(
            candidate.free >= demand.units
            for demand in request.demands
            if demand.undivided and candidate in demand.candidates
        )


@dataclass(frozen=True)
class LeastUsed:
    """Puts first the shared device with the greatest part free."""

    def key(self, candidate: Candidate, request: Request) -> SortKey:
        return 1 - candidate.free / candidate.total


@dataclass(frozen=True)
class Tightest:
    """Puts first the shared device with the fewest units free."""

    def key(self, candidate: Candidate, request: Request) -> SortKey:
        return candidate.free


@dataclass(frozen=True)
class ByIndex:
    """Orders GPUs by NVML's index, and NICs by name."""

    reverse: bool = False

    def key(self, candidate: Candidate, request: Request) -> SortKey:
        device = candidate.device
        if isinstance(device, Gpu):
            index = device.index
        else:
            index = sum(name_order(nic) < name_order(device) for nic in request.machine.nics)
        return -index if self.reverse else index


@dataclass(frozen=True)
class Fastest:
    """Puts the fastest NICs first."""

    def key(self, candidate: Candidate, request: Request) -> SortKey:
        return -candidate.device.rate_gbps if isinstance(candidate.device, Nic) else 0
