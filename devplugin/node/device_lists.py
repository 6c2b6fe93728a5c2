"""The device lists that the kubelet gets: the resources, and every ID that a pod still holds.

Through a cordon or a change of config, a held ID stays listed as healthy until its pod ends.
Listing it otherwise does harm in two ways:

- It leaves allocatable while its pod's request still counts, so the scheduler cannot use an idle
  device.
- A kubelet that restarts fails the pod, if an init container of it asked for devices.

A device that has failed is listed as unhealthy even so. Or else, when its pod ended, the scheduler
would send it every waiting pod until the kubelet had reported the loss, and each would be rejected.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from devplugin.config import Config
from devplugin.model import Gpu, Grants, Machine
from devplugin.model.ids import candidate_of
from devplugin.model.pods import merged
from devplugin.model.snapshot import HELD_ELSEWHERE
from devplugin.node.allocations import Allocation, Allocations
from devplugin.resources import AdvertisedDevice, AdvertisedId, AdvertisedResource, Pool, Resources

DeviceLists = Mapping[str, Sequence[AdvertisedId]]


def kept_ids(allocations: Allocations, resources: Resources, config: Config) -> Grants:
    """The IDs that are listed as healthy only because pods hold them."""
    owners, failed, kept = resources.machine.owners, resources.failed, []
    for record in allocations.records:
        advertised = _offered(resources).get(record.resource)
        if not record.claimed and (advertised or _is_still_ours(record, resources.machine, config)):
            ids = record.ids - advertised.healthy_ids if advertised else record.ids
            if sound := frozenset(i for i in ids if owners.get(candidate_of(i)) not in failed):
                kept.append({record.resource: sound})
    return merged(kept)


def _offered(resources: Resources) -> Mapping[str, AdvertisedResource | Pool]:
    """Under DRA a device plugin offers nothing, and serves only what its earlier pods hold."""
    return {} if resources.by_claims else resources.advertised


def _is_still_ours(record: Allocation, machine: Machine, config: Config) -> bool:
    """Whether we must go on serving a resource that the config lacks, for this record's sake.

    A kind of device that is switched off is another plugin's, which we would displace.
    """
    owners = (machine.owners.get(candidate) for candidate in record.candidates)
    of_gpus = any(owner and isinstance(machine.devices[owner], Gpu) for owner in owners)
    is_enabled = config.gpus.enabled if of_gpus else config.nics.enabled
    return is_enabled and (record.ours or record.adopted)


def device_lists(resources: Resources, kept: Grants) -> DeviceLists:
    """Each resource's list, with the `kept` IDs made healthy, or added."""
    waiting = {d for d, each in resources.conditions.items() if each.reason == HELD_ELSEWHERE}
    lists: dict[str, dict[str, AdvertisedId]] = {}
    for resource, advertised in _offered(resources).items():
        entries = lists[resource] = dict(advertised.entries)
        for entry in advertised.entries.values() if waiting else ():
            # A topology manager counts even unhealthy IDs. With these, one NUMA node might seem
            # enough for a running pod that spans two, which `restricted` would then reject.
            is_waiting = isinstance(entry, AdvertisedDevice) and entry.device.id in waiting
            if is_waiting and entry.id not in kept.get(resource, ()):
                entries[entry.id] = replace(entry, numa_node=None)
    for resource, ids in kept.items():
        entries = lists.setdefault(resource, {})
        for each in sorted(ids):
            known = entries.get(each) or _withdrawn(each, resource, resources)
            entries[each] = replace(known, healthy=True)
    return {resource: list(entries.values()) for resource, entries in lists.items()}


def _withdrawn(held_id: str, resource: str, resources: Resources) -> AdvertisedId:
    """The entry for an ID that the config no longer makes.

    When the kubelet restarts, a topology manager checks each running pod's IDs again, and rejects
    one that is not on the NUMA nodes of the pod's other devices. It skips a resource only if none
    of its IDs has a node, as in a pool.
    """
    machine = resources.machine
    if resource in resources.pools:
        return AdvertisedId(id=held_id, healthy=True)
    if owner := machine.owners.get(candidate_of(held_id)):
        return AdvertisedId(id=held_id, healthy=True, numa_node=machine.devices[owner].numa_node)
    nodes = {d.numa_node for d in machine.devices.values() if d.numa_node is not None}
    return AdvertisedId(id=held_id, healthy=True, any_of=tuple(sorted(nodes)))
