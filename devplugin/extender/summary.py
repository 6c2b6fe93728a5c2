"""What `devplugin nodes` shows. These fields are its JSON keys: add to them, but change none."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from devplugin.extender.cache import NO_REPORT, ClusterCache, NodeManifest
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
from devplugin.model.quality import Quality
from devplugin.placement.outcome import shortfall
from devplugin.resources import Mode, Resources


@dataclass(frozen=True, kw_only=True)
class ResourceCount:
    """How many of a resource's advertised IDs a node has free."""

    free: int
    total: int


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


@dataclass(frozen=True, kw_only=True)
class ClusterSummary:
    """The whole of `devplugin nodes -o json`."""

    version: int = 1
    label_keys: Sequence[str]
    nodes: Sequence[NodeSummary]


@dataclass(frozen=True)
class FitQuery:
    """The request to try on each node. Its resources' names may depend on the node."""

    request_for: Callable[[Resources], PodRequest]
    required: frozenset[str]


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
    verdicts = {}
    if query:
        verdicts = {
            name: _verdict(judge, manifests[name], free_on[name], query) for name in manifests
        }
    scored = scores(verdicts)
    nodes = [
        NodeSummary(
            name=name,
            labels={k: v for k, v in manifests[name].metadata.labels.items() if k in keys},
            problem=free.reason if isinstance(free, CannotTell) else None,
            resources={} if isinstance(free, CannotTell) else _counts(free),
            largest_whole_group=None
            if isinstance(free, CannotTell)
            else _largest_group(judge, free),
            answer=_answer(verdicts[name], scored[name]) if query else None,
        )
        for name, free in free_on.items()
    ]
    used_keys = [key for key in keys if any(key in node.labels for node in nodes)]
    return ClusterSummary(label_keys=used_keys, nodes=nodes)


def _has_devices(node: NodeManifest) -> bool:
    return any(
        resource.startswith(("nvidia.com/", "rdma/")) and quantity(count)
        for resource, count in node.status.allocatable.items()
    )


def _counts(free: FreeDevices) -> dict[str, ResourceCount]:
    placeable = free.shape.resources.placeable
    return {
        name: ResourceCount(free=sum(units), total=len(placeable[name].entries))
        for name, units in zip(placeable, free.units, strict=True)
    }


def _largest_group(judge: Judge, free: FreeDevices) -> int | None:
    resources = free.shape.resources
    gpus = resources.placeable.get(next(iter(resources.gpu_resources), ""))
    nics = resources.placeable.get(next(iter(resources.nic_resources), ""))
    if gpus is None or gpus.mode is Mode.MEMORY:
        return None
    ratio = nics_per_gpu(nics.members, len(gpus.members)) if nics else 0
    for size in range(min(sum(free.units[0]), len(gpus.candidates)), 0, -1):
        their_nics = size * int(ratio) if ratio >= 1 else int(size * ratio + 0.5)
        verdict = judge.verdict(free, simple_request(size, their_nics, resources))
        if isinstance(verdict, CannotTell):
            return None
        if isinstance(verdict, Fit) and not shortfall(verdict.quality, verdict.on_idle_node):
            return size
    return 0


def _verdict(
    judge: Judge, node: NodeManifest, free: FreeDevices | CannotTell, query: FitQuery
) -> Verdict:
    if isinstance(free, CannotTell):
        return free
    request = query.request_for(free.shape.resources)
    for resource in sorted(request.resources.difference(free.shape.resources.advertised)):
        if not quantity(node.status.allocatable.get(resource, "0")):
            return NoFit(reason=f"it has no {resource}")
    return judge.verdict(free, request, query.required)


def _answer(verdict: Verdict, score: int) -> NodeFit:
    if isinstance(verdict, CannotTell):
        return NodeFit(fits=None, reason=verdict.reason, score=score)
    if isinstance(verdict, NoFit):
        return NodeFit(fits=False, reason=verdict.reason, score=score)
    worse = shortfall(verdict.quality, verdict.on_idle_node)
    return NodeFit(fits=True, score=score, quality=verdict.quality, shortfall=worse)
