"""What a set of GPUs and NICs gives its pod, measured directly on the links."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from devplugin.model.devices import Gpu, Nic
from devplugin.model.machine import Machine, numa_domain
from devplugin.model.pci import Distance


@dataclass(frozen=True, kw_only=True, slots=True)
class Quality:
    """The fields are in the order in which `topology` compares them."""

    nvlink_pairs: int
    nvlinks: int
    link_layers: int
    gpudirect_pairs: int
    same_numa_pairs: int
    numa_nodes: int
    pcie_distance: int
    """Summed over the GPU pairs without NVLink."""
    gpus_with_near_nic: int
    nic_distance: int
    """Summed from each GPU to its nearest NIC."""
    rate_gbps: float

    @classmethod
    def of(cls, machine: Machine, device_ids: Iterable[str]) -> Quality:
        devices = [machine.devices[device] for device in device_ids]
        gpus = [device for device in devices if isinstance(device, Gpu)]
        nics = [device for device in devices if isinstance(device, Nic)]
        pairs = [(a.id, b.id) for a, b in itertools.combinations(gpus, 2)]
        links = [machine.nvlinks(*pair) for pair in pairs]
        reach = [[machine.distance(gpu.id, nic.id) for nic in nics] for gpu in gpus]
        nearest = [min(row) for row in reach if row]
        return cls(
            nvlink_pairs=sum(map(bool, links)),
            nvlinks=sum(links),
            link_layers=len({layer for nic in nics for layer in nic.link_layers}),
            gpudirect_pairs=_matching(reach, Distance.PXB),
            same_numa_pairs=_matching(reach, Distance.NODE),
            numa_nodes=len(set(map(numa_domain, gpus))),
            pcie_distance=sum(machine.distance(*p) for p in pairs if not machine.nvlinks(*p)),
            gpus_with_near_nic=sum(distance <= Distance.PXB for distance in nearest),
            nic_distance=sum(nearest),
            rate_gbps=sum(nic.rate_gbps for nic in nics),
        )

    @property
    def rank(self) -> tuple[float, ...]:
        """Greater is better."""
        return (*self.locality, self.gpus_with_near_nic, -self.nic_distance, self.rate_gbps)

    @property
    def locality(self) -> tuple[float, ...]:
        """The leading part of `rank`."""
        return (
            self.nvlink_pairs,
            self.nvlinks,
            -self.link_layers,
            self.gpudirect_pairs,
            self.same_numa_pairs,
            -self.numa_nodes,
            -self.pcie_distance,
        )


def _matching(reach: Sequence[Sequence[Distance]], limit: Distance) -> int:
    """The size of the largest one-to-one matching of rows to columns within `limit`."""
    near = [[nic for nic, distance in enumerate(row) if distance <= limit] for row in reach]
    partner: dict[int, int] = {}

    def augment(gpu: int, seen: set[int]) -> bool:
        for nic in sorted(near[gpu], key=partner.__contains__):
            if nic not in seen:
                seen.add(nic)
                if nic not in partner or augment(partner[nic], seen):
                    partner[nic] = gpu
                    return True
        return False

    return sum(augment(gpu, set()) for gpu in range(len(near)))


def leftovers(machine: Machine, device_ids: Iterable[str]) -> tuple[int, ...]:
    """How well a set of idle devices would serve later pods. Greater is better."""
    left = set(device_ids)
    quality, gpus = Quality.of(machine, left), [gpu for gpu in machine.gpus if gpu.id in left]
    closeness = sum(
        Distance.SYS - machine.distance(a.id, b.id) + (numa_domain(a) == numa_domain(b))
        for a, b in itertools.combinations(gpus, 2)
    )
    matched = quality.gpudirect_pairs, quality.same_numa_pairs
    return quality.nvlink_pairs, quality.nvlinks, *matched, closeness
