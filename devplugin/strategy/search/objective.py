"""An objective: ranked criteria, packed into one integer, as a sum over groups and devices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from devplugin.model import Device, Machine
from devplugin.model.machine import components

_CRITERION_BITS = 28
_PAIR = 1 << 24  # one more joined pair beats any number of links


class Scale:
    """The unit of each criterion: so large that no sum of later criteria reaches it.

    From the top: the devices on the pod's rails; the criteria about the pod; the shared devices'
    places in the sorters' order, summed; the criteria about leftovers; the sorters' order, with one
    bit for each candidate, the first highest. So no two sets tie, and a score's lowest `width` bits
    name its set.
    """

    def __init__(self, width: int, *, pod: int, leftovers: int) -> None:
        def units(count: int, lowest: int) -> list[int]:
            return [lowest << _CRITERION_BITS * n for n in reversed(range(count))]

        self.width = width
        self.leftovers = units(leftovers, 1 << width)
        self.shared_order = 1 << (width + _CRITERION_BITS * leftovers)
        self.pod = units(pod, self.shared_order << width)
        self.on_rails = self.shared_order << width + _CRITERION_BITS * pod
        self.floor = -(self.on_rails << _CRITERION_BITS)
        """Below every score."""


class Tally(NamedTuple):
    """What a placement does to one group."""

    gpus: int
    nics: int
    gpus_left: int
    """Idle, and not taken."""
    nics_left: int
    unlinked_pairs: int
    """Pairs of the GPUs taken that NVLink does not join."""
    share: int
    """The whole placement's NICs for each GPU, rounded up."""


class Term(NamedTuple):
    """One part of the score: a value that depends only on the tally of these devices."""

    members: frozenset[str]
    value: Callable[[Tally], int]


@dataclass(eq=False)
class Group:
    """A node of the tree. Sets of devices are bit masks here, in the machine's order."""

    devices: int
    children: list[Group] = field(default_factory=list)
    terms: list[Callable[[Tally], int]] = field(default_factory=list)
    gpu_terms: list[Callable[[Tally], int]] = field(default_factory=list)
    """Terms over just its GPUs."""

    def __post_init__(self) -> None:
        self.value = lru_cache(maxsize=2048)(self._value)

    def _value(
        self, gpus: int, nics: int, gpus_left: int, nics_left: int, unlinked: int, share: int
    ) -> int:
        whole = Tally(gpus, nics, gpus_left, nics_left, unlinked, share)
        gpus_only = Tally(gpus, 0, gpus_left, 0, unlinked, share)
        return sum(t(whole) for t in self.terms) + sum(t(gpus_only) for t in self.gpu_terms)


class Fabric(Struct, frozen=True):
    """The machine's NVLinks, with the GPUs sorted into classes of interchangeable ones."""

    class_of: dict[int, int]
    """By device bit. Two GPUs of a class have the same links to every other GPU."""
    island_of: list[int]
    """By class."""
    weights: list[list[int]]
    """What one pair of GPUs from two classes is worth; 0 if NVLink does not join them."""

    @classmethod
    def of(cls, machine: Machine) -> Fabric:
        ids, links = [gpu.id for gpu in machine.gpus], machine.nvlinks

        def weight(one: frozenset[str], other: frozenset[str]) -> int:
            count = links(min(one), max(other))
            return count + _PAIR if count else 0

        classes = components(
            ids, lambda a, b: all(links(a, c) == links(b, c) for c in ids if c not in (a, b))
        )
        islands = components(ids, lambda a, b: links(a, b) > 0)
        return cls(
            class_of={1 << ids.index(gpu): n for n, twins in enumerate(classes) for gpu in twins},
            island_of=[next(n for n, i in enumerate(islands) if i & twins) for twins in classes],
            weights=[[weight(one, other) for other in classes] for one in classes],
        )

    @classmethod
    def none(cls, machine: Machine) -> Fabric:
        """A fabric with no links, for objectives that ignore NVLink."""
        return cls({1 << n: 0 for n in range(len(machine.gpus))}, [0], [[0]])


class Measure(NamedTuple):
    """The criteria themselves, as functions of device IDs. Greater is better."""

    pod: Callable[[list[str], frozenset[str]], tuple[float, ...]]
    """It also takes the devices of the pod's rails."""
    leftovers: Callable[[list[str]], tuple[float, ...]]


class Objective:
    """What a binder maximises on one machine, with its terms arranged as a tree of groups.

    `gain` is what a device adds by itself, given the mask of idle devices. With a `fabric`, the
    most NVLink comes before all else. Where the terms are only `approximate`, as on a machine that
    is no tree, nothing is proven without a `measure`.
    """

    def __init__(
        self,
        machine: Machine,
        scale: Scale,
        terms: Iterable[Term],
        *,
        gain: Callable[[Device, int], int] = lambda device, idle: 0,
        fabric: Fabric | None = None,
        measure: Measure | None = None,
        approximate: bool = False,
    ) -> None:
        self.scale, self.gain = scale, gain
        self.measure, self.approximate = measure, approximate
        self.fabric = fabric or Fabric.none(machine)
        self.bits = {device: 1 << n for n, device in enumerate(machine.devices)}
        self.gpus = (1 << len(machine.gpus)) - 1
        self.terms = [(self.mask(term.members), term.value) for term in terms]
        self.root = Group(self.mask(machine.devices))
        # Groups with NICs go in first: one of GPUs alone can then take NICs along to fit.
        in_order = sorted(self.terms, key=lambda term: term[0] <= self.gpus)
        nested = [self._insert(members, value) for members, value in in_order]
        self.fits_tree = all(nested) and not approximate

    def mask(self, devices: Iterable[str]) -> int:
        return sum(map(self.bits.__getitem__, devices))

    def ids(self, mask: int) -> list[str]:
        return [device for device, bit in self.bits.items() if bit & mask]

    def _insert(self, members: int, value: Callable[[Tally], int]) -> bool:
        """Gives the term a node with just its members, unless it cuts across an earlier one."""
        gpus_only = members <= self.gpus
        counted = self.gpus if gpus_only else -1
        node = self.root
        while inner := [child for child in node.children if not members & ~child.devices]:
            node = inner[0]
        if node.devices & counted != members:
            touched = [child for child in node.children if child.devices & members]
            if any(child.devices & counted & ~members for child in touched):
                return False
            group = Group(members | sum(child.devices for child in touched), touched)
            node.children = [child for child in node.children if child not in touched] + [group]
            node = group
        (node.gpu_terms if gpus_only else node.terms).append(value)
        return True


def pairs(count: int) -> int:
    return count * (count - 1) // 2
