"""What `nodes -o json` prints. These shapes are public: fields may be added, never changed."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from devplugin.extender.fleet import NO_REPORT, Fleet, Node
from devplugin.extender.ranking import scores, verdict
from devplugin.extender.verdict import Fit, State, Unknown, Verdict, Wish, judge
from devplugin.kube.manifests import quantity
from devplugin.model import NoFit, Role
from devplugin.model.devices import count_links
from devplugin.model.quality import Quality
from devplugin.placement.outcome import shortfall
from devplugin.resources import Mode, Resources


@dataclass(frozen=True, kw_only=True)
class Stock:
    free: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Answer:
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
    name: str
    labels: Mapping[str, str]
    """Those that the tree is ordered by."""
    problem: str | None
    """Why nothing is known of its devices."""
    resources: Mapping[str, Stock]
    largest_whole_group: int | None
    """The most GPUs that, with their share of NICs, it would place as well as when idle."""
    answer: Answer | None


@dataclass(frozen=True, kw_only=True)
class Survey:
    version: int = 1
    label_keys: Sequence[str]
    nodes: Sequence[NodeSummary]


@dataclass(frozen=True)
class Inquiry:
    wish_for: Callable[[Resources], Wish]
    required: frozenset[str]


def counted(gpus: int, nics: int, resources: Resources) -> Wish:
    """So many of the node's first GPU resource, and of its first NIC resource."""
    gpu = next(iter(resources.gpu_resources), "nvidia.com/gpu")
    nic = next(iter(resources.nic_resources), "rdma/hca")
    wants = tuple(sorted((resource, n) for resource, n in ((gpu, gpus), (nic, nics)) if n))
    return Wish(((Role.APP, wants),))


def survey(fleet: Fleet, keys: Sequence[str], inquiry: Inquiry | None) -> Survey:
    now = time.time()
    nodes = {
        name: member.node
        for name, member in sorted(fleet.members.items())
        if member.node and (member.reading != NO_REPORT or _has_devices(member.node))
    }
    states = {name: fleet.state(name, now) for name in nodes}
    found = (
        {name: _verdict(nodes[name], states[name], inquiry) for name in nodes} if inquiry else {}
    )
    scored = scores(found)
    summaries = [
        NodeSummary(
            name=name,
            labels={k: v for k, v in nodes[name].metadata.labels.items() if k in keys},
            problem=state.reason if isinstance(state, Unknown) else None,
            resources={} if isinstance(state, Unknown) else _stocks(state),
            largest_whole_group=None if isinstance(state, Unknown) else _largest_group(state),
            answer=_answer(found[name], scored[name]) if inquiry else None,
        )
        for name, state in states.items()
    ]
    return Survey(
        label_keys=[k for k in keys if any(k in n.labels for n in summaries)], nodes=summaries
    )


def _has_devices(node: Node) -> bool:
    return any(
        resource.startswith(("nvidia.com/", "rdma/")) and quantity(count)
        for resource, count in node.status.allocatable.items()
    )


def _stocks(state: State) -> dict[str, Stock]:
    return {
        resource: Stock(free=sum(units), total=len(advertised.entries))
        for (resource, advertised), units in zip(
            state.shape.resources.placeable.items(), state.free, strict=True
        )
    }


def _largest_group(state: State) -> int | None:
    resources = state.shape.resources
    gpus, nics = (
        resources.placeable.get(next(iter(of), ""))
        for of in (resources.gpu_resources, resources.nic_resources)
    )
    if gpus is None or gpus.mode is Mode.MEMORY:
        return None
    ratio = count_links(nics.members) / len(gpus.members) if nics else 0
    for size in range(min(sum(state.free[0]), len(gpus.candidates)), 0, -1):
        wish = counted(
            size, size * int(ratio) if ratio >= 1 else int(size * ratio + 0.5), resources
        )
        if isinstance(found := judge(state, wish), Unknown):
            return None
        if isinstance(found, Fit) and not shortfall(found.quality, found.on_idle_node):
            return size
    return 0


def _verdict(node: Node, state: State | Unknown, inquiry: Inquiry) -> Verdict:
    if isinstance(state, Unknown):
        return state
    wish = inquiry.wish_for(state.shape.resources)
    for resource in sorted(wish.resources.difference(state.shape.resources.advertised)):
        if not quantity(node.status.allocatable.get(resource, "0")):
            return NoFit(reason=f"it has no {resource}")
    return verdict(state, wish, inquiry.required)


def _answer(found: Verdict, score: int) -> Answer:
    if not isinstance(found, Fit):
        return Answer(
            fits=False if isinstance(found, NoFit) else None, reason=found.reason, score=score
        )
    worse = shortfall(found.quality, found.on_idle_node)
    return Answer(fits=True, score=score, quality=found.quality, shortfall=worse)
