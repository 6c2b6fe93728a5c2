"""Which IDs are free. The kubelet says so for the resource that it asks about, and no other."""

from devplugin.model import Listing, PodName
from devplugin.model.pods import Specs
from devplugin.node.ledger import Claim, Ledger
from devplugin.resources import AdvertisedResource, Pool

_Claim = tuple[PodName, str]


class Holdings:
    def __init__(self, ledger: Ledger | None = None) -> None:
        self.ledger = ledger or Ledger()
        self.listed = False
        """Whether PodResources has ever answered."""
        self._pods: set[PodName] = set()
        self._claims: dict[str, set[_Claim]] = {}
        self._released: dict[str, set[_Claim]] = {}
        """Still listed, as older kubelets list dead pods, but since seen to be available."""
        self._withheld: dict[str, set[str]] = {}
        """Held by nobody that we know, such as an init container from before our restart."""

    def update(self, listing: Listing, given: Listing, specs: Specs) -> None:
        self._claims, self.listed = {}, True
        for source in listing, given:
            for pod, containers in source.items():
                for grants in containers.values():
                    if grants and not ((spec := specs.get(pod)) and spec.finished):
                        for resource, ids in grants.items():
                            self._claims.setdefault(resource, set()).update([(pod, i) for i in ids])
        for resource, released in self._released.items():
            released &= self._claims.get(resource, set())
        if not listing.keys() >= self._pods:
            self._withheld.clear()  # the pod that went may have been their holder
        self._pods = set(listing)
        self.ledger.update(listing, specs)

    def allocated(self, resource: str, ids: frozenset[str], pod: PodName | None) -> None:
        if pod is None:
            self._withheld.setdefault(resource, set()).update(ids)
            # It may be the successor of a pod of the same name, whose claims were released.
            self._released[resource] = {
                c for c in self._released.get(resource, ()) if c[1] not in ids
            }
        else:
            self._claims.setdefault(resource, set()).update((pod, i) for i in ids)
            self._released.get(resource, set()).difference_update((pod, i) for i in ids)

    def claims(self) -> list[Claim]:
        """Under every resource, ours or not."""
        listed = ((r, i, pod) for r in self._claims for pod, i in self._current(r))
        return list(self.ledger.claims(listed))

    def _current(self, resource: str) -> set[_Claim]:
        return self._claims.get(resource, set()) - self._released.get(resource, set())

    def free(self, advertised: AdvertisedResource | Pool) -> frozenset[str]:
        taken = {held for _, held in self._current(advertised.resource)}
        taken.update(self._withheld.get(advertised.resource, ()))
        return frozenset(
            i for i, entry in advertised.entries.items() if entry.healthy and i not in taken
        )

    def correct(
        self,
        advertised: AdvertisedResource,
        available: frozenset[str],
        must_include: frozenset[str],
    ) -> frozenset[int | None] | None:
        """Learns from the kubelet's own list. Returns the NUMA nodes that it seems confined to.

        Under a topology hint `available` holds only those nodes' devices, so whole nodes missing
        are taken for a hint, and single devices for held.
        """
        resource, spare = advertised.resource, available - must_include
        stale = [claim for claim in self._claims.get(resource, ()) if claim[1] in spare]
        self._released.setdefault(resource, set()).update(stale)
        withheld = self._withheld.setdefault(resource, set())
        withheld -= spare
        self.ledger.forget((resource, each) for each in spare)
        missing = self.free(advertised) - available
        if not missing:
            return None
        nodes = frozenset(
            advertised.entries[i].numa_node for i in available if i in advertised.entries
        )
        inside = {i for i in missing if advertised.entries[i].numa_node in nodes}
        withheld |= inside
        return nodes if missing - inside else None
