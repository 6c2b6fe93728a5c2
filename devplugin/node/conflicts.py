"""Keeps a change of config from giving a held device away.

The kubelet counts each resource and each ID apart, so to it `X`, `X::0` and a renamed `X` are
three devices. A device is therefore withheld while a pod holds it under an ID that is no longer
offered.
"""

from collections.abc import Iterable, Iterator, Sequence

from devplugin.model import Machine
from devplugin.model.pci import pci_address
from devplugin.node.ledger import Claim
from devplugin.resources import AdvertisedDevice, AdvertisedResource, Mode, Resources


def holders(claims: Iterable[Claim], machine: Machine) -> dict[str, list[Claim]]:
    """By device ID, whoever granted them, and with the NICs that came along."""
    found: dict[str, list[Claim]] = {}
    for claim in claims:
        for device in machine.owners.get(claim.candidate), *claim.companions:
            if device:
                found.setdefault(device, []).append(claim)
    return found


def withheld(claims: Iterable[Claim], resources: Resources) -> dict[str, str]:
    """The resource under which each device that must wait is held, by ID."""
    found = dict(sorted(pair for claim in claims for pair in _withheld_by(claim, resources)))
    return {device: held for device, held in found.items() if device not in resources.left_out}


def held_on_contested_links(claims: Iterable[Claim], resources: Resources) -> frozenset[str]:
    """The held PFs and VFs of each link on which a pod holds one that `offers` leave out.

    Other links are passed over, or every grant of a VF would have the offers made again.
    """
    held = {claim.candidate for claim in claims}
    by_link = (functions & held for functions in resources.machine.shared_links)
    return frozenset().union(*(ids for ids in by_link if not ids.isdisjoint(resources.left_out)))


def _withheld_by(claim: Claim, resources: Resources) -> Iterator[tuple[str, str]]:
    # With no record, a pool's pod is another plugin's, and has every NIC that the selectors match.
    nics = claim.companions
    if not nics and claim.id.isdecimal():
        nics = resources.pool_selections.get(claim.resource, nics)
    for advertised in resources.placeable.values() if nics else ():
        if advertised.mode is Mode.EXCLUSIVE:
            yield from ((nic, claim.resource) for nic in nics & advertised.candidates.keys())
    offered = resources.advertised.get(claim.resource)
    if offered and claim.id in offered.entries:
        return
    if device := resources.machine.owners.get(claim.candidate):
        yield device, claim.resource
    elif (
        isinstance(offered, AdvertisedResource)
        and not offered.of_gpus
        and not pci_address(claim.candidate)
    ):
        # A pool's ID, ours or Mellanox's, whose holder has every NIC. An address is just a NIC
        # that has gone.
        yield from ((nic.id, claim.resource) for nic in offered.members)


def clashes(
    claims: Iterable[Claim], resource: str, entries: Sequence[AdvertisedDevice]
) -> set[str]:
    """Those of the IDs that would share what someone holds, or would be promised, exclusively.

    It covers the moment before the kubelet has our new list.
    """
    held: dict[str, set[tuple[str, str]]] = {}
    for claim in claims:
        held.setdefault(claim.candidate, set()).add((claim.resource, claim.id))
    whole = {candidate for candidate, ids in held.items() if any(i == candidate for _, i in ids)}
    return {
        entry.id
        for entry in entries
        if entry.candidate_id in held
        and (entry.id == entry.candidate_id or entry.candidate_id in whole)
        and held[entry.candidate_id] != {(resource, entry.id)}
    }
