"""The built-in filters and sorters. One that is about NICs lets GPUs be, and the reverse."""

from dataclasses import dataclass

from devplugin.model import Candidate, Distance, Gpu, LinkLayer, Nic, Request
from devplugin.model.pci import name_order
from devplugin.strategy.protocols import SortKey


@dataclass(frozen=True)
class OnLinkLayer:
    layer: LinkLayer

    def keep(self, candidate: Candidate, request: Request) -> bool:
        return not isinstance(candidate.device, Nic) or self.layer in candidate.device.link_layers


@dataclass(frozen=True)
class MinRate:
    gbps: float

    def keep(self, candidate: Candidate, request: Request) -> bool:
        return not isinstance(candidate.device, Nic) or candidate.device.rate_gbps >= self.gbps


@dataclass(frozen=True)
class OnNumaNodes:
    nodes: tuple[int, ...]

    def keep(self, candidate: Candidate, request: Request) -> bool:
        return candidate.device.numa_node in self.nodes


@dataclass(frozen=True)
class HasNearNic:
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
class HasRoom:
    def keep(self, candidate: Candidate, request: Request) -> bool:
        return all(
            candidate.free >= demand.units
            for demand in request.demands
            if demand.undivided and candidate in demand.candidates
        )


@dataclass(frozen=True)
class LeastUsed:
    def key(self, candidate: Candidate, request: Request) -> SortKey:
        return 1 - candidate.free / candidate.total


@dataclass(frozen=True)
class Tightest:
    def key(self, candidate: Candidate, request: Request) -> SortKey:
        return candidate.free


@dataclass(frozen=True)
class ByIndex:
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
    def key(self, candidate: Candidate, request: Request) -> SortKey:
        return -candidate.device.rate_gbps if isinstance(candidate.device, Nic) else 0
