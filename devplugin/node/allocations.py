"""Who holds which device, as a value, and the rules by which that changes.

The kubelet never says that a device is released, and its PodResources list is not the whole truth:
it omits init containers' devices, knows nothing of the NICs that came along with an ID, and is
empty while the kubelet starts. So a record ends on evidence, never on absence:

- the API server says that the pod has finished, or is gone;
- the kubelet grants the ID again;
- the kubelet offers the ID as available, and the holder is not known to run;
- a kubelet that has been up for a while keeps listing without the pod.

A claim's records are apart from all that, since a DRA driver is told when a claim is released.

Nothing here does I/O. `node.store` gathers the evidence, and keeps the records on disk.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from functools import cached_property
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from devplugin.model import Listing, Machine, PodName, Role, Specs
from devplugin.model.claims import OUR_CLAIMS, ClaimedSlot, ClaimName, listed_under
from devplugin.model.ids import candidate_of
from devplugin.model.pods import merged, peak
from devplugin.resources import AdvertisedResource, Pool, Resources

_NONE: frozenset[str] = frozenset()


class Allocation(Struct, frozen=True, omit_defaults=True):
    """Some IDs of one resource, and the pod that holds them. It is stored as it stands."""

    resource: str
    ids: frozenset[str]
    pod: PodName | None = None
    """None if no source could name it."""
    uid: str | None = None
    """The pod's, once the API server has told it. It tells a pod from a namesake."""
    companions: frozenset[str] = _NONE
    """The IDs of the NICs that came along: a pool's, or those that accompany GPUs."""
    ours: bool = False
    """Whether we granted it. If not, nothing is known of its companions."""
    listed: bool = False
    """Whether PodResources has ever shown these IDs. It never shows an init container's."""
    adopted: bool = False
    """Whether another plugin granted it, and we have served its resource since."""
    mps: bool = False
    """Whether we granted it as replicas under MPS. Time-sliced ones have the same IDs."""
    claimed: ClaimedSlot | None = None
    """The slot that we have put this one device behind. `pod` is then the first to use it."""

    @property
    def is_of_our_claims(self) -> bool:
        """Also true where the records were lost, and only the kubelet's list tells of the claim."""
        return self.claimed is not None or self.resource == OUR_CLAIMS

    def is_of_other_api(self, resources: Resources) -> bool:
        """Whether it is a claim's under the device plugin, or a device plugin's under DRA."""
        return bool(self.claimed) != resources.by_claims

    @property
    def candidates(self) -> set[str]:
        return {candidate_of(each) for each in self.ids}

    def holders(self, listing: Listing) -> list[PodName]:
        """Its pod; or, since pods can share a claim, those that the kubelet lists with that."""
        claim = self.claimed.claim if self.claimed else None
        return (claim and list(listed_under(claim, listing))) or ([self.pod] if self.pod else [])

    def devices(self, machine: Machine) -> set[str]:
        """The IDs of the physical devices that it holds."""
        owned = {machine.owners[each] for each in self.candidates if each in machine.owners}
        return owned | self.companions


class Evidence(Struct, frozen=True, kw_only=True, dict=True):
    """What the kubelet and the API server said when they were last asked."""

    listing: Listing | None
    """None if PodResources gave no answer."""
    specs: Specs
    api_away: bool = False
    """Whether there is an API server, and it is not being heard. Then `specs` may be old."""
    gone: Set[str] = _NONE
    """The UIDs of pods that the API server has denied having."""
    earlier: Set[Allocation]
    """The records that existed before they were asked. The answers say nothing of later ones."""
    time: float
    kubelet_settled: bool
    """Whether the kubelet has been up for long enough to know all its pods."""
    served: Set[str] = _NONE
    """The resources that the config has us serve."""

    def finished(self, pod: PodName | None) -> bool:
        """Whether the pod that has this name now has finished. An old spec may be a namesake's."""
        spec = self.specs.get(pod) if pod else None
        return spec is not None and spec.finished and not self.api_away

    @cached_property
    def shown(self) -> Mapping[tuple[PodName | None, str], frozenset[str]]:
        """The IDs that the list shows, by pod and resource."""
        return {
            (pod, resource): ids
            for pod, containers in (self.listing or {}).items()
            for resource, ids in merged(containers.values()).items()
        }

    @cached_property
    def may_lack_pods(self) -> bool:
        """Whether the list looks like that of a kubelet that has yet to hear of its pods.

        One that starts while the API server is away lists only static pods for as long as it lasts.
        """
        running = {pod for pod, spec in self.specs.items() if spec.wants_devices and spec.running}
        if running and running.isdisjoint(self.listing or ()):
            return True
        return self.api_away and not self.shown


class Allocations(Struct, frozen=True, kw_only=True):
    """Every allocation on the node, under any resource, whichever plugin granted it."""

    records: frozenset[Allocation] = frozenset()
    unlisted_since: Mapping[Allocation, float] = field(default_factory=dict)
    """The records whose pod the last list lacked, each with the time from which that counts.

    While lists prove nothing, as a starting kubelet's, that time is infinitely far off.
    """
    stale: frozenset[tuple[PodName, str, str]] = frozenset()
    """Pods, resources and IDs that are listed yet available: kubelets to 1.31 list dead pods."""

    def by_device(self, machine: Machine) -> dict[str, list[Allocation]]:
        """The allocations that hold each physical device, by its ID."""
        found: dict[str, list[Allocation]] = {}
        for record in self.records:
            for device in record.devices(machine):
                found.setdefault(device, []).append(record)
        return found

    def held_ids(self, resource: str) -> frozenset[str]:
        return _ids(self.records, resource)

    def free(self, advertised: AdvertisedResource | Pool) -> frozenset[str]:
        """The healthy IDs that nobody holds."""
        return advertised.healthy_ids - self.held_ids(advertised.resource)

    def likely_free(self, advertised: AdvertisedResource | Pool) -> frozenset[str]:
        """The IDs that the kubelet is expected to offer next, for a plan to look ahead with.

        This believes a single list, since a wrong guess costs only a worse placement.
        """
        listed = self.records - self.unlisted_since.keys()
        return advertised.healthy_ids - _ids(listed, advertised.resource)

    def after_grant(self, granted: Allocation) -> Self:
        """With a new allocation, which takes its IDs from whoever had them."""
        # A container that reuses part of an init container's grant is in the same pod. If we are
        # not sure which that is, one record for both lets the list tell us.
        for earlier in self._never_listed(granted.resource, granted.ids):
            if earlier.uid is None and granted.ids < earlier.ids:
                companions = granted.companions | earlier.companions
                granted = replace(granted, ids=earlier.ids, companions=companions)
        records = _less(self.records, granted.resource, granted.ids) | {granted}
        # The new holder may be the namesake of a dead pod that is still listed.
        stale = {
            (pod, resource, each)
            for pod, resource, each in self.stale
            if resource != granted.resource
            or each not in granted.ids
            or granted.pod not in (None, pod)
        }
        return replace(self, records=records, stale=frozenset(stale))

    def after_claims(self, claims: Collection[ClaimName], prepared: Iterable[Allocation]) -> Self:
        """With these records in place of any that these claims had."""
        others = (r for r in self.records if not r.claimed or r.claimed.claim not in claims)
        records = {*others, *prepared}
        return replace(self, records=_less(records, OUR_CLAIMS, _claimed_ids(records)))

    def after_available(
        self,
        resource: str,
        available: frozenset[str],
        unavailable: frozenset[str],
        listing: Listing | None,
        specs: Specs,
    ) -> Self:
        """With what GetPreferredAllocation reveals of the kubelet's own books.

        These can be wrong: a List during an Allocate makes a kubelet forget that reservation.
        So an ID whose holder is known to run stays held, though it is offered as `available`.
        """
        in_doubt = {
            record
            for record in self.records
            if record.resource == resource
            and not record.claimed
            and not _is_known_to_run(record, listing, specs)
        }
        records = (self.records - in_doubt) | _less(in_doubt, resource, available)
        # What is neither available nor in our books is held by someone that no list shows, such as
        # an init container that another plugin served.
        if unrecorded := unavailable - self.held_ids(resource):
            records |= {Allocation(resource, unrecorded)}
        still_stale = {
            (pod, name, each)
            for pod, name, each in self.stale
            if name != resource or each not in unavailable
        }
        newly_stale = {
            (r.pod, resource, each) for r in in_doubt if r.pod for each in r.ids & available
        }
        return replace(self, records=records, stale=frozenset(still_stale | newly_stale))

    def after_evidence(self, evidence: Evidence, absence_seconds: float) -> Self:
        """Ends the records that the evidence ends, and adds what only the kubelet's list has."""
        shown = evidence.shown
        records = {r for r in self.records if r.claimed or r not in evidence.earlier}
        unlisted_since: dict[Allocation, float] = {}
        for record in self.records - records:
            is_shown = not record.ids.isdisjoint(shown.get((record.pod, record.resource), ()))
            if _has_ended(record, evidence, is_shown):
                continue
            if is_shown:
                records.add(_confirmed(record, evidence))
            elif (since := self._omitted_since(record, evidence)) is None:
                records.add(record)
            elif evidence.listing is None or evidence.time - since < absence_seconds:
                records.add(record)
                unlisted_since[record] = since
        if evidence.listing is None:
            return replace(self, records=frozenset(records), unlisted_since=unlisted_since)

        stale = frozenset(
            (pod, resource, each)
            for pod, resource, each in self.stale
            if each in shown.get((pod, resource), ())
        )
        for found in list(self._only_listed(records, stale, evidence)):
            unnamed = {record for record in records if record.pod is None}
            records = (records - unnamed) | _less(unnamed, found.resource, found.ids) | {found}
        # The list shows our claims too, and may be from before one was released.
        known = _less(records, OUR_CLAIMS, _claimed_ids(self.records | evidence.earlier))
        return replace(self, records=known, unlisted_since=unlisted_since, stale=stale)

    def _omitted_since(self, record: Allocation, evidence: Evidence) -> float | None:
        """For a record whose IDs are not shown: since when its pod is missing, if it is."""
        since = self.unlisted_since.get(record)
        if evidence.listing is None:
            return since
        if not self._is_omitted(record, evidence.listing, evidence.specs):
            # A namesake seems to have its pod's place, but only the API server can confirm that.
            spec = evidence.specs.get(record.pod) if record.pod else None
            return math.inf if spec and record.uid not in (None, spec.uid) else None
        if not evidence.kubelet_settled or evidence.may_lack_pods:
            return math.inf
        return evidence.time if since is None else min(since, evidence.time)

    def _is_omitted(self, record: Allocation, listing: Listing, specs: Specs) -> bool:
        """Whether a list that does not show the record's IDs lacks its holder too."""
        if record.pod:
            return record.listed or record.pod not in listing  # if listed before, it is a namesake
        resource = record.resource
        for spec in (specs[pod] for pod in listing.keys() & specs.keys()):
            hides_devices = any(
                c.role is not Role.APP and resource in c.wants for c in spec.containers
            )
            recorded = _ids((each for each in self.records if each.pod == spec.name), resource)
            if hides_devices and not spec.finished and len(recorded) < peak(spec)[resource]:
                return False  # this pod's init container may be the holder
        return True

    def _only_listed(
        self,
        records: Set[Allocation],
        stale: Set[tuple[PodName, str, str]],
        evidence: Evidence,
    ) -> Iterator[Allocation]:
        """Records for the listed IDs that have none under that pod's name."""
        later = self.records - evidence.earlier
        for (pod, resource), ids in evidence.shown.items():
            ids -= _ids((r for r in records if r.pod == pod or r in later), resource)
            ids = frozenset(each for each in ids if (pod, resource, each) not in stale)
            if not ids or evidence.finished(pod):
                continue
            # We may have granted them to a pod that we could not name, or took for another.
            grants = self._never_listed(resource, ids)
            ids = ids.union(*(record.ids for record in grants))
            companions = _NONE.union(*(record.companions for record in grants))
            ours, mps = any(each.ours for each in grants), any(each.mps for each in grants)
            found = Allocation(resource, ids, pod, None, companions, ours, mps=mps)
            yield _confirmed(found, evidence)

    def _never_listed(self, resource: str, ids: Set[str]) -> list[Allocation]:
        """The records with any of these IDs whose holder no list has confirmed."""
        return [
            record
            for record in self.records
            if record.resource == resource and record.ids & ids and not record.listed
        ]


def _has_ended(record: Allocation, evidence: Evidence, is_shown: bool) -> bool:
    """Whether the API server says that the holder has finished, or is gone."""
    if record.uid is None:  # such as one that was listed before the API server had answered
        return record.listed and evidence.finished(record.pod)
    if record.uid in evidence.gone:
        return not is_shown  # a pod that is gone yet shown is a static pod, or a namesake
    spec = evidence.specs.get(record.pod) if record.pod else None
    return spec is not None and spec.finished and spec.uid == record.uid


def _confirmed(record: Allocation, evidence: Evidence) -> Allocation:
    """A record that the list shows, with the UID of the pod that now has its pod's name."""
    spec = evidence.specs.get(record.pod) if record.pod else None
    needs_uid = record.uid is None or record.uid in evidence.gone
    uid = spec.uid if needs_uid and spec and not spec.finished else record.uid
    adopted = record.adopted or (not record.ours and record.resource in evidence.served)
    return replace(record, uid=uid, listed=True, adopted=adopted)


def _is_known_to_run(record: Allocation, listing: Listing | None, specs: Specs) -> bool:
    spec = specs.get(record.pod) if record.pod else None
    if spec is None or spec.finished or record.uid not in (None, spec.uid):
        return False
    if listing is None:
        return True
    # Our watch may lag behind a deletion, and a pod that was rejected half way looks Pending.
    return spec.name in listing and (spec.running or any(listing[spec.name].values()))


def _ids(records: Iterable[Allocation], resource: str) -> frozenset[str]:
    return _NONE.union(*(record.ids for record in records if record.resource == resource))


def _claimed_ids(records: Iterable[Allocation]) -> frozenset[str]:
    return _NONE.union(*(record.ids for record in records if record.claimed))


def _less(records: Iterable[Allocation], resource: str, ids: Set[str]) -> frozenset[Allocation]:
    """The records without these IDs. One that has no other is dropped."""
    trimmed = (
        replace(record, ids=record.ids - ids)
        if record.resource == resource and not record.ids.isdisjoint(ids)
        else record
        for record in records
    )
    return frozenset(record for record in trimmed if record.ids)
