"""The advertised resources, as values. Every kind of sharing is IDs that are units of a device."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from functools import cached_property

from msgspec import Struct

from devplugin.config.gpus import ReplicasOn
from devplugin.model import Candidate, Condition, Container, Device, Gpu, Machine, MigInstance, Nic
from devplugin.model.ids import candidate_of, unit_id

ACCOMPANYING = "accompanying"
"""Stands in reports where a resource's name would, for the NICs that come with GPUs."""


class Mode(StrEnum):
    """How a resource's devices are shared."""

    EXCLUSIVE = "exclusive"
    SHARED = "shared"  # the least used device first
    PACKED = "packed"  # shared, the most used first
    MEMORY = "memory"  # a request's units are all on one GPU
    POOL = "pool"


class AdvertisedId(Struct, frozen=True, kw_only=True):
    """One ID in a resource's device list."""

    id: str
    healthy: bool
    numa_node: int | None = None
    any_of: tuple[int, ...] = ()
    """The NUMA nodes to list it on if it has no node of its own."""


class AdvertisedDevice(AdvertisedId, frozen=True, kw_only=True):
    """An ID that stands for a unit of a candidate: a GPU, a MIG instance or a NIC."""

    candidate_id: str
    device: Device
    instance: MigInstance | None = None
    mib: int = 0
    """If it is a unit of memory."""

    @property
    def name(self) -> str:
        return f"{self.device.name}:{self.instance.index}" if self.instance else self.device.name


class AdvertisedResource(Struct, frozen=True, kw_only=True, dict=True):
    """A resource whose IDs name devices, so that it matters which a container gets."""

    resource: str
    strategy: str
    entries: Mapping[str, AdvertisedDevice]
    """By ID, in PCI order. Never empty."""
    mode: Mode = Mode.EXCLUSIVE
    one_only: bool = False
    """A request for more than one is refused."""
    replicas_on: ReplicasOn | None = None
    """Where a container's replicas must be, if the config says."""
    mps: bool = False
    multus: bool = False

    @property
    def undivided(self) -> bool:
        """Whether a container's IDs must all be units of one device."""
        return self.mode is Mode.MEMORY or self.replicas_on == "one-gpu"

    @property
    def distinct(self) -> bool:
        """Whether no two of a container's replicas may be of one device."""
        return self.replicas_on == "distinct-gpus"

    @cached_property
    def candidates(self) -> Mapping[str, Candidate]:
        """The candidates by their IDs, as they are when nothing is held."""
        return {
            c: Candidate(id=c, device=self.entries[ids[0]].device, free=len(ids), total=len(ids))
            for c, ids in self.ids_by_candidate.items()
        }

    @cached_property
    def ids_by_candidate(self) -> Mapping[str, list[str]]:
        found: dict[str, list[str]] = {}
        for entry in self.entries.values():
            found.setdefault(entry.candidate_id, []).append(entry.id)
        return found

    @cached_property
    def totals(self) -> Counter[str]:
        """Each candidate's units."""
        return self.count(self.entries)

    def count(self, ids: Iterable[str]) -> Counter[str]:
        """How many of these IDs are units of each candidate. Unknown ones are passed over."""
        return Counter([self.entries[each].candidate_id for each in ids if each in self.entries])

    @cached_property
    def names(self) -> Mapping[str, str]:
        """The candidates' names by their IDs."""
        return {entry.candidate_id: entry.name for entry in self.entries.values()}

    @cached_property
    def members(self) -> tuple[Device, ...]:
        return tuple({c.device.id: c.device for c in self.candidates.values()}.values())

    @cached_property
    def healthy_ids(self) -> frozenset[str]:
        return frozenset(entry.id for entry in self.entries.values() if entry.healthy)

    @property
    def of_gpus(self) -> bool:
        return isinstance(self.members[0], Gpu)

    def numa_nodes(self, ids: Iterable[str]) -> frozenset[int | None]:
        """Where these IDs' devices are. Unknown IDs are passed over."""
        return frozenset(self.entries[each].numa_node for each in ids if each in self.entries)

    def size_refusal(self, size: int) -> str | None:
        """Why one container cannot have so many IDs, if it cannot."""
        if self.one_only and size > 1:
            return f"{self.resource} is shared: a container may ask for only 1, not {size}"
        return None

    def refusal(self, ids: Collection[str]) -> str | None:
        """Why one container cannot have these IDs, if it cannot."""
        if why := self.size_refusal(len(ids)):
            return why
        if self.mode is Mode.EXCLUSIVE and len(set(map(candidate_of, ids))) < len(ids):
            return f"{self.resource} is no longer shared, and these are shares of one device"
        gpus = Counter(self.entries[i].name for i in ids if i in self.entries)
        if self.undivided and len(gpus) > 1:
            return (
                f"{len(ids)} of {self.resource} must be on one GPU, but these are on "
                f"{', '.join(sorted(gpus))}: no GPU has that much free, or not the one whose units "
                "an init container passes on"
            )
        if self.distinct and max(gpus.values(), default=0) > 1:
            return (
                f"{len(ids)} of {self.resource} must be on distinct GPUs, but too few have a free "
                "replica, or too few on the NUMA nodes that a topology manager has picked"
            )
        return None


class Pool(Struct, frozen=True, kw_only=True, dict=True):
    """A resource whose IDs name no device. Any of them brings all the `usable` NICs."""

    resource: str
    entries: Mapping[str, AdvertisedId]
    members: tuple[Nic, ...]
    usable: tuple[Nic, ...]
    near: bool
    mode: Mode = Mode.POOL

    @cached_property
    def healthy_ids(self) -> frozenset[str]:
        return frozenset(entry.id for entry in self.entries.values() if entry.healthy)


class Resources(Struct, frozen=True, kw_only=True, dict=True):
    """All that the node advertises, and why it leaves out the rest."""

    machine: Machine
    """With the config's affinity levels."""
    placeable: Mapping[str, AdvertisedResource]
    """All but the pools, by name, with the GPUs' first. One with no devices is left out."""
    pools: Mapping[str, Pool]
    pool_selections: Mapping[str, frozenset[str]]
    """The NICs that each pool would have if none were exclusive."""
    accompanying: tuple[Nic, ...]
    left_out: Mapping[str, str]
    """Why each device that is not offered is not, by ID."""
    hidden: frozenset[str] = frozenset()
    """Those of them that are GPUs which the config's selectors or pools pass over."""
    rails: tuple[frozenset[str], ...] = ()
    """The IDs of each rail's NICs and GPUs, by its position."""
    conditions: Mapping[str, Condition]
    """What is wrong with each device that has something wrong, by ID."""
    warnings: tuple[str, ...]
    by_claims: bool = False
    """Whether they are offered through DRA, and not through the device plugin API."""

    @cached_property
    def advertised(self) -> Mapping[str, AdvertisedResource | Pool]:
        return {**self.placeable, **self.pools}

    @cached_property
    def gpu_resources(self) -> tuple[str, ...]:
        return tuple(name for name, advertised in self.placeable.items() if advertised.of_gpus)

    @cached_property
    def nic_resources(self) -> tuple[str, ...]:
        return tuple(name for name in self.advertised if name not in self.gpu_resources)

    @cached_property
    def failed(self) -> frozenset[str]:
        """The IDs of the devices that have a fault."""
        return frozenset(device for device, each in self.conditions.items() if each.is_fault)

    def conditions_in_use(self) -> dict[Device, Condition]:
        """What is wrong with the devices that the config does not leave out, in PCI order."""
        return {
            device: self.conditions[device.id]
            for device in self.machine.devices.values()
            if device.id in self.conditions and device.id not in self.left_out
        }

    def accompanies(self, container: Container) -> bool:
        """Whether NICs come along with this container's GPUs: not if it asks for NICs itself."""
        asks_for_nics = container.pod_spec and any(r in container.wants for r in self.nic_resources)
        return bool(self.accompanying) and not asks_for_nics

    def names(self, ids: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
        """The names behind advertised IDs, by resource and in PCI order."""
        names = {}
        for resource, advertised in self.placeable.items():
            if resource in ids:
                held = {
                    advertised.entries[i].candidate_id
                    for i in ids[resource]
                    if i in advertised.entries
                }
                names[resource] = [name for c, name in advertised.names.items() if c in held]
        return names

    def devices(self, ids: Mapping[str, Iterable[str]]) -> frozenset[str]:
        """The devices behind IDs or candidates, given by resource. Unknown ones are passed over."""
        return frozenset(
            known.device.id
            for resource, advertised in self.placeable.items()
            for each in ids.get(resource, ())
            if (known := advertised.entries.get(each) or advertised.candidates.get(each))
        )


def units(
    device: Device,
    conditions: Mapping[str, Condition],
    count: int | None = None,
    instance: MigInstance | None = None,
    mib: int = 0,
) -> list[AdvertisedDevice]:
    """The IDs of one candidate: `count` of them, or its own if it is not shared."""
    own = instance.id if instance else device.id
    ids = [own] if count is None else [unit_id(own, n, mib) for n in range(count)]
    return [
        AdvertisedDevice(
            id=each,
            candidate_id=own,
            device=device,
            instance=instance,
            mib=mib,
            healthy=is_healthy(device, conditions),
            numa_node=device.numa_node,
        )
        for each in ids
    ]


def is_healthy(device: Device, conditions: Mapping[str, Condition]) -> bool:
    return device.id not in conditions or conditions[device.id].healthy
