"""What `devplugin nodes` shows. These fields are its JSON keys: add to them, but change none."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from devplugin.extender.cache import NO_REPORT, CachedNode, ClusterCache, NodeManifest
from devplugin.extender.verdict import (
    CannotTell,
    Fit,
    FreeDevices,
    Judge,
    PodRequest,
    Verdict,
    scores,
)
from devplugin.kube.manifests import quantity
from devplugin.model import NoFit, Role
from devplugin.model.devices import nics_per_gpu
from devplugin.model.pods import peak
from devplugin.model.quality import Quality
from devplugin.placement.outcome import shortfall
from devplugin.resources import Resources


@dataclass(frozen=True, kw_only=True)
class ResourceCount:
    """How many of a resource's advertised IDs a node has free."""

    free: int
    """Never more than the scheduler counts."""
    total: int


@dataclass(frozen=True, kw_only=True)
class DeviceCondition:
    """A device that is unhealthy, cordoned, changing mode or degraded."""

    name: str
    id: str
    healthy: bool
    """True if it is only degraded."""
    reason: str
    detail: str
    since: int | None
    """Unix time."""
    holders: Sequence[str]
    """Pods, as `namespace/name`."""


@dataclass(frozen=True, kw_only=True)
class NodeFit:
    """Whether the request that was asked about fits one node, and how well."""

    fits: bool | None
    """None if it cannot be told."""
    reason: str | None = None
    """Why not."""
    score: int
    quality: Quality | None = None
    shortfall: Sequence[str] = ()
    """How it would be worse than on that node when idle."""


@dataclass(frozen=True, kw_only=True)
class NodeSummary:
    """One node's free devices."""

    name: str
    labels: Mapping[str, str]
    """Those that the tree is ordered by."""
    problem: str | None
    """Why nothing is known of its devices."""
    resources: Mapping[str, ResourceCount]
    largest_whole_group: int | None
    """The most GPUs that, with their share of NICs, it would place as well as when idle."""
    answer: NodeFit | None
    conditions: Sequence[DeviceCondition]
    warnings: Sequence[str]

    @property
    def is_well(self) -> bool:
        """Whether it is known to have nothing wrong."""
        return not (self.problem or self.conditions or self.warnings)


@dataclass(frozen=True, kw_only=True)
class ClusterSummary:
    """The whole of `devplugin nodes -o json`."""

    version: int = 1
    label_keys: Sequence[str]
    nodes: Sequence[NodeSummary]


FitQuery = Callable[[Resources], PodRequest]
"""Gives the request to try on a node. Its resources' names may depend on the node."""


def simple_request(gpus: int, nics: int, resources: Resources) -> PodRequest:
    """One container, with so many of the node's first GPU resource and first NIC resource."""
    gpu = next(iter(resources.gpu_resources), "nvidia.com/gpu")
    nic = next(iter(resources.nic_resources), "rdma/hca")
    wants = tuple(sorted((resource, n) for resource, n in ((gpu, gpus), (nic, nics)) if n))
    return PodRequest(((Role.APP, wants),))


def summarise(cache: ClusterCache, keys: Sequence[str], query: FitQuery | None) -> ClusterSummary:
    """Describes each node that has devices, with those of its labels that are among `keys`."""
    now, judge = time.time(), cache.judge
    manifests = {
        name: node.manifest
        for name, node in sorted(cache.nodes.items())
        if node.manifest and (node.reading != NO_REPORT or _has_devices(node.manifest))
    }
    free_on = {name: cache.free(name, now) for name in manifests}
    room_on = {name: _schedulers_count(manifests[name], cache.nodes[name]) for name in manifests}
    verdicts = {
        name: _verdict(judge, free_on[name], room_on[name], query) for name in manifests if query
    }
    scored, nodes = scores(verdicts), []
    for name, free in free_on.items():
        room, known = room_on[name], None if isinstance(free, CannotTell) else free
        counts = _counts(known, room) if known else {}
        summary = NodeSummary(
            name=name,
            labels={k: v for k, v in manifests[name].metadata.labels.items() if k in keys},
            problem=free.reason if isinstance(free, CannotTell) else None,
            resources=counts,
            largest_whole_group=_largest_group(judge, known, counts) if known else None,
            answer=_answer(verdicts[name], scored[name]) if query else None,
            conditions=_conditions(cache, cache.nodes[name]),
            warnings=list(_warnings(manifests[name], cache.nodes[name])),
        )
        nodes.append(summary)
    used_keys = [key for key in keys if any(key in node.labels for node in nodes)]
    return ClusterSummary(label_keys=used_keys, nodes=nodes)


def _has_devices(node: NodeManifest) -> bool:
    return any(
        resource.startswith(("nvidia.com/", "rdma/")) and quantity(count)
        for resource, count in node.status.allocatable.items()
    )


def _schedulers_count(manifest: NodeManifest, node: CachedNode) -> dict[str, int]:
    """What the scheduler takes for free: each resource's allocatable, less what pods request."""
    requested = sum((Counter(peak(pod.request.spec)) for pod in node.pods.values()), Counter[str]())
    return {
        resource: max(0, quantity(count) - requested[resource])
        for resource, count in manifest.status.allocatable.items()
    }


def _counts(free: FreeDevices, room: Mapping[str, int]) -> dict[str, ResourceCount]:
    placeable = free.shape.resources.placeable
    return {
        name: ResourceCount(
            free=min(sum(units), room.get(name, sum(units))), total=len(placeable[name].entries)
        )
        for name, units in zip(placeable, free.units, strict=True)
    }


def _warnings(manifest: NodeManifest, node: CachedNode) -> Iterator[str]:
    if isinstance(reading := node.reading, CannotTell):
        return
    yield from reading.warnings
    healthy = FreeDevices.of(reading.shape, reading.unhealthy).units
    for name, units in zip(reading.shape.resources.placeable, healthy, strict=True):
        allocatable = quantity(manifest.status.allocatable.get(name, str(sum(units))))
        if allocatable < sum(units):
            yield (
                f"its report has {sum(units)} healthy {name}, and its allocatable {allocatable}; "
                "if that lasts for over 10 s, check that the plugin runs there"
            )


def _conditions(cache: ClusterCache, node: CachedNode) -> list[DeviceCondition]:
    return [
        DeviceCondition(
            name=each.name,
            id=each.id,
            healthy=each.healthy,
            reason=each.reason,
            detail=each.detail,
            since=each.since or None,
            holders=sorted(str(cache.pods[uid].name) for uid in each.holders if uid in cache.pods),
        )
        for each in (() if isinstance(node.reading, CannotTell) else node.reading.conditions)
    ]


def _largest_group(
    judge: Judge, free: FreeDevices, counts: Mapping[str, ResourceCount]
) -> int | None:
    resources = free.shape.resources
    gpus = resources.placeable.get(next(iter(resources.gpu_resources), ""))
    nics = resources.placeable.get(next(iter(resources.nic_resources), ""))
    if gpus is None or gpus.undivided:
        return None
    ratio = nics_per_gpu(nics.members, len(gpus.members)) if nics else 0
    for size in range(min(counts[gpus.resource].free, len(gpus.candidates)), 0, -1):
        their_nics = size * int(ratio) if ratio >= 1 else int(size * ratio + 0.5)
        verdict = judge.verdict(free, simple_request(size, their_nics, resources))
        if isinstance(verdict, CannotTell):
            return None
        if isinstance(verdict, Fit) and not shortfall(verdict.quality, verdict.on_idle_node):
            return size
    return 0


def _verdict(
    judge: Judge, free: FreeDevices | CannotTell, room: Mapping[str, int], query: FitQuery
) -> Verdict:
    if isinstance(free, CannotTell):
        return free
    request = query(free.shape.resources)
    if lacking := request.resources - free.shape.resources.advertised.keys() - room.keys():
        return NoFit(reason=f"it has no {min(lacking)}")
    verdict = judge.verdict(free, request)
    for resource, count in sorted(peak(request.spec).items()):
        if room.get(resource, count) < count and not isinstance(verdict, NoFit):
            return NoFit(reason=f"the scheduler counts {room[resource]} {resource} free")
    return verdict


def _answer(verdict: Verdict, score: int) -> NodeFit:
    if isinstance(verdict, CannotTell):
        return NodeFit(fits=None, reason=verdict.reason, score=score)
    if isinstance(verdict, NoFit):
        return NodeFit(fits=False, reason=verdict.reason, score=score)
    worse = shortfall(verdict.quality, verdict.on_idle_node)
    return NodeFit(fits=True, score=score, quality=verdict.quality, shortfall=worse)
