"""Turns a report back into resources that `placement` can work on.

Any node may have written it, so nothing in it is trusted.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from devplugin.config import Config, Invalid, Pipeline
from devplugin.model import (
    AffinityLevel,
    Distance,
    Gpu,
    InputError,
    Machine,
    Nic,
    Port,
    TopologyManager,
)
from devplugin.model.errors import printable
from devplugin.model.ids import unit_id
from devplugin.publish.report import format as wire
from devplugin.resources import AdvertisedDevice, AdvertisedResource, Mode, Pool, Resources
from devplugin.strategy.registry import Strategies, is_built_in

Units = Mapping[str, Mapping[int, int]]
"""By resource, and by the candidate's place in that resource."""


@dataclass(frozen=True, eq=False)
class Shape:
    """A node's machine and config. One object serves every node that is alike in both."""

    resources: Resources
    """With every device healthy."""
    strategies: Strategies
    third_party: frozenset[str]
    """The strategies that only the node can run. Plain `topology` stands in for each."""
    manager: TopologyManager
    notes: dict[Hashable, Any] = field(default_factory=dict)
    """For a reader to remember things in, so that they go when the last such node does."""


_shapes: WeakValueDictionary[bytes, Shape] = WeakValueDictionary()


@dataclass(frozen=True)
class Reading:
    """One node's report, decoded."""

    shape: Shape
    unhealthy: frozenset[str]
    held: Mapping[str, Units]
    """By pod UID, or "" where the plugin does not know it."""
    conditions: Sequence[wire.ConditionRecord]
    warnings: Sequence[str]


class _Versioned(msgspec.Struct):
    version: int


def read(text: str) -> Reading:
    """Decodes a report. Raises InputError."""
    if len(text) > wire.MAX_BYTES:
        raise InputError(f"its report is over the limit of {wire.MAX_BYTES >> 10} KiB")
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != wire.VERSION:
            raise ValueError(f"it has version {version}, and this release reads {wire.VERSION}")
        report = msgspec.json.decode(text, type=wire.ReportRecord)
        encoded = bytes(report.shape)
        shape = _shapes[encoded] = _shapes.get(encoded) or _shape(encoded)
        ids, resources = list(shape.resources.machine.devices), shape.resources.placeable
        held = {uid: {r: dict(n) for r, n in of.items()} for uid, of in report.held.items()}
        for resource, units in (pair for of in held.values() for pair in of.items()):
            if resource not in resources or max(units, default=0) >= len(
                resources[resource].candidates
            ):
                raise ValueError("a pod holds what is not offered")
        unhealthy = frozenset(ids[n] for n in report.unhealthy)
        conditions = report.conditions or _untold(shape, unhealthy)
        return Reading(shape, unhealthy, held, conditions, report.warnings)
    except IndexError:
        raise InputError("its report is malformed: it names a device that it lacks") from None
    except (ValueError, Invalid, RecursionError) as error:
        raise InputError(f"its report is malformed: {printable(str(error))[:200]}") from None


def _untold(shape: Shape, unhealthy: frozenset[str]) -> list[wire.ConditionRecord]:
    """The conditions of a report from a release that named only the unhealthy devices' numbers."""
    offered = (d for each in shape.resources.advertised.values() for d in each.members)
    return [
        wire.ConditionRecord(device.name, "", False, "unknown", "its plugin is too old to say", 0)
        for device in dict.fromkeys(device for device in offered if device.id in unhealthy)
    ]


def _shape(encoded: bytes) -> Shape:
    shape = msgspec.json.decode(encoded, type=wire.ShapeRecord)
    machine = _machine(shape)
    if (
        sum(units for advertised in shape.offers for _, units in advertised.candidates)
        > wire.MAX_IDS
    ):
        raise ValueError(f"over the limit of {wire.MAX_IDS} IDs")
    pipelines = shape.strategies | shape.equivalents
    own = {name: p for name, p in pipelines.items() if p and is_built_in(p)}
    strategies = Strategies(Config(strategies=dict.fromkeys(pipelines, Pipeline()) | own))
    third_party = frozenset(name.lower() for name in pipelines.keys() - own.keys())
    for advertised in shape.offers:
        if advertised.strategy not in strategies:
            raise ValueError(f"it lacks the strategy {advertised.strategy!r}")
    ids = list(machine.devices)

    def nics(numbers: list[int]) -> tuple[Nic, ...]:
        if any(n < len(machine.gpus) for n in numbers):
            raise ValueError("a GPU stands among NICs")
        return tuple(machine.nics[n - len(machine.gpus)] for n in sorted(set(numbers)))

    resources = Resources(
        machine=machine,
        placeable={
            advertised.resource: _resource(advertised, machine) for advertised in shape.offers
        },
        pools={
            p.resource: Pool(
                resource=p.resource,
                entries={},
                members=nics(p.nics),
                usable=nics(p.nics),
                near=p.near,
            )
            for p in shape.pools
        },
        pool_selections={},
        accompanying=nics(shape.accompanying),
        left_out={},
        rails=tuple(frozenset(ids[n] for n in rail) for rail in shape.rails),
        conditions={},
        warnings=(),
    )
    if len(resources.advertised) < len(shape.offers) + len(shape.pools):
        raise ValueError("two resources have one name")
    return Shape(resources, strategies, third_party, shape.topology_manager)


def _machine(shape: wire.ShapeRecord) -> Machine:
    count = len(shape.gpus) + len(shape.nics)
    if count > wire.MAX_DEVICES:
        raise ValueError(f"over the limit of {wire.MAX_DEVICES} devices")
    ids = [f"0000:{n:02x}:00.0" for n in range(count)]  # as addresses, they keep their order
    gpus = [
        Gpu(
            id=id,
            pci_address=id,
            name=f"GPU{gpu.index}",
            index=gpu.index,
            numa_node=gpu.numa_node,
            cpu_affinity=str(gpu.numa_domain),
        )
        for id, gpu in zip(ids, shape.gpus, strict=False)
    ]
    link_of = {ids[n]: ids[min(functions)] for functions in shape.shared_links for n in functions}
    nics = [
        Nic(
            id=id,
            pci_address=id,
            name=f"NIC{nic.index}",
            numa_node=nic.numa_node,
            physical_function=link_of.get(id),
            ports=(
                Port(number=1, rate_gbps=nic.rate_gbps),
                *(Port(number=2, link_layer=layer) for layer in nic.link_layers),
            ),
        )
        for id, nic in zip(ids[len(gpus) :], shape.nics, strict=True)
    ]
    pairs, gpu_pairs = (list(itertools.combinations(of, 2)) for of in (ids, ids[: len(gpus)]))
    nvlinks = shape.nvlinks * len(gpu_pairs) if len(shape.nvlinks) == 1 else shape.nvlinks
    if (len(shape.distances), len(nvlinks)) != (len(pairs), len(gpu_pairs)):
        raise ValueError("it does not have one link for each pair of devices")
    distances = dict(zip(pairs, shape.distances, strict=True))
    links = dict(zip(gpu_pairs, nvlinks, strict=True))
    machine = Machine.build(
        gpus,
        nics,
        distance=lambda a, b: Distance(int(distances[a.id, b.id])),
        nvlinks=lambda a, b: links[a.id, b.id],
    )
    if shape.levels is None:
        return machine
    levels = []
    for number, groups in enumerate(shape.levels):
        members = tuple(frozenset(ids[n] for n in group) for group in groups if group)
        if sum(map(len, members)) > len(frozenset().union(*members)):
            raise ValueError("the groups of a level overlap")
        levels.append(AffinityLevel(name=str(number), groups=members))
    return replace(machine, levels=tuple(levels))


def _resource(advertised: wire.ResourceRecord, machine: Machine) -> AdvertisedResource:
    devices = list(machine.devices.values())
    if (
        len({type(devices[n]) for n, _ in advertised.candidates}) > 1
        or advertised.mode is Mode.POOL
    ):
        raise ValueError(f"{advertised.resource} is not one kind of device")
    entries = (
        AdvertisedDevice(
            id=unit_id(str(place), unit),
            candidate_id=str(place),
            device=devices[n],
            healthy=True,
            numa_node=devices[n].numa_node,
        )
        for place, (n, units) in enumerate(advertised.candidates)
        for unit in range(units)
    )
    return AdvertisedResource(
        resource=advertised.resource,
        strategy=advertised.strategy.lower(),
        entries={entry.id: entry for entry in entries},
        mode=advertised.mode,
        one_only=advertised.one_only,
        replicas_on=advertised.replicas_on,
    )
