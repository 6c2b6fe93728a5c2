"""What each of a container's Allocate answers carries.

The kubelet merges the answers, and of two values for one variable it keeps either. So each answer
opens its own devices, but a variable that lists devices is set only by the answer that completes
the list. Without the pod's spec nobody knows which that is, and the NICs are listed only if one
resource alone can bring any.
"""

from collections.abc import Iterable, Sequence

from devplugin.admission import Subject
from devplugin.handover import Parcel
from devplugin.model import Grants, Nic
from devplugin.model.pci import pci_order
from devplugin.offers import ACCOMPANYING, Entry, Offers
from devplugin.planner.companions import companions, is_accompanied


def parcel(
    offers: Offers, subject: Subject, holds: Grants, resource: str, granted: Sequence[Entry]
) -> Parcel:
    """`holds` includes this grant. `granted` is empty for a pool."""
    wanted = subject.wants if subject.spec else {resource: 0}
    gpu_resources = {r for r in offers.gpu_resources if r in wanted}
    nic_resources = {r for r in offers.nic_resources if r in wanted}
    follow_gpus = {r for r, pool in offers.pools.items() if pool.near and subject.spec}
    follow_gpus = follow_gpus & nic_resources
    if is_accompanied(offers, subject):
        follow_gpus.add(ACCOMPANYING)
    gpus_known = gpu_resources <= holds.keys()
    held = [
        offer.entries[i]
        for name, offer in offers.resources.items()
        if name in wanted and name != resource
        for i in holds.get(name, ())
        if i in offer.entries
    ]
    extra = companions(offers, subject, holds)
    gpus, nics = _gpus(granted), _nics(granted)
    if gpus_known and gpus:
        nics += (
            nic for r in follow_gpus if r in (*holds, ACCOMPANYING) for nic in extra.get(r, ())
        )
    elif gpus_known or resource not in follow_gpus:
        nics += extra.get(resource, ())

    bringers = nic_resources | (gpu_resources if follow_gpus else set())
    all_nics = []
    if not subject.spec:
        all_nics = nics if _has_one_source(offers) else []
    elif (nics or resource in bringers) and bringers <= holds.keys():
        all_nics = [*nics, *_nics(held), *(nic for each in extra.values() for nic in each)]
    offer = offers.resources.get(resource)
    return Parcel(
        resource=resource,
        gpus=gpus,
        all_gpus=_gpus([*granted, *held]) if gpus and gpus_known else [],
        nics=sorted(set(nics), key=pci_order),
        all_nics=sorted(set(all_nics), key=pci_order),
        memory_mib=sum(entry.mib for entry in granted),
        multus=bool(offer and offer.multus),
    )


def _has_one_source(offers: Offers) -> bool:
    if any(pool.near for pool in offers.pools.values()):
        return False  # a later answer may have the spec, and list fewer
    return len(offers.nic_resources) + bool(offers.accompanying) <= 1


def _gpus(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each GPU or instance, in PCI order."""
    distinct = {e.candidate_id: e for e in entries if not isinstance(e.device, Nic)}
    return sorted(distinct.values(), key=lambda e: (pci_order(e.device), e.name))


def _nics(entries: Iterable[Entry]) -> list[Nic]:
    return [entry.device for entry in entries if isinstance(entry.device, Nic)]
