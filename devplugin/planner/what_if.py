"""A question that no kubelet has asked."""

from collections.abc import Collection, Mapping

from devplugin.admission import Subject
from devplugin.model import Container, Grants, PodName, PodSpec
from devplugin.offers import Offers
from devplugin.planner.records import Question


def question(
    wants: Mapping[str, int], free: Grants, strategy: str | None = None, holds: Grants | None = None
) -> Question:
    """The first call for a pod of one container.

    `free` must have at least one of the resources, and enough of each that it has.
    """
    container = Container(name="", wants=wants)
    spec = PodSpec(name=PodName("", ""), uid="", containers=(container,), strategy=strategy)
    resource, size = next(want for want in wants.items() if want[0] in free)
    subject = Subject(wants=wants, holds=holds or {}, pod_wants=wants, spec=spec)
    return Question(
        resource=resource, size=size, available=free[resource], subject=subject, free=free
    )


def free_ids(offers: Offers, busy: Collection[str] = (), *, sick_too: bool = False) -> Grants:
    """The advertised IDs of all but the `busy` devices."""
    return {
        resource: frozenset(
            entry.id
            for entry in offer.entries.values()
            if entry.device.id not in busy and (entry.healthy or sick_too)
        )
        for resource, offer in offers.resources.items()
    }
