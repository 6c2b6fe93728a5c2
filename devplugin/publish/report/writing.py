"""A node's report. Equal states give equal text, so it is written only when one changes."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec

from devplugin.config import Config
from devplugin.model import InputError, PodName, PodSpec, TopologyManager
from devplugin.model.devices import name_order
from devplugin.model.machine import numa_domain
from devplugin.node.allocations import Allocation
from devplugin.publish.report import format as wire
from devplugin.resources import AdvertisedResource, Resources
from devplugin.resources.advertised import is_healthy
from devplugin.strategy.pipeline import Strategy
from devplugin.strategy.registry import less_third_party_sorters


def write(
    resources: Resources,
    config: Config,
    strategies: Mapping[str, Strategy],
    manager: TopologyManager,
    allocations: Collection[Allocation],
    specs: Mapping[PodName, PodSpec],
    warnings: Sequence[str] = (),
) -> str:
    """The report's text. Raises InputError for a node beyond the format's limits."""
    devices = resources.machine.devices.values()
    shape = _shape(resources, manager)
    shape.strategies = {
        name: None if strategies[name].third_party else pipeline
        for name, pipeline in config.strategies.items()
    }
    shape.equivalents = {
        name: ours
        for name, pipeline in config.strategies.items()
        if strategies[name].third_party and (ours := less_third_party_sorters(pipeline))
    }
    report = wire.ReportRecord(
        version=1,
        shape=msgspec.Raw(msgspec.json.encode(shape)),
        unhealthy=[n for n, d in enumerate(devices) if not is_healthy(d, resources.conditions)],
        held=_held(resources, allocations, specs),
        conditions=_conditions(resources, allocations),
        warnings=[each[: wire.MAX_CHARACTERS] for each in warnings[: wire.MAX_WARNINGS]],
    )
    text = msgspec.json.encode(report, order="deterministic")
    ids = sum(len(advertised.entries) for advertised in resources.placeable.values())
    if len(text) > wire.MAX_BYTES or len(devices) > wire.MAX_DEVICES or ids > wire.MAX_IDS:
        limits = f"{wire.MAX_DEVICES} devices, {wire.MAX_IDS} IDs or {wire.MAX_BYTES >> 10} KiB"
        raise InputError(f"this node's report is over the limit of {limits}")
    return text.decode()


def _shape(resources: Resources, manager: TopologyManager) -> wire.ShapeRecord:
    machine = resources.machine
    number = {device: n for n, device in enumerate(machine.devices)}
    domains = list(dict.fromkeys(map(numa_domain, machine.gpus)))
    by_name = {nic.id: n for n, nic in enumerate(sorted(machine.nics, key=name_order))}
    links = [machine.nvlinks(a.id, b.id) for a, b in itertools.combinations(machine.gpus, 2)]
    levels = [[sorted(map(number.__getitem__, g)) for g in lv.groups] for lv in machine.levels]
    return wire.ShapeRecord(
        gpus=[
            wire.GpuRecord(g.index, g.numa_node, domains.index(numa_domain(g)))
            for g in machine.gpus
        ],
        nics=[
            wire.NicRecord(by_name[nic.id], nic.numa_node, nic.rate_gbps, sorted(nic.link_layers))
            for nic in machine.nics
        ],
        distances="".join(
            str(machine.distance(*pair)) for pair in itertools.combinations(number, 2)
        ),
        nvlinks=links if len(set(links)) > 1 else links[:1],
        offers=[
            wire.ResourceRecord(
                resource=resource,
                strategy=advertised.strategy,
                candidates=[(number[c.device.id], c.total) for c in advertised.candidates.values()],
                mode=advertised.mode,
                one_only=advertised.one_only,
                replicas_on=advertised.replicas_on,
            )
            for resource, advertised in resources.placeable.items()
        ],
        topology_manager=manager,
        pools=[
            wire.PoolRecord(resource, [number[nic.id] for nic in pool.usable], pool.near)
            for resource, pool in resources.pools.items()
        ],
        accompanying=[number[nic.id] for nic in resources.accompanying],
        shared_links=[sorted(number[nic] for nic in nics) for nics in machine.shared_links],
        levels=None if machine.levels == machine.derived_levels() else levels,
        rails=[sorted(map(number.__getitem__, rail)) for rail in resources.rails],
    )


def _conditions(
    resources: Resources, allocations: Collection[Allocation]
) -> list[wire.ConditionRecord]:
    conditions = resources.conditions_in_use()
    held = {each: each.devices(resources.machine) for each in allocations if conditions}
    return [
        wire.ConditionRecord(
            name=device.name[: wire.MAX_CHARACTERS],
            id=device.id[: wire.MAX_CHARACTERS],
            healthy=condition.healthy,
            reason=condition.reason,
            detail=condition.detail[: wire.MAX_CHARACTERS],
            since=int(condition.since),
            holders=sorted({each.uid for each in held if each.uid and device.id in held[each]}),
        )
        for device, condition in conditions.items()
    ]


def _held(
    resources: Resources, allocations: Iterable[Allocation], specs: Mapping[PodName, PodSpec]
) -> dict[str, dict[str, list[tuple[int, int]]]]:
    """The units of each candidate that pods hold, by the pod's UID and by resource."""
    held: dict[str, dict[str, set[str]]] = {}
    for each in allocations:
        pod = None if each.claimed else each.pod  # a reader follows only pods with limits
        spec = specs.get(pod) if pod else None
        # A named pod with no spec is deleted, and its devices are free; or it is so new that the
        # scheduler counts it as unreported. As an unknown holder it would be counted in error.
        is_current = pod is None or (spec and each.uid in (None, spec.uid))
        if is_current and each.resource in resources.placeable:
            by_resource = held.setdefault(spec.uid if spec else "", {})
            by_resource.setdefault(each.resource, set()).update(each.ids)
    return {
        uid: {resource: _units(resources.placeable[resource], ids) for resource, ids in of.items()}
        for uid, of in held.items()
    }


def _units(advertised: AdvertisedResource, ids: set[str]) -> list[tuple[int, int]]:
    counts = advertised.count(ids)
    return [
        (place, counts[name]) for place, name in enumerate(advertised.candidates) if name in counts
    ]
