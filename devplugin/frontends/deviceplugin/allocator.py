"""Answers GetPreferredAllocation and Allocate.

An error from either fails the pod for good, and a stall blocks every admission on the node.
"""

import time
from collections.abc import Callable, Iterable, Sequence, Set

from devplugin.edits import ContainerEdits, describe_grant, edits_for, nri
from devplugin.frontends import Allocated, Answers, Decided, Denied
from devplugin.frontends.deviceplugin.identify import Identified, Identifier
from devplugin.frontends.deviceplugin.sequence import Admission
from devplugin.frontends.deviceplugin.service import Refused
from devplugin.model import Container
from devplugin.model.ids import is_share_id
from devplugin.model.snapshot import CORDONED
from devplugin.node.allocations import Allocation
from devplugin.node.conflicts import clashes
from devplugin.node.sandbox import Sandbox
from devplugin.node.state import Node, NodeState
from devplugin.node.store import AllocationStore
from devplugin.node.timeouts import NodeTimeouts
from devplugin.placement import ContainerRequest, NumaHint, from_plan
from devplugin.placement.companions import companions
from devplugin.resources import AdvertisedDevice, AdvertisedId


class Allocator:
    """The backend of every resource's gRPC service."""

    def __init__(
        self,
        node: Node,
        store: AllocationStore,
        identifier: Identifier,
        sandbox: Sandbox,
        answers: Answers,
        timeouts: NodeTimeouts,
        served: Callable[[], Set[str]],
        for_nri: bool = False,
    ) -> None:
        """`served` gives the resources that the kubelet is watching through us."""
        self._served, self._for_nri = served, for_nri
        self._node, self._store, self._identifier = node, store, identifier
        self._sandbox, self._answers, self._timeouts = sandbox, answers, timeouts
        self._admission: Admission | None = None
        self._answered_at, self._start_seconds = 0.0, timeouts.source_seconds
        # The kubelet may allocate an ID just as we withdraw it, and that pod must not fail.
        self._ever_advertised: dict[str, dict[str, AdvertisedId]] = {}
        node.subscribe(self._remember_ids)

    async def prefer(
        self, resource: str, available: Sequence[str], must_include: Sequence[str], size: int
    ) -> Sequence[str]:
        """GetPreferredAllocation: identify the container, read the node's state, place, answer."""
        started, required = time.monotonic(), frozenset(must_include)
        earlier = await self._begin_call()
        offered = self._checked_choice(resource, available, required, size)
        admission = await self._identify(earlier, resource, size, started)
        found = admission.found
        if pool := self._node.state.resources.pools.get(resource):  # any share is as good
            self._end_call(admission.after_preferred(resource, size, offered, None))
            rest = sorted(offered - required, key=lambda each: (each not in pool.entries, each))
            return [*required, *rest][:size]
        numa_hint = self._learn_from_available(resource, offered, required, found)

        state = self._node.state
        request = ContainerRequest(
            container=found.container,
            resource=resource,
            size=size,
            available=self._grantable(resource, offered, required, size),
            must_include=required,
            free=state.likely_free(),
            numa_hint=numa_hint,
            fallbacks=found.fallbacks,
        )
        if not (decision := admission.plan and from_plan(admission.plan, request)):
            seconds = self._timeouts.source_seconds_left(started)
            decision = await self._sandbox.decide(
                request, state.resources, state.strategies, seconds
            )

        self._end_call(admission.after_preferred(resource, size, request.available, decision))
        self._answers.add(Decided(decision, time.monotonic() - started, found.list_seconds))
        return decision.answer

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerEdits:
        """Allocate: record the grant, and tell the runtime what the container receives."""
        started, granted = time.monotonic(), frozenset(ids)
        earlier = await self._begin_call()
        self._check_known(resource, granted)
        if not ids or len(granted) < len(ids):
            raise Refused("Allocate needs at least one ID, and none twice")

        if earlier and earlier.is_granted_by(resource, granted):
            admission = earlier
        else:
            admission = await self._identify(earlier, resource, len(ids), started)
        container, decision = admission.found.container, admission.decision_on(resource)
        state, devices = self._node.state, self._devices(resource, granted)
        if why := _refusal(state, container, resource, granted, devices):
            self._answers.add(Denied(container, why))
            raise Refused(why)

        holds = self._identifier.record(resource, granted)
        along = companions(state.resources, container, holds)
        grant = describe_grant(state.resources, container, holds, along, resource, devices)
        edits = edits_for(grant, state.snapshot, state.config, state.cdi_names or frozenset())
        if self._for_nri:
            edits |= nri.annotated(grant)

        uid = container.pod_spec.uid if container.pod_spec else None
        extra_nics = frozenset(nic.id for nic in grant.nics) - {each.device.id for each in devices}
        await self._store.grant(
            Allocation(resource, granted, container.pod, uid, extra_nics, ours=True, mps=grant.mps)
        )
        state, seconds = self._node.state, time.monotonic() - started
        self._end_call(admission.after_allocate(holds, state, self._served()))
        self._answers.add(Allocated(container, holds, decision, state, seconds))
        return edits

    async def take_over(self) -> None:
        await self._store.take_over()

    async def _begin_call(self) -> Admission | None:
        """Returns the admission that the last call left, if that call succeeded and was recent."""
        earlier, self._admission = self._admission, None
        # After a restart, the first call gives the hardware and the API server a moment.
        seconds, self._start_seconds = self._start_seconds, 0
        await self._node.until_confirmed(seconds)
        is_recent = time.monotonic() - self._answered_at <= self._timeouts.next_call_seconds
        return earlier if is_recent else None

    def _end_call(self, admission: Admission) -> None:
        self._admission, self._answered_at = admission, time.monotonic()

    async def _identify(
        self, earlier: Admission | None, resource: str, size: int, started: float
    ) -> Admission:
        if earlier and earlier.goes_on_with(resource, size, self._store.specs):
            return earlier
        resources = self._node.state.resources
        return Admission(await self._identifier.identify(resource, size, resources, started))

    def _remember_ids(self, before: NodeState, now: NodeState) -> None:
        if now.resources is not before.resources or now.kept != before.kept:
            for resource, entries in now.device_lists().items():
                known = self._ever_advertised.setdefault(resource, {})
                for entry in entries:  # one that is only kept says less than it once did
                    if isinstance(entry, AdvertisedDevice) or entry.id not in known:
                        known[entry.id] = entry

    def _check_known(self, resource: str, ids: Iterable[str]) -> None:
        if strangers := set(ids).difference(self._ever_advertised.get(resource, ())):
            raise Refused(f"{resource} has no devices with the IDs {sorted(strangers)[:8]!r}")

    def _checked_choice(
        self, resource: str, available: Sequence[str], required: frozenset[str], size: int
    ) -> frozenset[str]:
        """The IDs to choose among. Unknown ones, an earlier plugin's, matter only if needed."""
        offered = required.union(self._ever_advertised.get(resource, {}).keys() & available)
        self._check_known(resource, required if len(offered) >= size else [*required, *available])
        if not max(1, len(required)) <= size <= len(offered):
            raise Refused(
                f"cannot choose {size} of {len(offered)} IDs, {len(required)} of them required"
            )
        return offered

    def _learn_from_available(
        self, resource: str, offered: frozenset[str], required: frozenset[str], found: Identified
    ) -> NumaHint:
        """Tells the store what the kubelet offers, and returns the topology hint that this implies.

        Under a hint the kubelet offers only those NUMA nodes' devices. So whole nodes that are
        missing are taken for a hint, and single devices for held.
        """
        state, container = self._node.state, found.container
        if (advertised := state.resources.placeable.get(resource)) is None:
            return None
        missing = state.allocations.likely_free(advertised) - offered
        nodes = advertised.numa_nodes(offered) if missing else frozenset()
        held = frozenset(each for each in missing if advertised.entries[each].numa_node in nodes)
        self._store.learn_available(resource, offered - required, held, found.listing)
        if missing - held and nodes:
            return nodes
        if container.pod_spec is None:
            return None  # the required IDs may as well be an init container's
        # When the hinted nodes have too few devices, the kubelet requires all of theirs.
        forced = required.difference(container.reusable.get(resource, ()))
        return advertised.numa_nodes(forced) or None

    def _grantable(
        self, resource: str, offered: frozenset[str], required: frozenset[str], size: int
    ) -> frozenset[str]:
        """The offered IDs without those held, unfit or unhealthy after all, if enough are left.

        An ID that the config has just withdrawn comes before one whose device has failed.
        """
        state, devices = self._node.state, self._devices(resource, offered)
        unfit = _unfit(state, resource, devices)
        safe = offered - state.allocations.held_ids(resource) - unfit.keys()
        sound = safe - {each.id for each in devices if each.device.id in state.resources.failed}
        advertised = state.resources.advertised.get(resource)
        healthy = safe & advertised.healthy_ids if advertised else safe
        choices = required | healthy, required | sound, required | safe
        return next((ids for ids in choices if len(ids) >= size), offered)

    def _devices(self, resource: str, ids: Iterable[str]) -> list[AdvertisedDevice]:
        """The entries behind these IDs, except a pool's, which stand for no device."""
        entries = map(self._ever_advertised[resource].__getitem__, ids)
        return [entry for entry in entries if isinstance(entry, AdvertisedDevice)]


def _unfit(state: NodeState, resource: str, devices: Sequence[AdvertisedDevice]) -> dict[str, str]:
    """Why no new pod may have each of these IDs that none may.

    The kubelet offers such an ID while it has an old list, as just after its holder has ended.
    """
    why = {
        each: f"another pod still holds {each}, under an earlier config"
        for each in clashes(state.allocations, state.resources, resource, devices)
    }
    for each in devices:
        condition = state.resources.conditions.get(each.device.id)
        if condition and condition.reason == CORDONED:
            why[each.id] = f"{each.name} is cordoned: {condition.detail}"
        elif each.device.id in state.resources.hidden:
            why[each.id] = f"{each.name} is hidden: {state.resources.left_out[each.device.id]}"
    return why


def _refusal(
    state: NodeState,
    container: Container,
    resource: str,
    ids: frozenset[str],
    devices: Sequence[AdvertisedDevice],
) -> str | None:
    """Why this Allocate must fail its pod, since to grant it would be worse."""
    if state.resources.by_claims:
        return f"this node now serves {resource} through DRA"
    advertised, pool = state.resources.placeable.get(resource), state.resources.pools.get(resource)
    if advertised and (why := advertised.refusal(ids)):
        return why
    if any(each.mib for each in devices) and not (advertised and ids <= advertised.entries.keys()):
        return f"{resource} has just changed its unit, or its GPUs"
    shares = filter(is_share_id, ids) if pool else ()
    if meaningless := ids.difference(shares, (each.id for each in devices)):
        return f"{resource} no longer has the ID {min(meaningless)}"
    if pool and not pool.usable:
        return f"every NIC of {resource} is out of service"
    unfit = _unfit(state, resource, devices)
    refused = unfit.keys() - container.reusable.get(resource, frozenset())
    return unfit[min(refused)] if refused else None
