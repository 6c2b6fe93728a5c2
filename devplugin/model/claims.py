"""Dynamic Resource Allocation (DRA): claims, and the slots that the scheduler allocates to them."""

from typing import NamedTuple

from msgspec import Struct

from devplugin.model.pods import Listing, PodName

DRIVER = "devplugin"
"""Our name as a DRA driver."""

CLAIM_MARK = "claim:"
"""In a `Listing`, a claim stands beside its pod's containers, and a driver in a resource's place.
Both names begin with this mark, which no container's or resource's can."""
OUR_CLAIMS = CLAIM_MARK + DRIVER


class ClaimName(NamedTuple):
    """Names one ResourceClaim."""

    namespace: str
    name: str
    uid: str


class Slot(NamedTuple):
    """A device of our ResourceSlices. It stands for any free device of its resource."""

    pool: str
    name: str


class ClaimedSlot(Struct, frozen=True):
    """A slot that the scheduler has allocated to one request of a claim."""

    claim: ClaimName
    request: str
    slot: Slot
    private: bool = False
    """Whether the claim was made for one pod, so that no other can ever use it."""


def listed_under(claim: ClaimName, listing: Listing) -> dict[PodName, frozenset[str]]:
    """The pods that the kubelet lists with this claim, each with the IDs of our devices in it."""
    return {
        pod: ids
        for pod, entries in listing.items()
        if pod.namespace == claim.namespace
        if (ids := entries.get(CLAIM_MARK + claim.name, {}).get(OUR_CLAIMS))
    }
