"""What each of a container's Allocate answers carries.

The kubelet merges the answers, and of two values for one variable it keeps either. So each answer
opens its own devices, but a variable that lists devices is set only by the answer that completes
the list. Without the pod's spec nobody knows which that is, and the NICs are listed only if one
resource alone can bring any.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from devplugin.model import Container, Device, Grants, Nic
from devplugin.model.devices import pci_order
from devplugin.resources import ACCOMPANYING, AdvertisedDevice, Resources
from devplugin.resources.advertised import units


class Grant(Struct, frozen=True, kw_only=True):
    """The devices that one Allocate answer opens, and those that it lists.

    They are in PCI order, so that equal nodes list their rails alike.
    """

    resource: str
    gpus: Sequence[AdvertisedDevice] = ()
    """One entry for each GPU or MIG instance that this answer opens."""
    nics: Sequence[Nic] = ()
    all_gpus: Sequence[AdvertisedDevice] = ()
    """All the container's, if this answer is the one to list them."""
    all_nics: Sequence[Nic] = ()
    memory_mib: int = 0
    mps: bool = False
    multus: bool = False


def describe_grant(
    resources: Resources,
    container: Container,
    holds: Grants,
    companions: Mapping[str, Sequence[Nic]],
    resource: str,
    granted: Sequence[AdvertisedDevice],
) -> Grant:
    """Works out what the answer for `resource` opens and lists.

    `holds` includes this grant, and brings the `companions`. `granted` is empty for a pool.
    """
    wanted = container.wants.keys() if container.pod_spec else {resource}
    to_come = wanted - holds.keys()
    gpus_to_come = not to_come.isdisjoint(resources.gpu_resources)
    earlier = [
        advertised.entries[i]
        for name, advertised in resources.placeable.items()
        if name in wanted and name != resource
        for i in holds.get(name, ())
        if i in advertised.entries
    ]

    # NICs that follow the GPUs come with the first answer that knows them all.
    following = {
        r for r, pool in resources.pools.items() if pool.near and container.pod_spec and r in wanted
    }
    following |= {ACCOMPANYING} if resources.accompanies(container) else set()
    gpus = _gpus(granted)
    due = following - to_come if gpus else {resource}
    due -= following if gpus_to_come else set()
    nics = _in_order([*_nics(granted), *(nic for r in due for nic in companions.get(r, ()))])

    all_nics = []
    if not container.pod_spec:
        all_nics = nics if _has_one_source(resources) else []
    elif nics and to_come.isdisjoint(resources.nic_resources) and not (following and gpus_to_come):
        all_nics = _in_order(
            [*nics, *_nics(earlier), *(n for each in companions.values() for n in each)]
        )
    # A call that we only presume may never come, and a CUDA image without the list has every GPU.
    lists_gpus = gpus and (container.presumed or not gpus_to_come)
    advertised = resources.placeable.get(resource)
    return Grant(
        resource=resource,
        gpus=gpus,
        all_gpus=_gpus([*granted, *earlier]) if lists_gpus else [],
        nics=nics,
        all_nics=all_nics,
        memory_mib=sum(entry.mib for entry in granted),
        mps=bool(advertised and advertised.mps),
        multus=bool(advertised and advertised.multus),
    )


def partial_grant(device: Device, together: Collection[Device]) -> Grant:
    """The grant that opens one whole device, and lists those of its kind that come `together`."""
    entries = [entry for each in together for entry in units(each, {})]
    if isinstance(device, Nic):
        return Grant(resource="", nics=[device], all_nics=_in_order(_nics(entries)))
    return Grant(resource="", gpus=units(device, {}), all_gpus=_gpus(entries))


def _in_order(nics: Iterable[Nic]) -> list[Nic]:
    return sorted(set(nics), key=pci_order)


def _has_one_source(resources: Resources) -> bool:
    if any(pool.near for pool in resources.pools.values()):
        return False  # a later answer may have the spec, and list fewer
    return len(resources.nic_resources) + bool(resources.accompanying) <= 1


def _gpus(entries: Iterable[AdvertisedDevice]) -> list[AdvertisedDevice]:
    """One entry for each GPU or instance, in PCI order."""
    distinct = {e.candidate_id: e for e in entries if not isinstance(e.device, Nic)}
    return sorted(distinct.values(), key=lambda e: (pci_order(e.device), e.name))


def _nics(entries: Iterable[AdvertisedDevice]) -> list[Nic]:
    return [entry.device for entry in entries if isinstance(entry.device, Nic)]
