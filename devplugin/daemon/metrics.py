"""Every metric, declared once. Their names and labels are public."""

import collections
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from devplugin.daemon.protocol import PluginStatus
from devplugin.model import NvmlState
from devplugin.placement import Cause, Outcome
from devplugin.system import logs

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 3)
_DEVICE = ("resource", "device", "name")


class Metrics:
    """The plugin's registry, with the counters and histograms of what has happened."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.fallbacks = self._counter("fallbacks", "Answers that fell back.", "cause")
        self._placements = self._counter(
            "placements",
            "Containers placed. `quality` is `as_on_idle_node`, `worse` or `unknown`.",
            "strategy",
            "quality",
        )
        self._pairs = self._counter("gpudirect_pairs", "GPU-NIC pairs granted at PXB or nearer.")
        self._possible_pairs = self._counter(
            "gpudirect_pairs_possible", "Those that an idle node would have given."
        )
        self.writes = self._counter(
            "publish_writes",
            "Writes to the API server. `kind` is `report`, `labels`, `topology` or `condition`; "
            "`result` is `ok`, `conflict`, `forbidden` or `failed`.",
            "kind",
            "result",
        )
        self.call_seconds = self._histogram("call_seconds", "Time to answer the kubelet.", "call")
        self.list_seconds = self._histogram(
            "pod_resources_seconds", "The part of GetPreferredAllocation spent in PodResources."
        )
        self.registry.register(_DroppedLines())
        for cause in Cause:
            self.fallbacks.labels(cause)
        for call in "GetPreferredAllocation", "Allocate":
            self.call_seconds.labels(call)
        for quality in "as_on_idle_node", "worse":
            self._placements.labels("topology", quality)

    def placed(self, outcome: Outcome) -> None:
        pairs, ideal = outcome.quality.gpudirect_pairs, outcome.on_idle_node
        quality = "worse" if outcome.shortfall else "as_on_idle_node" if ideal else "unknown"
        self._placements.labels(outcome.strategy, quality).inc()
        self._pairs.inc(pairs)
        self._possible_pairs.inc(max(pairs, ideal.gpudirect_pairs) if ideal else pairs)

    def add_gauges(self, status: Callable[[], PluginStatus], pod_names: bool) -> None:
        self.registry.register(_Gauges(status, pod_names))
        ProcessCollector(registry=self.registry)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"devplugin_{name}", about, labels, registry=self.registry)

    def _histogram(self, name: str, about: str, *labels: str) -> Histogram:
        return Histogram(
            f"devplugin_{name}", about, labels, registry=self.registry, buckets=_SECONDS
        )


class _DroppedLines(Collector):
    def collect(self) -> Iterator[Metric]:
        about = "Log lines that stderr did not take in time."
        yield CounterMetricFamily("devplugin_log_lines_dropped", about, logs.dropped_lines)


class _Gauges(Collector):
    """The gauges. They are read afresh at each scrape, so that no series outlives its device."""

    def __init__(self, status: Callable[[], PluginStatus], pod_names: bool) -> None:
        self._status, self._pod_names = status, pod_names

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        offered = [((r, d.id, d.name), d) for d in status.devices for r in d.resources]
        yield _gauge(
            "devices",
            "Advertised IDs. `state` is `free`, `held` or `unhealthy`.",
            ("resource", "state"),
            {
                (r.name, state): count
                for r in status.resources
                for state, count in (
                    ("free", r.free),
                    ("held", r.healthy - r.free),
                    ("unhealthy", r.total - r.healthy),
                )
            },
        )
        yield _gauge(
            "device_healthy",
            "1 or 0. `reason` is empty unless the device is unhealthy or degraded.",
            (*_DEVICE, "reason"),
            {(*key, d.condition.reason if d.condition else ""): d.healthy for key, d in offered},
        )
        yield _gauge(
            "device_condition_timestamp_seconds",
            "Since when a device has been unhealthy or degraded.",
            (*_DEVICE, "reason"),
            {(*key, d.condition.reason): d.condition.since for key, d in offered if d.condition},
        )
        yield _gauge(
            "device_holders",
            "How many pods hold a device.",
            _DEVICE,
            {key: len(d.holders) for key, d in offered},
        )
        yield _gauge(
            "device_held_by",
            "1 for each pod that holds a device. Only with `--expose-pod-names`.",
            (*_DEVICE, "namespace", "pod"),
            {
                (*key, *pod.partition("/")[::2]): 1
                for key, d in offered
                for pod in d.holders
                if self._pod_names
            },
        )
        yield _gauge(
            "kubelet_watching",
            "1 while the kubelet has a ListAndWatch stream open.",
            ("resource",),
            {(r.name,): r.watched for r in status.resources if status.shadow is None},
        )
        yield _gauge(
            "shadow_containers",
            "With `--shadow`: running containers placed `as_well` as we would, or `worse`.",
            ("quality",),
            collections.Counter(
                ("worse" if each.shortfall else "as_well",) for each in status.shadow or ()
            ),
        )
        yield _gauge(
            "nvml_state",
            f"1 for the current one of {', '.join(f'`{state}`' for state in NvmlState)}.",
            ("state",),
            {(state,): state is status.nvml for state in NvmlState},
        )
        yield _gauge(
            "nri_connected",
            "With `--nri-socket`: 1 while the runtime asks the plugin about each new container.",
            (),
            {(): status.nri.connected} if status.nri else {},
        )
        yield _gauge("ready", "1 while `/readyz` answers 200.", (), {(): status.not_ready is None})
        yield _gauge(
            "config_ok",
            "0 while the config is refused, and an earlier one is in force.",
            (),
            {(): status.config_error is None},
        )


def _gauge(
    name: str, about: str, labels: tuple[str, ...], values: Mapping[tuple[str, ...], float]
) -> Metric:
    family = GaugeMetricFamily(f"devplugin_{name}", about, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
