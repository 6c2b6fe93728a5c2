"""What a set of GPUs and NICs gives its pod, and leaves for the next, measured on the links."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from devplugin.model.devices import Distance, Gpu, Nic
from devplugin.model.machine import Machine, numa_domain

_Reach = Sequence[Sequence[Distance]]
"""A row for each GPU, with its distance to each NIC."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Quality:
    """How good a set of GPUs and NICs is: the criteria of `topology`, most important first.

    *Near* is PXB or nearer. The fields with a default may be absent from an older plugin's status.
    """

    nvlink_pairs: int
    nvlinks: int
    link_layers: int
    off_rails: int = 0
    """The devices that are not on the rails that the pod names, if it names any."""
    same_pf_pairs: int = 0
    """Pairs of NICs that are functions of one PF, and so share its link."""
    gpudirect_pairs: int
    same_numa_pairs: int
    numa_nodes: int
    pcie_distance: int
    """Summed over the GPU pairs without NVLink."""
    evenly_near_nics: int = 0
    """The NICs that can be dealt to near GPUs, with no GPU getting more than its `even_share`."""
    near_nics: int = 0
    """The NICs that are near some GPU."""
    same_numa_nics: int = 0
    """The NICs at NODE or nearer to some GPU."""
    gpus_with_near_nic: int
    nic_distance: int
    """Summed from each GPU to its nearest NIC."""
    rate_gbps: float

    @classmethod
    def of(
        cls, machine: Machine, device_ids: Iterable[str], rails: Set[str] | None = None
    ) -> Quality:
        """Measures the devices with these IDs. `rails` has those of the rails that are wanted."""
        gpus, nics, reach = _devices(machine, device_ids)
        pairs = [(a.id, b.id) for a, b in itertools.combinations(gpus, 2)]
        links = [machine.nvlinks(*pair) for pair in pairs]
        to_nearest_nic = [min(row) for row in reach if row]
        to_nearest_gpu = [min(column) for column in zip(*reach, strict=True)]
        return cls(
            nvlink_pairs=sum(map(bool, links)),
            nvlinks=sum(links),
            link_layers=len({layer for nic in nics for layer in nic.link_layers}),
            off_rails=0 if rails is None else sum(d.id not in rails for d in (*gpus, *nics)),
            same_pf_pairs=sum(math.comb(n, 2) for n in Counter(nic.link for nic in nics).values()),
            gpudirect_pairs=_matching(reach, Distance.PXB),
            same_numa_pairs=_matching(reach, Distance.NODE),
            numa_nodes=len(set(map(numa_domain, gpus))),
            pcie_distance=sum(machine.distance(*p) for p in pairs if not machine.nvlinks(*p)),
            evenly_near_nics=_matching(reach, Distance.PXB, even_share(len(gpus), len(nics))),
            near_nics=sum(distance <= Distance.PXB for distance in to_nearest_gpu),
            same_numa_nics=sum(distance <= Distance.NODE for distance in to_nearest_gpu),
            gpus_with_near_nic=sum(distance <= Distance.PXB for distance in to_nearest_nic),
            nic_distance=sum(to_nearest_nic),
            rate_gbps=sum(nic.rate_gbps for nic in nics),
        )

    @property
    def rank(self) -> tuple[float, ...]:
        """The criteria as one sort key. Greater is better."""
        return (*self.locality, self.gpus_with_near_nic, -self.nic_distance, self.rate_gbps)

    @property
    def locality(self) -> tuple[float, ...]:
        """The leading part of `rank`, by which different nodes are compared."""
        return (
            self.nvlink_pairs,
            self.nvlinks,
            -self.link_layers,
            -self.off_rails,
            -self.same_pf_pairs,
            self.gpudirect_pairs,
            self.same_numa_pairs,
            -self.numa_nodes,
            -self.pcie_distance,
            self.evenly_near_nics,
            self.near_nics,
            self.same_numa_nics,
        )


def even_share(gpus: int, nics: int) -> int:
    """The most NICs that one GPU gets when they are dealt evenly."""
    return math.ceil(nics / gpus) if gpus else 0


def matched_nics(machine: Machine, device_ids: Iterable[str], share: int) -> int:
    """How many of the NICs can be dealt to near GPUs, at most `share` to each."""
    _, _, reach = _devices(machine, device_ids)
    return _matching(reach, Distance.PXB, share)


def leftovers(machine: Machine, device_ids: Iterable[str]) -> tuple[int, ...]:
    """How well a set of idle devices would serve later pods. Greater is better."""
    left = set(device_ids)
    quality, (gpus, _, reach) = Quality.of(machine, left), _devices(machine, left)
    near_pairs = sum(distance <= Distance.PXB for row in reach for distance in row)
    closeness = sum(
        Distance.SYS - machine.distance(a.id, b.id) + (numa_domain(a) == numa_domain(b))
        for a, b in itertools.combinations(gpus, 2)
    )
    return (
        *(quality.nvlink_pairs, quality.nvlinks),
        *(quality.gpudirect_pairs, quality.same_numa_pairs),
        *(near_pairs, closeness, -quality.same_pf_pairs),
    )


def _devices(machine: Machine, device_ids: Iterable[str]) -> tuple[list[Gpu], list[Nic], _Reach]:
    devices = [machine.devices[device] for device in device_ids]
    gpus = [device for device in devices if isinstance(device, Gpu)]
    nics = [device for device in devices if isinstance(device, Nic)]
    return gpus, nics, [[machine.distance(gpu.id, nic.id) for nic in nics] for gpu in gpus]


def _matching(reach: _Reach, limit: Distance, share: int = 1) -> int:
    """The most NICs that can be matched to GPUs within `limit`, up to `share` to each GPU."""
    near = [[nic for nic, distance in enumerate(row) if distance <= limit] for row in reach]
    partner: dict[int, int] = {}

    def augment(gpu: int, asked: set[int]) -> bool:
        """Finds the GPU one more NIC: a spare one, or one whose partner can find another."""
        asked.add(gpu)
        for nic in sorted(near[gpu], key=partner.__contains__):
            if nic not in partner or (partner[nic] not in asked and augment(partner[nic], asked)):
                partner[nic] = gpu
                return True
        return False

    turns = [gpu for gpu, nics in enumerate(near) for _ in range(min(share, len(nics)))]
    return sum(augment(gpu, set()) for gpu in turns)
