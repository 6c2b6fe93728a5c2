"""The devices that a container has without our choosing them.

They are a pool's NICs, the NICs that accompany GPUs, and GPUs that another plugin has granted. A
plan treats them as fixed, so the devices that we do choose follow them.
"""

from collections.abc import Iterable, Mapping, Sequence

from devplugin.model import Candidate, Container, Demand, Device, Distance, Machine, Nic, Request
from devplugin.model.devices import count_links
from devplugin.model.ids import candidate_of
from devplugin.model.machine import components
from devplugin.model.quality import Quality
from devplugin.placement.rails import rail_devices
from devplugin.resources import ACCOMPANYING, Resources
from devplugin.resources.advertised import is_healthy
from devplugin.strategy.binders import TopologyBinder

Ids = Mapping[str, Iterable[str]]
"""Advertised IDs or candidates, by resource."""


def fixed_demands(resources: Resources, container: Container) -> tuple[Demand, ...]:
    """Demands that are already settled, so that a plan puts the other devices near them."""
    pools = {r: pool.usable for r, pool in resources.pools.items() if r in container.wants}
    fixed: dict[str, Sequence[Device]] = {**others_gpus(resources, container.holds), **pools}
    return tuple(_fixed(resource, devices) for resource, devices in fixed.items() if devices)


def others_gpus(resources: Resources, holds: Ids) -> dict[str, list[Device]]:
    """The GPUs that other plugins have granted to the container, by resource."""
    machine = resources.machine
    held = {
        resource: {machine.owners.get(candidate_of(i)) for i in ids}
        for resource, ids in holds.items()
        if resource not in resources.advertised
    }
    gpus: dict[str, list[Device]] = {
        resource: [gpu for gpu in machine.gpus if gpu.id in ids] for resource, ids in held.items()
    }
    return {resource: found for resource, found in gpus.items() if found}


def companions(resources: Resources, container: Container, holds: Ids) -> dict[str, Sequence[Nic]]:
    """The NICs that come along with `holds`, by resource.

    Without the pod's spec its GPUs may not all be known, so a pool then gives all its NICs.
    """
    if not resources.pools and not resources.accompanying:
        return {}
    machine, ours = resources.machine, resources.devices(holds)
    theirs = {gpu.id for gpus in others_gpus(resources, container.holds).values() for gpu in gpus}
    gpus = [gpu for gpu in machine.gpus if gpu.id in ours or gpu.id in theirs]
    found: dict[str, Sequence[Nic]] = {}
    for resource, pool in resources.pools.items():
        if resource in holds or resource in container.wants:
            narrow = pool.near and gpus and container.pod_spec
            found[resource] = _near(machine, gpus, pool.usable) if narrow else pool.usable
    if resources.accompanies(container) and gpus:
        found[ACCOMPANYING] = _accompanying(resources, gpus)
    return found


def all_devices(resources: Resources, container: Container, holds: Ids) -> frozenset[str]:
    """The IDs of every device that the container would have with `holds`."""
    extra = (
        *others_gpus(resources, container.holds).values(),
        *companions(resources, container, holds).values(),
    )
    return resources.devices(holds).union(device.id for devices in extra for device in devices)


def measure(resources: Resources, container: Container, holds: Ids) -> Quality:
    """How good the container's devices would be with `holds`."""
    rails = rail_devices(resources, container.pod_spec)
    return Quality.of(resources.machine, all_devices(resources, container, holds), rails)


def _fixed(resource: str, devices: Sequence[Device]) -> Demand:
    candidates = tuple(Candidate(id=d.id, device=d, must_include=1) for d in devices)
    return Demand(resource=resource, units=len(candidates), candidates=candidates)


def _near(machine: Machine, gpus: Sequence[Device], nics: Sequence[Nic]) -> list[Nic]:
    """The NICs on each GPU's PCIe switch, or else those nearest to that GPU."""
    reach = {
        gpu.id: max(Distance.PXB, min(machine.distance(gpu.id, nic.id) for nic in nics))
        for gpu in gpus
        if nics
    }
    return [n for n in nics if any(machine.distance(g, n.id) <= far for g, far in reach.items())]


def _accompanying(resources: Resources, gpus: Sequence[Device]) -> list[Nic]:
    """The NICs that accompany these GPUs: their share of the node's, and at least one a switch."""
    machine = resources.machine
    nics = [nic for nic in resources.accompanying if is_healthy(nic, resources.conditions)]
    if not nics:
        return []

    def on_switch(a: str, b: str) -> bool:
        return machine.distance(a, b) <= Distance.PXB

    served = [gpu.id for gpu in gpus if any(on_switch(gpu.id, nic.id) for nic in nics)]
    in_ratio = int(len(gpus) * count_links(resources.accompanying) / len(machine.gpus) + 0.5)
    count = min(max(1, in_ratio, len(components(served, on_switch))), len(nics))

    # Nothing records who has these NICs. So among equally near ones, each is preferred by the GPU
    # at its own place in PCI order, and neighbouring pods get different ones.
    places = [(machine.gpus.index(g) + 0.5) / len(machine.gpus) for g in machine.gpus if g in gpus]
    place = {
        nic: (n + 0.5) / len(resources.accompanying) for n, nic in enumerate(resources.accompanying)
    }
    in_order = sorted(nics, key=lambda nic: min(abs(place[nic] - own) for own in places))
    candidates = tuple(Candidate(id=nic.id, device=nic) for nic in in_order)
    demand = Demand(resource=ACCOMPANYING, units=count, candidates=candidates)
    placement = TopologyBinder().bind(Request(machine=machine, demands=(_fixed("", gpus), demand)))
    return [nic for nic in nics if nic.id in placement.grants[ACCOMPANYING]]
