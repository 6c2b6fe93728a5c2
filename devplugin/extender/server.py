"""The extender's process, which answers kube-scheduler's calls."""

import asyncio
import collections
import contextlib
import gc
import logging
import signal
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from devplugin import kube
from devplugin.extender import protocol
from devplugin.extender.cache import NO_TIME, CachedPod, ClusterCache
from devplugin.extender.in_flight import InFlight
from devplugin.extender.judging import verdicts
from devplugin.extender.verdict import CannotTell, Fit, Verdict, scores
from devplugin.kube.manifests import PodManifest
from devplugin.kube.pods import get_pod
from devplugin.model import InputError, NoFit, PodSpec
from devplugin.system import http, monitoring
from devplugin.system.http import Response, Routes
from devplugin.system.jobs import Supervisor

log = logging.getLogger(__name__)

_BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5
_LABELS = {Fit: "fits", NoFit: "refused", CannotTell: "neutral"}


@dataclass(frozen=True, kw_only=True)
class ExtenderLimits:
    """How much one call may take. The scheduler waits 5 seconds for it."""

    lookup_seconds: float = 0.5
    """To ask the API server for the previous pod, if our watch has not seen it."""
    binding_seconds: float = 1
    """To wait for the previous pod's binding, or for this pod's victims to go."""
    judging_seconds: float = 2.5
    node_seconds: float = 0.25
    """Of those, to count one node's new pods."""
    max_body_bytes: int = 32 << 20


class _Extender:
    """Answers the scheduler's `/filter`, `/prioritize` and `/preempt`."""

    def __init__(
        self,
        cache: ClusterCache,
        in_flight: InFlight,
        not_ready: Callable[[], str | None],
        limits: ExtenderLimits,
    ) -> None:
        self._cache, self._in_flight = cache, in_flight
        self._not_ready, self._limits = not_ready, limits
        self._one_at_a_time = asyncio.Lock()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._seconds = Histogram(
            "devplugin_scheduler_call_seconds",
            "Time to answer the scheduler.",
            ["call"],
            registry=self.registry,
            buckets=_BUCKETS,
        )
        self._verdicts = Counter(
            "devplugin_scheduler_verdicts",
            "Nodes filtered. `verdict` is `fits`, `refused` or `neutral`.",
            ["verdict"],
            registry=self.registry,
        )

    @property
    def routes(self) -> Routes:
        return {
            ("POST", "/filter"): self._filter,
            ("POST", "/prioritize"): self._prioritize,
            ("POST", "/preempt"): self._preempt,
        }

    async def _filter(self, body: bytes) -> Response:
        """Drops the nodes that would fail the pod, or miss its requirements."""
        with self._seconds.labels("filter").time():
            call = protocol.read_nodes_call(body)
            pod, nominated = call.pod.to_model(), call.pod.status.nominated_node_name
            if not pod.wants_devices:
                return protocol.filter_result(call, call.names, {}, {})
            async with self._one_at_a_time:
                await self._in_flight.settle(pod.uid, self._limits.binding_seconds)
                if call.names == [nominated]:
                    await self._wait_for_victims(call.pod, pod, nominated)
                found = self._judge(call.pod, pod, call.names, self._cache.ahead_of(pod))
                passed = [name for name, each in found.items() if not isinstance(each, NoFit)]
                self._in_flight.passed(pod, passed)
            for kind, count in collections.Counter(map(type, found.values())).items():
                self._verdicts.labels(_LABELS[kind]).inc(count)
            log.debug("%s: %d of %d nodes pass", pod.name, len(passed), len(found))
            refused = {
                n: f"devplugin: {v.reason}" for n, v in found.items() if isinstance(v, NoFit)
            }
            # Or the scheduler would give that node up while its victims end, and evict elsewhere.
            is_clearing = nominated in refused and self._cache.has_terminating_pods(nominated)
            for_now = {nominated: refused.pop(nominated)} if is_clearing else {}
            return protocol.filter_result(call, passed, refused, for_now)

    async def _wait_for_victims(self, manifest: PodManifest, pod: PodSpec, node: str) -> None:
        """Lets our watch see the victims go, as the scheduler's has, or it would evict again."""

        def passes() -> bool:
            found = self._judge(manifest, pod, [node], self._cache.ahead_of(pod))
            return not isinstance(found[node], NoFit)

        await self._cache.pod_changes.until(passes, self._limits.binding_seconds)

    async def _prioritize(self, body: bytes) -> Response:
        """Scores the nodes as they are likely to be, once the unbound pods have arrived."""
        with self._seconds.labels("prioritize").time():
            call = protocol.read_nodes_call(body)
            pod = call.pod.to_model()
            found = self._judge(call.pod, pod, call.names, self._cache.expected_beside(pod))
            return protocol.priority_list(self._in_flight.scored(pod, scores(found)))

    async def _preempt(self, body: bytes) -> Response:
        """Keeps the nodes that would pass `/filter` once their victims are gone."""
        with self._seconds.labels("preempt").time():
            manifest, victims = protocol.read_preempt_call(body)
            pod, gone = manifest.to_model(), {node: each.uids for node, each in victims.items()}
            ahead = self._cache.ahead_of(pod, but=set[str]().union(*gone.values()))
            found = self._judge(manifest, pod, victims, ahead, gone)
            # An eviction cannot be taken back, so a node that there was no time for has to wait.
            kept = [n for n, v in found.items() if not isinstance(v, NoFit) and v != NO_TIME]
            log.debug("%s: it may preempt on %d of %d nodes", pod.name, len(kept), len(found))
            return protocol.preempt_result({node: victims[node] for node in kept})

    def _judge(
        self,
        manifest: PodManifest,
        pod: PodSpec,
        names: Collection[str],
        arriving: Iterable[CachedPod],
        gone: Mapping[str, Set[str]] = {},
    ) -> dict[str, Verdict]:
        # To refuse a pinned pod its one node would hang the gang that it belongs to.
        if not pod.wants_devices or manifest.is_pinned or self._not_ready():
            return dict.fromkeys(names, CannotTell("not judged"))
        return verdicts(self._cache, pod, names, self._limits.judging_seconds, arriving, gone)


async def serve(listen: tuple[str, int], kubeconfig: Path | None, limits: ExtenderLimits) -> None:
    """Runs the extender until SIGTERM or SIGINT."""
    if (api := kube.connect(kubeconfig, None, for_node=False)) is None:
        raise InputError("this needs the API server; give --kubeconfig, or run it in a pod")
    cache, stop = ClusterCache(limits.node_seconds), asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    nodes, pods = cache.watches(api)
    jobs = Supervisor()

    def not_ready() -> str | None:
        watching = nodes.current and pods.current
        return jobs.broken() if watching else "the nodes and pods are not being watched"

    async def exists(pod: PodSpec) -> bool:
        try:
            found = (await get_pod(api, pod.name, limits.lookup_seconds)).to_model()
        except (kube.ApiError, msgspec.DecodeError):
            return False
        return found.uid == pod.uid and not found.finished

    extender = _Extender(cache, InFlight(cache, exists), not_ready, limits)
    routes = {**extender.routes, **monitoring.routes(extender.registry, not_ready)}
    gc.freeze()  # or each full collection would walk every module
    async with contextlib.AsyncExitStack() as cleanup, jobs:
        cleanup.push_async_callback(api.close)
        sockets = await cleanup.enter_async_context(http.bound(listen))
        await cleanup.enter_async_context(http.serving(sockets, routes, limits.max_body_bytes))
        jobs.start("the watch of the nodes", nodes.run)
        jobs.start("the watch of the pods", pods.run)
        await stop.wait()
    log.info("Stopped")
