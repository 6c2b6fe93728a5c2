"""The NICs' resources: exclusive, shared, or a pool; and the NICs that accompany GPUs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from devplugin.config import Config, NicPool
from devplugin.model import Condition, Machine, Nic
from devplugin.offers.records import Listed, Mode, Offer, Pool, is_healthy, units
from devplugin.offers.selection import one_side_of_each_link, select

# A pool's pod keeps its NICs for life, and these faults pass while it runs.
_PASSING = "link_down", "port_down"


@dataclass
class NicOffers:
    resources: dict[str, Offer] = field(default_factory=dict)
    pools: dict[str, Pool] = field(default_factory=dict)
    selections: dict[str, frozenset[str]] = field(default_factory=dict)
    accompanying: tuple[Nic, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def offer_nics(
    machine: Machine,
    config: Config,
    conditions: Mapping[str, Condition],
    gpus_on_bus: bool,
    missing: Collection[str],
) -> NicOffers:
    """`missing` has the IDs of devices that have gone, such as VFs that were removed."""
    settings, made = config.nics, NicOffers()
    if not settings.enabled:
        return NicOffers(left_out={nic.id: "nics.enabled is false" for nic in machine.nics})
    made.left_out, made.warnings = select(machine, machine.nics, settings, "nics", gpus_on_bus)
    selected = [nic for nic in machine.nics if nic.id not in made.left_out]
    exclusive: set[Nic] = set()
    used: set[Nic] = set()
    members: dict[str, list[Nic]] = {}
    for number, pool in sorted(enumerate(settings.pools), key=lambda p: p[1].mode != "exclusive"):
        refused, warnings = select(machine, selected, pool, f"nics.pools[{number}]", gpus_on_bus)
        matched = [nic for nic in selected if nic.id not in refused]
        members[pool.resource] = nics = [nic for nic in matched if nic not in exclusive]
        if pool.mode == "pool":
            made.selections[pool.resource] = frozenset(nic.id for nic in matched)
        if matched and not nics:
            warnings.append(f"{pool.resource} is not offered: exclusive pools have all its NICs")
        made.warnings += warnings
        exclusive.update(nics if pool.mode == "exclusive" else ())
        used.update(nics)
    accompanying = []
    if settings.accompany.enabled:
        refused, warnings = select(
            machine, selected, settings.accompany, "nics.accompany", gpus_on_bus
        )
        accompanying = [n for n in selected if n.id not in refused and n not in exclusive]
        made.warnings += warnings
        used.update(accompanying)
    made.left_out |= {nic.id: "in no pool of nics.pools" for nic in selected if nic not in used}
    present = [nic for nic in selected if nic in used and nic.id not in missing]
    made.left_out |= one_side_of_each_link(machine, present, settings)

    made.accompanying = tuple(nic for nic in accompanying if nic.id not in made.left_out)
    for pool in settings.pools:
        if not (nics := [nic for nic in members[pool.resource] if nic.id not in made.left_out]):
            continue
        if pool.mode == "pool":
            made.pools[pool.resource] = _pool(pool, nics, conditions)
        else:
            made.resources[pool.resource] = _offer(pool, nics, conditions, config.strategy)
    return made


def _offer(
    pool: NicPool, nics: Sequence[Nic], conditions: Mapping[str, Condition], strategy: str
) -> Offer:
    return Offer(
        resource=pool.resource,
        strategy=pool.strategy or strategy,
        entries={e.id: e for nic in nics for e in units(nic, conditions, pool.shares)},
        mode=Mode(pool.mode),
        multus=pool.multus,
    )


def _pool(pool: NicPool, nics: Sequence[Nic], conditions: Mapping[str, Condition]) -> Pool:
    healthy = [nic for nic in nics if is_healthy(nic, conditions)]
    ids = map(str, range(pool.shares or 0))
    return Pool(
        resource=pool.resource,
        entries={each: Listed(id=each, healthy=bool(healthy)) for each in ids},
        members=tuple(nics),
        usable=tuple(n for n in nics if n in healthy or conditions[n.id].reason in _PASSING),
        near=pool.near,
    )
