"""Answers `/filter` and `/prioritize`."""

import asyncio
import collections
import logging
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from devplugin.extender import protocol, ranking
from devplugin.extender.fleet import Fleet
from devplugin.extender.in_flight import InFlight
from devplugin.extender.verdict import Fit, Unknown, Verdict
from devplugin.model import NoFit, PodSpec
from devplugin.system.http import Response, Routes

log = logging.getLogger(__name__)

_JUDGING_SECONDS = 2.5  # the scheduler waits 5
_BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5
_LABELS = {Fit: "fits", NoFit: "refused", Unknown: "neutral"}


class Extender:
    def __init__(
        self, fleet: Fleet, in_flight: InFlight, not_ready: Callable[[], str | None]
    ) -> None:
        self._fleet, self._in_flight, self._not_ready = fleet, in_flight, not_ready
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
        return {("POST", "/filter"): self._filter, ("POST", "/prioritize"): self._prioritize}

    async def _filter(self, body: bytes) -> Response:
        with self._seconds.labels("filter").time():
            call = protocol.read(body)
            pod = call.pod.to_model()
            if not pod.wants_devices:
                return _json(protocol.filtered(call, call.names, {}))
            async with self._one_at_a_time:
                await self._in_flight.settle(pod.uid)
                found = self._judge(call, pod)
                passed = [name for name, each in found.items() if not isinstance(each, NoFit)]
                self._in_flight.passed(pod, passed)
            for kind, count in collections.Counter(map(type, found.values())).items():
                self._verdicts.labels(_LABELS[kind]).inc(count)
            log.debug("%s: %d of %d nodes pass", pod.name, len(passed), len(found))
            refused = {
                n: f"devplugin: {v.reason}" for n, v in found.items() if isinstance(v, NoFit)
            }
            return _json(protocol.filtered(call, passed, refused))

    async def _prioritize(self, body: bytes) -> Response:
        with self._seconds.labels("prioritize").time():
            call = protocol.read(body)
            pod = call.pod.to_model()
            scores = ranking.scores(self._judge(call, pod))
            if scores:
                self._in_flight.favoured(pod, max(scores, key=scores.__getitem__))
            return _json(protocol.prioritized(scores))

    def _judge(self, call: protocol.Call, pod: PodSpec) -> dict[str, Verdict]:
        # To refuse a pinned pod its one node would hang the gang that it belongs to.
        if not pod.wants_devices or call.pod.is_pinned or self._not_ready():
            return dict.fromkeys(call.names, Unknown("not judged"))
        return ranking.verdicts(self._fleet, pod, call.names, _JUDGING_SECONDS)


def _json(body: bytes) -> Response:
    return Response(body, kind="application/json")
