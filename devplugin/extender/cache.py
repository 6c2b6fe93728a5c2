"""The cluster cache: each node's own report, brought up to date by the pods bound to it."""

import contextlib
import logging
import math
import time
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import msgspec

from devplugin.extender.verdict import (
    CannotTell,
    Fit,
    FreeDevices,
    Judge,
    PodRequest,
)
from devplugin.kube import Api
from devplugin.kube.manifests import PodManifest
from devplugin.kube.watch import Watch
from devplugin.model import InputError, PodName, PodSpec, Role
from devplugin.model.pods import peak
from devplugin.publish import report
from devplugin.publish.report import Reading, Units
from devplugin.system.changes import Changes

log = logging.getLogger(__name__)

# A report is written only on change, so its age says nothing. One that misses a pod is stale.
_STALE_SECONDS = 60
_UNFINISHED = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}

NO_REPORT = CannotTell("it publishes no report")
_STALE = CannotTell("its report is stale: it lacks a pod that has started")
NO_TIME = CannotTell("there was no time to judge it")
"""The next call finds more verdicts remembered, and gets further."""


class _Annotations(msgspec.Struct):
    report: str | None = msgspec.field(name=report.ANNOTATION, default=None)


class _Metadata(msgspec.Struct):
    name: str
    labels: dict[str, str] = {}
    annotations: _Annotations = msgspec.field(default_factory=_Annotations)


class _Status(msgspec.Struct):
    allocatable: dict[str, str] = {}


class NodeManifest(msgspec.Struct):
    """The few fields of a Node that the extender reads."""

    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)


class CachedPod(NamedTuple):
    """A pod that requests devices."""

    node: str
    """Empty while it waits for the scheduler."""
    request: PodRequest
    started: float = math.inf
    """The Unix time of its admission by the kubelet."""
    name: PodName | None = None
    nominated_node: str = ""
    """Where the scheduler means to bind it, once its victims are gone or its gang is whole."""
    priority: int = 0
    terminating: bool = False

    @property
    def destination(self) -> str:
        return self.node or self.nominated_node


@dataclass
class CachedNode:
    """One node, with its plugin's report and the pods that are counted on it."""

    manifest: NodeManifest | None = None
    """None if only a pod names this node."""
    reading: Reading | CannotTell = NO_REPORT
    pods: dict[str, CachedPod] = field(default_factory=dict)
    """By UID, in the order of binding, which is the order of admission."""
    counted: tuple[FreeDevices | CannotTell, float] | None = None
    """What is free, and when that goes stale. Set it to None on any change."""


class ClusterCache:
    """The nodes and the pods that request devices, kept current by `watches`.

    One call spends at most `node_seconds` on placing the pods that a node has not reported yet.
    """

    def __init__(self, node_seconds: float = 0.25) -> None:
        self.judge = Judge()
        self.nodes: dict[str, CachedNode] = {}
        self.pods: dict[str, CachedPod] = {}
        """By UID, as the API server has them."""
        self.nominated: dict[str, CachedPod] = {}
        """Those of them that are not bound, and have a nominated node."""
        self.guessed: dict[str, CachedPod] = {}
        """Other unbound pods, each on the node that it is guessed to get."""
        self.placements = 0
        """Rises whenever a pod is seen to be newly bound or nominated."""
        self.pod_changes = Changes()
        self.node_store, self.pod_store = _NodeStore(self), _PodStore(self)
        self._node_seconds = node_seconds
        self._counted_on: dict[str, str] = {}  # the node, by pod UID

    def watches(self, api: Api) -> tuple[Watch[NodeManifest], Watch[PodManifest]]:
        nodes, pods = self.node_store, self.pod_store
        return (
            Watch(api, "/api/v1/nodes", {}, NodeManifest, nodes, what="the nodes", paged=True),
            Watch(api, "/api/v1/pods", _UNFINISHED, PodManifest, pods, what="the pods", paged=True),
        )

    def ahead_of(self, pod: PodSpec, but: Set[str] = frozenset()) -> list[CachedPod]:
        """The unbound pods for which the scheduler keeps room from this one, `but` these UIDs."""
        return [
            each
            for uid, each in self.nominated.items()
            if uid != pod.uid and uid not in but and each.priority >= pod.priority
        ]

    def expected_beside(self, pod: PodSpec) -> list[CachedPod]:
        """Every other unbound pod that is likely to get a node."""
        return [each for uid, each in (self.nominated | self.guessed).items() if uid != pod.uid]

    def has_terminating_pods(self, name: str) -> bool:
        return name in self.nodes and any(p.terminating for p in self.nodes[name].pods.values())

    def free(self, name: str, now: float, deadline: float = math.inf) -> FreeDevices | CannotTell:
        """What is free on a node. `now` is Unix time, and `deadline` monotonic."""
        if (node := self.nodes.get(name)) is None:
            return NO_REPORT
        free, stale_at = counted = node.counted or self._count(node.reading, node.pods, deadline)
        node.counted = None if free is NO_TIME else counted
        return free if now < stale_at else _STALE

    def count_pod(self, uid: str, pod: CachedPod | None) -> None:
        """Counts the pod on its node, or on none, in place of wherever it was counted."""
        before = self._counted_on.pop(uid, "")
        if before and before != (pod.node if pod else ""):
            del self.nodes[before].pods[uid]
            self.nodes[before].counted = None
            self.drop_if_gone(before)
        if pod and pod.node:
            self._counted_on[uid] = pod.node
            node = self.nodes.setdefault(pod.node, CachedNode())
            node.pods[uid], node.counted = pod, None

    def drop_if_gone(self, name: str) -> None:
        if self.nodes[name].manifest is None and not self.nodes[name].pods:
            del self.nodes[name]

    def _count(
        self, reading: Reading | CannotTell, pods: Mapping[str, CachedPod], deadline: float
    ) -> tuple[FreeDevices | CannotTell, float]:
        """Takes a node's pods off its report, and says when the result goes stale."""
        if isinstance(reading, CannotTell):
            return reading, math.inf
        advertised = reading.shape.resources.placeable.keys()
        # What the report has for a pod that has since gone is free.
        free = FreeDevices.of(reading.shape, reading.unhealthy).less(reading.held.get("", {}))
        unreported, stale_at = [], math.inf
        for uid, pod in pods.items():
            if uid in reading.held and _is_fully_reported(pod, reading.held[uid], advertised):
                free = free.less(reading.held[uid])
                continue
            unreported.append(pod)
            # The kubelet lists the devices of app containers only, so no others can be missed.
            apps = (wants for role, wants in pod.request.containers if role is Role.APP)
            if any(resource in advertised for wants in apps for resource, _ in wants):
                stale_at = min(stale_at, pod.started + _STALE_SECONDS)
        return self.after(free, unreported, deadline), stale_at

    def free_without(
        self, name: str, victims: Set[str], deadline: float
    ) -> FreeDevices | CannotTell:
        """What is free once these pods are gone. The node's new pods were placed around them."""
        node = self.nodes[name]
        if isinstance(reading := node.reading, CannotTell):
            return reading
        unreported = victims - reading.held.keys()
        pods = {uid: pod for uid, pod in node.pods.items() if uid not in unreported}
        free, _ = self._count(reading, pods, deadline)
        healthy = FreeDevices.of(reading.shape, reading.unhealthy)
        for uid in victims & pods.keys():
            free = free if isinstance(free, CannotTell) else free.plus(reading.held[uid], healthy)
        return free

    def after(
        self, free: FreeDevices, pods: Iterable[CachedPod], deadline: float
    ) -> FreeDevices | CannotTell:
        """What is left once the node has admitted these pods, or those of them that fit."""
        deadline = min(deadline, time.monotonic() + self._node_seconds)
        for pod in pods:
            if pod.request.resources.isdisjoint(free.shape.resources.placeable):
                continue
            if time.monotonic() > deadline and not self.judge.knows(free, pod.request):
                return NO_TIME
            verdict = self.judge.placement(free, pod.request)
            if isinstance(verdict, CannotTell):
                return verdict
            if isinstance(verdict, Fit):
                free = verdict.after
        return self.judge.interned(free)


def _is_fully_reported(pod: CachedPod, held: Units, advertised: Set[str]) -> bool:
    """Whether `held` is all that the pod gets. A report may be made half way through admission."""
    return pod.started < math.inf or all(
        sum(held.get(resource, {}).values()) >= units
        for resource, units in peak(pod.request.spec).items()
        if resource in advertised
    )


@dataclass
class _NodeStore:
    """Applies the watch of the nodes to the cache."""

    cache: ClusterCache

    def replace(self, objects: list[NodeManifest]) -> None:
        names = {manifest.metadata.name for manifest in objects}
        for name, node in list(self.cache.nodes.items()):
            if node.manifest and name not in names:
                self.delete(node.manifest)
        for manifest in objects:
            self.put(manifest)

    def put(self, changed: NodeManifest) -> None:
        name, text = changed.metadata.name, changed.metadata.annotations.report
        node = self.cache.nodes.setdefault(name, CachedNode())
        before, node.manifest = node.manifest, changed
        if before and before.metadata.annotations.report == text:
            return
        try:
            node.reading = report.read(text) if text else NO_REPORT
        except InputError as error:
            problem = CannotTell(str(error))
            if node.reading != problem:
                log.warning("Node %s: %s", name, error)
            node.reading = problem
        node.counted = None

    def delete(self, gone: NodeManifest) -> None:
        if node := self.cache.nodes.get(gone.metadata.name):
            node.manifest, node.reading, node.counted = None, NO_REPORT, None
            self.cache.drop_if_gone(gone.metadata.name)


@dataclass
class _PodStore:
    """Applies the watch of the pods to the cache."""

    cache: ClusterCache

    def replace(self, objects: list[PodManifest]) -> None:
        for uid in self.cache.pods.keys() - {pod.metadata.uid for pod in objects}:
            self._set(uid, None)
        for pod in objects:
            self.put(pod)

    def put(self, changed: PodManifest) -> None:
        spec, started = changed.to_model(), math.inf
        if not spec.awaiting_admission:
            started = time.time()
            with contextlib.suppress(ValueError):
                started = datetime.fromisoformat(changed.status.start_time or "").timestamp()
        pod = CachedPod(
            node=changed.spec.node_name,
            request=PodRequest.of(spec),
            started=started,
            name=spec.name,
            nominated_node=changed.status.nominated_node_name,
            priority=spec.priority,
            terminating=changed.metadata.deletion_timestamp is not None,
        )
        self._set(spec.uid, pod if spec.wants_devices and not spec.finished else None)

    def delete(self, gone: PodManifest) -> None:
        self._set(gone.metadata.uid, None)

    def _set(self, uid: str, pod: CachedPod | None) -> None:
        cache = self.cache
        if pod == cache.pods.get(uid):
            return
        if pod:
            cache.pods[uid] = pod
        else:
            del cache.pods[uid]
        cache.count_pod(uid, pod)
        if pod and pod.nominated_node and not pod.node:
            cache.nominated[uid] = pod
        else:
            cache.nominated.pop(uid, None)
        if pod is None or pod.destination:
            cache.guessed.pop(uid, None)
        if pod and pod.destination and pod.started == math.inf:
            cache.placements += 1
        cache.pod_changes.notify()
