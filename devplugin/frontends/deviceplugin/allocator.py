"""Answers GetPreferredAllocation and Allocate. An error here kills a pod; a stall, the node."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from devplugin.daemon.reporter import Reporter
from devplugin.edits import ContainerEdits, edits_for
from devplugin.edits.grant import grant
from devplugin.frontends.deviceplugin import Refused
from devplugin.frontends.deviceplugin.admissions import Admissions
from devplugin.model import Container
from devplugin.node.conflicts import clashes
from devplugin.node.node import Node
from devplugin.node.sandbox import Sandbox
from devplugin.node.timeouts import seconds_to_wait
from devplugin.placement import ContainerRequest, Decision
from devplugin.resources import AdvertisedDevice, AdvertisedResource

_ALLOCATE_FOLLOWS_SECONDS = 1


class Allocator:
    def __init__(
        self, node: Node, admissions: Admissions, sandbox: Sandbox, reporter: Reporter
    ) -> None:
        self._node, self._admissions = node, admissions
        self._sandbox, self._reporter = sandbox, reporter
        self._answered: tuple[Decision, float] | None = None

    async def prefer(
        self, resource: str, available: Sequence[str], must_include: Sequence[str], size: int
    ) -> Sequence[str]:
        started = time.monotonic()
        must = frozenset(must_include)
        ids = must.union(self._node.ever_advertised.get(resource, {}).keys() & available)
        self._check_known(resource, must if len(ids) >= size else [*must, *available])
        if not max(1, len(must)) <= size <= len(ids):
            raise Refused(f"cannot choose {size} of {len(ids)} IDs, {len(must)} of them required")

        if resource in self._node.resources.pools:
            return [*must, *sorted(ids - must)][:size]

        found = await self._admissions.find(resource, size, self._node.resources, started)
        holdings, resources = self._admissions.holdings, self._node.resources.placeable
        hint = None
        if advertised := resources.get(resource):
            hint = holdings.correct(advertised, ids, must) or _numa_hint(
                found.container, advertised, must
            )
        if len(safe := must | ids - self._clashes(resource, ids)) >= size:
            ids = safe
        request = ContainerRequest(
            resource=resource,
            size=size,
            available=ids,
            must_include=must,
            container=found.container,
            free={name: holdings.free(each) for name, each in resources.items()},
            numa_hint=hint,
            fallbacks=found.fallbacks,
        )
        decision = await self._sandbox.decide(
            request, self._node.resources, self._node.strategies, seconds_to_wait(started)
        )

        now = time.monotonic()
        self._answered = decision, now
        report = self._reporter.decided  # once the answer has left
        asyncio.get_running_loop().call_soon(report, decision, now - started, found.list_seconds)
        return decision.answer

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerEdits:
        started, granted = time.monotonic(), frozenset(ids)
        self._check_known(resource, granted)
        if not ids or len(granted) < len(ids):
            raise Refused("Allocate needs at least one ID, and none twice")

        if decision := self._decision_for(resource, granted):
            container = decision.request.container
        else:
            found = await self._admissions.find(resource, len(ids), self._node.resources, started)
            container = found.container
        node, entries = self._node, self._entries(resource, granted)
        if why := self._refusal(resource, granted, entries):
            asyncio.get_running_loop().call_soon(self._reporter.refused, container, why)
            raise Refused(why)
        holds = self._admissions.record(container, resource, granted)

        carried = grant(node.resources, container, holds, resource, entries)
        extra = frozenset(nic.id for nic in carried.nics) - {e.device.id for e in entries}
        uid = container.pod_spec.uid if container.pod_spec else None
        self._admissions.holdings.ledger.granted(resource, granted, container.pod, uid, extra)
        if (
            not (offered := node.resources.advertised.get(resource))
            or granted - offered.entries.keys()
        ):
            node.refresh()  # its new IDs must not be given as well
        handover = edits_for(carried, node.snapshot, node.config, node.resolvable or frozenset())
        report, seconds = self._reporter.allocated, time.monotonic() - started
        asyncio.get_running_loop().call_soon(report, container, holds, decision, seconds)
        return handover

    def _entries(self, resource: str, ids: Iterable[str]) -> list[AdvertisedDevice]:
        listed = map(self._node.ever_advertised[resource].__getitem__, ids)
        return [entry for entry in listed if isinstance(entry, AdvertisedDevice)]

    def _clashes(self, resource: str, ids: Iterable[str]) -> set[str]:
        return clashes(self._admissions.holdings.claims(), resource, self._entries(resource, ids))

    def _refusal(
        self, resource: str, ids: frozenset[str], entries: Sequence[AdvertisedDevice]
    ) -> str | None:
        resources = self._node.resources
        if (advertised := resources.placeable.get(resource)) and (why := advertised.refusal(ids)):
            return why
        if any(entry.mib for entry in entries) and not (
            advertised and ids <= advertised.entries.keys()
        ):
            return f"{resource} has just changed its unit, or its GPUs"
        if len(entries) < len(ids) and resource not in resources.pools:
            return f"{resource} has just stopped being a pool"
        if clashing := self._clashes(resource, ids):
            return f"another pod still holds {min(clashing)}, under an earlier config"
        return None

    def _decision_for(self, resource: str, ids: frozenset[str]) -> Decision | None:
        """The kubelet may skip the question, and is free to ignore the answer."""
        answered, self._answered = self._answered, None
        if answered is None or time.monotonic() - answered[1] > _ALLOCATE_FOLLOWS_SECONDS:
            return None
        asked = answered[0].request
        same = (asked.resource, asked.size) == (resource, len(ids)) and ids <= asked.available
        return answered[0] if same else None

    def _check_known(self, resource: str, ids: Iterable[str]) -> None:
        if strangers := set(ids).difference(self._node.ever_advertised.get(resource, ())):
            raise Refused(f"{resource} has no devices with the IDs {sorted(strangers)[:8]!r}")


def _numa_hint(
    container: Container, advertised: AdvertisedResource, must_include: frozenset[str]
) -> frozenset[int | None] | None:
    """When the hinted NUMA nodes have too few devices, the kubelet requires all of theirs."""
    if container.pod_spec is None:
        return None  # they may as well be an init container's
    aligned = must_include.difference(container.reusable.get(advertised.resource, ()))
    return (
        frozenset(advertised.entries[i].numa_node for i in aligned if i in advertised.entries)
        or None
    )
