"""A question that no kubelet has asked."""

from collections.abc import Collection, Mapping

from devplugin.model import Container, ContainerSpec, Grants, PodName, PodSpec
from devplugin.placement.records import ContainerRequest
from devplugin.resources import Resources


def first_request(
    wants: Mapping[str, int], free: Grants, strategy: str | None = None, holds: Grants | None = None
) -> ContainerRequest:
    """The first call for a pod of one container.

    `free` must have at least one of the resources, and enough of each that it has.
    """
    only = ContainerSpec(name="", wants=wants)
    spec = PodSpec(name=PodName("", ""), uid="", containers=(only,), strategy=strategy)
    resource, size = next(want for want in wants.items() if want[0] in free)
    container = Container(wants=wants, holds=holds or {}, pod_wants=wants, pod_spec=spec)
    return ContainerRequest(
        resource=resource, size=size, available=free[resource], container=container, free=free
    )


def free_ids(resources: Resources, busy: Collection[str] = (), *, sick_too: bool = False) -> Grants:
    """The advertised IDs of all but the `busy` devices."""
    return {
        resource: frozenset(
            entry.id
            for entry in advertised.entries.values()
            if entry.device.id not in busy and (entry.healthy or sick_too)
        )
        for resource, advertised in resources.placeable.items()
    }
