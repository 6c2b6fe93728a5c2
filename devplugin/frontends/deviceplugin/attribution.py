"""Works out which container the kubelet is admitting, for no call names one.

Admissions are serial, and PodResources lists a pod from the start of its admission. So a pod that
was absent from the previous list is the one being admitted, and without a newcomer it is still
the last one. Within a pod the kubelet goes container by container, but never lists an init
container, so the Allocate calls are counted here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from devplugin.model import ContainerSpec, Grants, Listing, PodName, PodSpec
from devplugin.model.pods import Container, Specs
from devplugin.node.timeouts import SAME_CONTAINER_SECONDS

_MOST_FETCHES = 8


@dataclass
class _Progress:
    """What Allocate has given to one pod so far."""

    uid: str
    given: dict[str, dict[str, frozenset[str]]] = field(default_factory=dict)  # by container


class Attribution:
    """What has been seen of the admissions so far. A `listing` of None is a list that failed."""

    def __init__(self) -> None:
        self._gpu_resources: Sequence[str] = ()
        self._nic_resource = ""
        self._progress: dict[PodName, _Progress] = {}
        self._listed: dict[PodName, str | None] | None = None  # last time, with the UID if known
        self._last = Container(wants={})
        self._run: dict[str, frozenset[str]] = {}  # what the last container has been given
        self._run_time = 0.0
        self._ratio = 1, 1  # GPUs to NICs, of the last container that held both

    def pair(self, gpu_resources: Sequence[str], nic_resource: str) -> None:
        """A container without a spec is guessed to want these NICs, and GPUs of one of these."""
        self._gpu_resources, self._nic_resource = gpu_resources, nic_resource

    def specs_to_fetch(
        self, listing: Listing, specs: Specs, resource: str, size: int
    ) -> list[PodName]:
        """The pods whose specs could change the answer of `identify`."""
        new = self._newcomers(listing, specs)
        candidates = {
            container.pod for container in self._candidates(listing, specs, resource, size)
        }
        if candidates & new:
            return []
        missing = [pod for pod in new if pod not in specs]
        if not missing and not candidates and not self._continues(resource, new):
            # Perhaps a pod has taken the name of one that the watch has not yet seen go.
            missing = [pod for pod in listing if _is_missing_or_stale(specs.get(pod), listing[pod])]
        return sorted(missing, key=lambda pod: any(listing[pod].values()))[:_MOST_FETCHES]

    def identify(
        self, listing: Listing | None, specs: Specs, resource: str, size: int, now: float
    ) -> Container:
        """The container that this call is for. It becomes the one that `record` is about."""
        if now - self._run_time > SAME_CONTAINER_SECONDS:
            self._run = {}
        if listing is None:
            container = replace(self._unlisted(specs, resource, size), presumed=True)
        else:
            container = self._among_listed(listing, specs, resource, size)
            self._listed = {pod: spec.uid if (spec := specs.get(pod)) else None for pod in listing}
            self._progress = {pod: p for pod, p in self._progress.items() if pod in listing}
        self._last, self._run = container, dict(container.holds)
        self._run_time = now
        return container

    def record(self, resource: str, ids: frozenset[str], now: float) -> Grants:
        """Notes an Allocate for the container last identified, and returns all that it holds."""
        self._run[resource], self._run_time = ids, now
        if (gpu := self._gpu_resource(self._run)) in self._run and self._nic_resource in self._run:
            self._ratio = len(self._run[gpu]), len(self._run[self._nic_resource])
        spec, each = self._last.pod_spec, self._last.spec
        if spec and each:
            if spec.name not in self._progress or self._progress[spec.name].uid != spec.uid:
                self._progress[spec.name] = _Progress(spec.uid)
            self._progress[spec.name].given.setdefault(each.name, {})[resource] = ids
        return dict(self._run)

    def _gpu_resource(self, known: Iterable[str]) -> str:
        """The GPU resource among those `known` of a container, or else the node's first."""
        return next((r for r in (*known, *self._gpu_resources) if r in self._gpu_resources), "")

    def _among_listed(self, listing: Listing, specs: Specs, resource: str, size: int) -> Container:
        """The container, preferring a pod that is new in the kubelet's list."""
        new = self._newcomers(listing, specs)
        best = max(
            self._candidates(listing, specs, resource, size),
            key=lambda s: (s.pod in new, s.pod == self._last.pod, s.pod not in self._progress),
            default=None,
        )
        strangers = [pod for pod in new if pod not in specs]
        # A newcomer without a spec outranks an older pod, which may be one that was rejected.
        if best and (best.pod in new or not strangers):
            return best
        if self._continues(resource, new):
            several = self._last.pod is not None and len(listing.get(self._last.pod, ())) > 1
            return self._guess(self._last.pod, self._run, resource, size, maybe_sibling=several)
        # It is a new container. Name its pod if only one can be meant.
        possible = [pod for pod in strangers if _lacks(listing[pod], resource)]
        if not new and (last := self._last.pod) and last in listing and last not in specs:
            possible = [last]
        return self._guess(possible[0] if len(possible) == 1 else None, {}, resource, size)

    def _unlisted(self, specs: Specs, resource: str, size: int) -> Container:
        """The container, without the kubelet's list: known only if just one waiting pod fits."""
        waiting = list(self._candidates(dict.fromkeys(specs, _NOTHING), specs, resource, size))
        if self._run and (same := [s for s in waiting if s.pod == self._last.pod]):
            return same[0]
        if len(waiting) == 1 and waiting[0].pod not in self._progress:
            return waiting[0]
        holds = self._run if self._continues(resource, set()) else {}
        return self._guess(None, holds, resource, size)

    def _newcomers(self, listing: Listing, specs: Specs) -> set[PodName]:
        before = self._listed or {}
        return {
            pod
            for pod in listing
            if pod not in before
            or (before[pod] is not None and pod in specs and specs[pod].uid != before[pod])
        }

    def _continues(self, resource: str, new: set[PodName]) -> bool:
        """Whether this looks like the next call for a container whose spec is unknown."""
        return not new and not self._last.pod_spec and bool(self._run) and resource not in self._run

    def _candidates(
        self, listing: Listing, specs: Specs, resource: str, size: int
    ) -> Iterator[Container]:
        """Each waiting pod's next container, if it asks for just this much of this resource."""
        for pod, listed in listing.items():
            spec = specs.get(pod)
            if spec is None or not spec.awaiting_admission:
                continue
            progress = self._progress.get(pod)
            given = progress.given if progress and progress.uid == spec.uid else {}
            held = {
                name: {**listed.get(name, {}), **given.get(name, {})} for name in {*listed, *given}
            }
            each = _next_container(spec, held, resource)
            if each and each.wants[resource] == size:
                yield Container.of(spec, each, held)

    def _guess(
        self,
        pod: PodName | None,
        holds: Grants,
        resource: str,
        size: int,
        maybe_sibling: bool = False,
    ) -> Container:
        """A container without a spec, taken to want GPUs and NICs in the ratio last seen."""
        wants, gpu_resource = {resource: size}, self._gpu_resource([resource, *holds])
        gpus, nics = self._ratio
        if resource == gpu_resource:
            wants.setdefault(self._nic_resource, max(1, round(size * nics / gpus)))
        elif resource == self._nic_resource:
            wants.setdefault(gpu_resource, max(1, round(size * gpus / nics)))
        if maybe_sibling and any(len(ids) < wants.get(held, 0) for held, ids in holds.items()):
            # Too few to be this container's own, perhaps. A plan that grows from them suits both.
            return Container(wants=wants, reusable=dict(holds), pod_wants=wants, pod=pod)
        wants |= {held: len(ids) for held, ids in holds.items()}
        return Container(wants=wants, holds=dict(holds), pod_wants=wants, pod=pod)


_NOTHING: Mapping[str, Grants] = {}


def _next_container(
    spec: PodSpec, held: Mapping[str, Grants], resource: str
) -> ContainerSpec | None:
    """The pod's next container that will ask for `resource`.

    All before the last one that holds anything are done, even if we never saw them.
    """
    started = [n for n, each in enumerate(spec.containers) if held.get(each.name)]
    for each in spec.containers[max(started, default=0) :]:
        if resource in each.wants and resource not in held.get(each.name, ()):
            return each
    return None


def _lacks(containers: Mapping[str, Grants], resource: str) -> bool:
    return not containers or any(resource not in grants for grants in containers.values())


def _is_missing_or_stale(spec: PodSpec | None, listed: Mapping[str, Grants]) -> bool:
    if spec is None:
        return True
    return not any(listed.values()) and any(each.wants for each in spec.containers)
