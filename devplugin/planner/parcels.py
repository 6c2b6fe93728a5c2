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
    wanted = subject.wants.keys() if subject.spec else {resource}
    to_come = wanted - holds.keys()
    gpus_to_come = not to_come.isdisjoint(offers.gpu_resources)
    earlier = [
        offer.entries[i]
        for name, offer in offers.resources.items()
        if name in wanted and name != resource
        for i in holds.get(name, ())
        if i in offer.entries
    ]

    # NICs that follow the GPUs come with the first answer that knows them all.
    extra = companions(offers, subject, holds)
    following = {
        r for r, pool in offers.pools.items() if pool.near and subject.spec and r in wanted
    }
    following |= {ACCOMPANYING} if is_accompanied(offers, subject) else set()
    gpus = _gpus(granted)
    due = following - to_come if gpus else {resource}
    due -= following if gpus_to_come else set()
    nics = _in_order([*_nics(granted), *(nic for r in due for nic in extra.get(r, ()))])

    all_nics = []
    if not subject.spec:
        all_nics = nics if _has_one_source(offers) else []
    elif nics and to_come.isdisjoint(offers.nic_resources) and not (following and gpus_to_come):
        all_nics = _in_order(
            [*nics, *_nics(earlier), *(n for each in extra.values() for n in each)]
        )
    # A call that we only presume may never come, and a CUDA image without the list has every GPU.
    lists_gpus = gpus and (subject.presumed or not gpus_to_come)
    offer = offers.resources.get(resource)
    return Parcel(
        resource=resource,
        gpus=gpus,
        all_gpus=_gpus([*granted, *earlier]) if lists_gpus else [],
        nics=nics,
        all_nics=all_nics,
        memory_mib=sum(entry.mib for entry in granted),
        multus=bool(offer and offer.multus),
    )


def _in_order(nics: Iterable[Nic]) -> list[Nic]:
    return sorted(set(nics), key=pci_order)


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
