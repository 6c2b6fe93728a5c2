"""One stage of each kind. A stage is a plain class; its options are its keyword arguments."""

from dataclasses import dataclass

from devplugin.strategy import Candidate, Gpu, NoFit, Placement, Request, SortKey


@dataclass(frozen=True)
class MinMemory:
    """A filter: only GPUs with at least this much memory."""

    gib: int

    def keep(self, candidate: Candidate, request: Request) -> bool:
        device = candidate.device
        return not isinstance(device, Gpu) or (device.memory_mib or 0) >= self.gib * 1024


@dataclass(frozen=True)
class NumaFirst:
    """A sorter: this NUMA node's devices before the others."""

    node: int = 0

    def key(self, candidate: Candidate, request: Request) -> SortKey:
        return candidate.device.numa_node != self.node


class OneNumaNode:
    """A binder: everything from the first NUMA node that has enough."""

    def bind(self, request: Request) -> Placement | NoFit:
        nodes = (c.device.numa_node for demand in request.demands for c in demand.candidates)
        for node in dict.fromkeys(nodes):
            grants = {}
            for demand in request.demands:
                usable = [c for c in demand.candidates if c.must_include]
                usable += [c for c in demand.candidates if c.device.numa_node == node]
                chosen = list(dict.fromkeys(usable))[: demand.span]
                if len(chosen) == demand.span and all(c.device.numa_node == node for c in chosen):
                    grants[demand.resource] = demand.deal(chosen)
            if len(grants) == len(request.demands):
                return Placement(grants=grants)
        return NoFit(reason="no NUMA node has enough free devices")
