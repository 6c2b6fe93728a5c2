"""What we have granted, for the things that the kubelet's list leaves out.

It never shows an init container's devices, or the NICs that came along with an ID, and it may not
answer. The ledger only keeps a change of config from giving those away. No placement rests on it.
"""

from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct

from devplugin.model import Listing, PodName
from devplugin.model.pods import Specs

T = TypeVar("T")
_Key = tuple[str, str]  # a resource and an ID


class Claim(NamedTuple):
    resource: str
    id: str
    pod: PodName | None
    companions: frozenset[str]

    @property
    def candidate(self) -> str:
        return self.id.partition("::")[0]


class _Holder(Struct, frozen=True):
    pod: PodName | None
    uid: str | None = None


class SavedLedger(Struct, frozen=True):
    version: Literal[1]
    grants: list[tuple[_Holder, list[_Key]]]
    companions: list[tuple[frozenset[str], list[_Key]]]


class Ledger:
    def __init__(self, saved: SavedLedger | None = None) -> None:
        saved = saved or SavedLedger(1, [], [])
        self._grants = {key: holder for holder, keys in saved.grants for key in keys}
        # These stay until the ID is granted again, for a starting kubelet lists no pods.
        self._companions = {key: nics for nics, keys in saved.companions for key in keys}
        self._saved: SavedLedger | None = saved

    @property
    def saved(self) -> SavedLedger:
        if self._saved is None:
            self._saved = SavedLedger(1, _grouped(self._grants), _grouped(self._companions))
        return self._saved

    def granted(
        self,
        resource: str,
        ids: Set[str],
        pod: PodName | None,
        uid: str | None,
        nics: frozenset[str],
    ) -> None:
        self._saved = None
        for key in ((resource, each) for each in ids):
            self._grants[key] = _Holder(pod, uid)
            self._companions.pop(key, None)
            if nics:
                self._companions[key] = nics

    def update(self, listing: Listing, specs: Specs) -> None:
        def is_there(holder: _Holder) -> bool:
            if holder.pod is None or holder.pod not in listing:
                return False  # if it holds the ID, the list now says so
            spec = specs.get(holder.pod)
            return spec is None or (not spec.finished and holder.uid in (None, spec.uid))

        holders = set(self._grants.values())
        if gone := {holder for holder in holders if not is_there(holder)}:
            self.forget([key for key, holder in self._grants.items() if holder in gone])
        # With its UID noted, a pod cannot pass its grants on to a successor of the same name.
        named = {
            h: _Holder(h.pod, specs[h.pod].uid)
            for h in holders
            if h.pod and not h.uid and h.pod in specs
        }
        if named.keys() - gone:
            self._grants = {key: named.get(holder, holder) for key, holder in self._grants.items()}
            self._saved = None

    def forget(self, keys: Iterable[_Key]) -> None:
        for key in self._grants.keys() & keys:
            del self._grants[key]
            self._saved = None

    def claims_in(self, listing: Listing) -> Iterator[Claim]:
        """For a program that has only the one list."""
        self.update(listing, {})
        return self.claims(
            (resource, each, pod)
            for pod, containers in listing.items()
            for grants in containers.values()
            for resource, ids in grants.items()
            for each in ids
        )

    def claims(self, listed: Iterable[tuple[str, str, PodName]]) -> Iterator[Claim]:
        """The listed ones, and ours that the list lacks."""
        unlisted = dict(self._grants)
        for resource, held, pod in listed:
            unlisted.pop((resource, held), None)
            yield Claim(resource, held, pod, self._companions.get((resource, held), frozenset()))
        for key, holder in unlisted.items():
            yield Claim(*key, holder.pod, self._companions.get(key, frozenset()))


def _grouped(values: Mapping[_Key, T]) -> list[tuple[T, list[_Key]]]:
    groups: dict[T, list[_Key]] = {}
    for key, value in values.items():
        groups.setdefault(value, []).append(key)
    return list(groups.items())
