"""Keeps a change of config from giving a held device away.

The kubelet counts each resource and each ID apart, so to it `X`, `X::0` and a renamed `X` are
three devices. A device is therefore withheld while a pod holds it under an ID that is no longer
advertised, or through the API that the node no longer serves.
"""

import zlib
from collections.abc import Iterable, Iterator

from devplugin.model.devices import pci_address
from devplugin.model.ids import candidate_of, is_share_id
from devplugin.node.allocations import Allocation, Allocations
from devplugin.resources import AdvertisedDevice, AdvertisedResource, Mode, Resources


def withheld(allocations: Allocations, resources: Resources) -> dict[str, list[Allocation]]:
    """The devices that must wait, by ID, each with the allocations that it waits for."""
    found: dict[str, list[Allocation]] = {}
    for record in allocations.records:
        for device in set(_withheld_by(record, resources)) - resources.left_out.keys():
            found.setdefault(device, []).append(record)
    return found


def _withheld_by(record: Allocation, resources: Resources) -> Iterator[str]:
    nics = record.companions
    is_share = any(map(is_share_id, record.ids))
    if not record.ours and not nics and is_share and record.resource in resources.pool_selections:
        # Another plugin granted this share of the pool, with every NIC that the selectors match.
        nics = resources.pool_selections[record.resource]
    for other in resources.placeable.values() if nics else ():
        if other.mode is Mode.EXCLUSIVE:
            yield from nics & other.candidates.keys()

    advertised = resources.advertised.get(record.resource)
    withdrawn = record.ids.difference(advertised.entries if advertised else ())
    if isinstance(advertised, AdvertisedResource) and record.ours and record.mps != advertised.mps:
        withdrawn = record.ids
    if record.is_of_other_api(resources):
        withdrawn = record.ids
    names_nics = isinstance(advertised, AdvertisedResource) and not advertised.of_gpus
    for candidate in map(candidate_of, withdrawn):
        if device := resources.machine.owners.get(candidate):
            yield device
        elif advertised and names_nics and not pci_address(candidate):
            # A share of what was a pool. If Mellanox's plugin granted it, its holder has every NIC.
            # An address is only a NIC that has gone.
            yield from nics if record.ours else (nic.id for nic in advertised.members)


def held_on_contested_links(allocations: Allocations, resources: Resources) -> frozenset[str]:
    """The held IDs on each link where a pod holds a PF or a VF that `resources` leave out.

    A PF and its VFs share one link, so only one side is advertised; the held side must stay.
    Other links are passed over, or every grant of a VF would have the resources built again.
    """
    if not resources.machine.shared_links:
        return frozenset()
    held = {candidate for record in allocations.records for candidate in record.candidates}
    by_link = (functions & held for functions in resources.machine.shared_links)
    return frozenset().union(*(ids for ids in by_link if not ids.isdisjoint(resources.left_out)))


def clashes(
    allocations: Allocations,
    resources: Resources,
    resource: str,
    entries: Iterable[AdvertisedDevice],
) -> set[str]:
    """Those of these IDs whose device is held under another name, where either name is exclusive.

    Withholding prevents that, except in the moment before the kubelet has our new device list.
    An ID that the config no longer makes counts as exclusive, for its pod may expect that.
    """
    current = advertised.entries if (advertised := resources.advertised.get(resource)) else {}
    units, alone = [], {}
    for entry in entries:
        if entry.id != entry.candidate_id and entry.id in current:
            units.append(entry)
        else:
            alone[entry.id] = entry.candidate_id
    found: set[str] = set()
    for record in allocations.records:
        is_same_name = record.resource == resource and not record.claimed
        other_names = record.ids - alone.keys() if is_same_name else record.ids
        if alone and (taken := record.companions.union(map(candidate_of, other_names))):
            found.update(each for each, candidate in alone.items() if candidate in taken)
        found.update(unit.id for unit in units if unit.candidate_id in record.ids)
    return found


def fingerprints(resources: Resources) -> dict[str, str]:
    """Each resource's name, by a text that changes whenever what its IDs stand for does."""
    found = {}
    for name, advertised in resources.advertised.items():
        devices = (*advertised.members, *resources.accompanying)
        meaning = " ".join((*advertised.entries, *(device.id for device in devices)))
        found[f"{name} {zlib.crc32(meaning.encode()):08x}"] = name
    return found
