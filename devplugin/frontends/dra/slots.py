"""Which slots the scheduler is shown.

It counts as free each published slot that no claim has. So a resource has the slots of its prepared
claims, and one more for each healthy device that is free.
"""

import itertools
import re
import zlib
from collections.abc import Collection, Iterable, Iterator

from devplugin.model import Gpu, Nic
from devplugin.model.claims import Slot
from devplugin.node.allocations import Allocations
from devplugin.resources import AdvertisedResource

_SLOTS_IN_A_SLICE = 128


def slots_to_publish(
    node: str,
    advertised: AdvertisedResource,
    allocations: Allocations,
    published: Collection[Slot],
    promised: Collection[Slot] = (),
) -> list[Slot]:
    """One resource's slots, given those that the scheduler sees now.

    The `promised` ones are allocated to claims that are yet to be prepared. They go last, or the
    scheduler would count the devices that those claims need as free.

    The slot of a claimed device that is sick or cordoned is left out. Its holder runs on, and when
    that ends the scheduler gains nothing.
    """
    claimed = [
        (record.claimed.slot, record.ids <= advertised.healthy_ids)
        for record in allocations.records
        if record.claimed and record.resource == advertised.resource
    ]
    taken = {slot for slot, _ in claimed}
    known = {s for s in (*published, *promised) if resource_of(s, node, [advertised.resource])}
    staying = sorted(known - taken, key=lambda slot: (slot not in promised, _number(slot)))
    new = (slot for slot in _all_slots(node, advertised.resource) if slot not in known | taken)
    spare = itertools.chain(staying, new)
    free = itertools.islice(spare, len(allocations.free(advertised)))
    return sorted({*free, *(slot for slot, is_healthy in claimed if is_healthy)}, key=_number)


def resource_of(slot: Slot, node: str, among: Iterable[str]) -> str | None:
    return next((each for each in among if slot == _slot(node, each, _number(slot))), None)


def attributes(advertised: AdvertisedResource) -> dict[str, str | int]:
    """What claims may select slots by. A slot can become any device, so all must agree on each."""
    first, *others = (_facts(device) for device in advertised.members)
    shared = {
        name: value
        for name, value in first.items()
        if value and all(other[name] == value for other in others)
    }
    return {"resource": advertised.resource, **shared}


def _facts(device: object) -> dict[str, str | int | None]:
    if isinstance(device, Gpu):
        return {"product": (device.product or "")[:64], "memoryMiB": device.memory_mib}
    assert isinstance(device, Nic)
    return {"linkLayer": ",".join(sorted(device.link_layers))}


def _all_slots(node: str, resource: str) -> Iterator[Slot]:
    return (_slot(node, resource, number) for number in itertools.count())


def _slot(node: str, resource: str, number: int) -> Slot:
    """Each pool fits in one slice, so that the scheduler never sees a pool half updated."""
    label = re.sub(r"[^a-z0-9]+", "-", resource.lower())[-50:].strip("-")
    digest = zlib.crc32(f"{resource} {number // _SLOTS_IN_A_SLICE}".encode())
    return Slot(f"{node}/{label}-{digest:08x}", f"slot-{number}")


def _number(slot: Slot) -> int:
    digits = slot.name.removeprefix("slot-")
    return int(digits) if digits.isdecimal() else -1
