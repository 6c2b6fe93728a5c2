"""Tells when a call is certain to be for the same container as the one before.

Such a call needs no list. Each list draws on a rate limit that all agents on the node share, and
one that lands during an Allocate can make the kubelet forget that reservation.
"""

from collections.abc import Collection, Mapping, Set
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from devplugin.frontends.deviceplugin.identify import Identified
from devplugin.model import Grants, Specs
from devplugin.node.state import NodeState
from devplugin.placement import Decision


class Admission(Struct, frozen=True):
    """One container's calls so far, and which may come next."""

    found: Identified
    plan: Decision | None = None
    """The latest decision. It has the container's other resources too."""
    asked: tuple[str, int, frozenset[str]] | None = None
    """After GetPreferredAllocation: its resource, its size and the IDs to choose among."""
    due: Mapping[str, int] = field(default_factory=dict)
    """After Allocate: what the kubelet will ask for next, unless it may reject the pod instead."""

    def after_preferred(
        self, resource: str, size: int, available: frozenset[str], decision: Decision | None
    ) -> Self:
        return replace(self, plan=decision or self.plan, asked=(resource, size, available), due={})

    def after_allocate(self, holds: Grants, state: NodeState, served: Set[str]) -> Self:
        """No call tells us that the kubelet has rejected a pod half way, and the next pod's first
        call can look just like this one's second. But it rejects only for a resource that is short,
        or whose plugin fails. So the rest is due only if all of it is free, and among the
        resources that the kubelet is being `served` by us.
        """
        container, advertised = self.found.container, state.resources.advertised
        rest = {r: size for r, size in container.wants.items() if r not in holds}
        ours = advertised.keys() & served

        def is_there(resource: str) -> bool:
            free = state.allocations.likely_free(advertised[resource])
            return len(free.union(container.reusable.get(resource, ()))) >= rest[resource]

        is_known = container.pod_spec and not container.presumed
        is_certain = is_known and rest.keys() <= ours and all(map(is_there, rest))
        found = Identified(replace(container, holds=holds), (), self.found.listing)
        return replace(self, found=found, asked=None, due=rest if is_certain else {})

    def goes_on_with(self, resource: str, size: int, specs: Specs) -> bool:
        """Whether this is the container's first call for a further resource."""
        pod = self.found.container.pod_spec
        now = specs.get(pod.name) if pod else None
        is_waiting = bool(pod and now and now.uid == pod.uid and now.awaiting_admission)
        return is_waiting and self.due.get(resource) == size

    def is_granted_by(self, resource: str, ids: Collection[str]) -> bool:
        """Whether this Allocate follows the last GetPreferredAllocation, which may be skipped."""
        if self.asked is None:
            return False
        return self.asked[:2] == (resource, len(ids)) and self.asked[2].issuperset(ids)

    def decision_on(self, resource: str) -> Decision | None:
        """The answer to GetPreferredAllocation for this resource, if there was one."""
        return self.plan if self.plan and self.plan.request.resource == resource else None
