"""Turns decisions and changes of state into log lines, metrics, Events and recent history."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field

from devplugin.daemon.metrics import Metrics
from devplugin.edits.nics import nccl_selection
from devplugin.kube import Events
from devplugin.model import Condition, Container, Device, Grants
from devplugin.node.state import Node, NodeState
from devplugin.node.timeouts import CALL_SECONDS, SAME_CONTAINER_SECONDS
from devplugin.placement import Assessor, Decision, Outcome, third_party_strategies
from devplugin.placement.companions import all_devices, companions
from devplugin.placement.explanation import Explanation, explain, rivals
from devplugin.resources import Mode

log = logging.getLogger(__name__)

_HISTORY_LENGTH = 20
_SEARCH_SECONDS = 2


@dataclass
class _Entry:
    time: float
    outcome: Outcome
    explanation: Explanation | None = None


class History:
    """The latest placements, explained when someone asks."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=_HISTORY_LENGTH)

    def add(self, outcome: Outcome) -> None:
        self._entries.append(_Entry(time.time(), outcome))

    async def explanations(self) -> list[Explanation]:
        """The explanations, oldest first. Those for which time runs out have no runner-up yet."""
        entries, deadline = list(self._entries), time.monotonic() + _SEARCH_SECONDS
        for entry in reversed(entries):
            entry.explanation = entry.explanation or await _with_runner_up(entry, deadline)
        return [entry.explanation or explain(entry.outcome, (), entry.time) for entry in entries]


async def _with_runner_up(entry: _Entry, deadline: float) -> Explanation | None:
    outcome = entry.outcome
    if any(
        third_party_strategies(decision.request, outcome.resources, outcome.strategies)
        for decision in outcome.decisions
    ):
        return None  # never in this process
    found: list[Decision] = []
    searches = rivals(outcome)
    while (started := time.monotonic()) < deadline:
        if (rival := next(searches, None)) is None:
            return explain(outcome, found, entry.time)
        found.append(rival)
        await asyncio.sleep(2 * (time.monotonic() - started))  # the kubelet comes first
    return None


@dataclass
class _Admitting:
    """A container that has had some of its Allocate calls. It is reported after the last."""

    container: Container
    holds: Grants = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    timer: asyncio.TimerHandle | None = None


class Reporter:
    """The observer of a front end's answers, and of the node's state."""

    def __init__(self, node: Node, metrics: Metrics, events: Events | None) -> None:
        self.history = History()
        self._node, self._metrics, self._events = node, metrics, events
        self._assessor = Assessor(node.state.resources, node.state.strategies)
        self._admitting: _Admitting | None = None
        node.subscribe(self._state_changed)

    def decided(self, decision: Decision, seconds: float, list_seconds: float) -> None:
        self._metrics.call_seconds.labels("GetPreferredAllocation").observe(seconds)
        self._metrics.list_seconds.observe(list_seconds)
        for fallback in decision.fallbacks:
            self._metrics.fallbacks.labels(fallback.cause).inc()
            log.warning("%s: %s: %s", decision.request.container, fallback.cause, fallback.detail)

    def allocated(
        self, container: Container, holds: Grants, decision: Decision | None, seconds: float
    ) -> None:
        self._metrics.call_seconds.labels("Allocate").observe(seconds)
        ours = self._node.state.resources.advertised.keys()
        if len(ours & holds.keys()) <= 1:
            self._conclude()
        current = self._admitting = self._admitting or _Admitting(container)
        current.container, current.holds = container, holds
        current.decisions += [decision] if decision else []
        if container.wants.keys() & ours <= holds.keys():
            self._conclude()
        else:  # the next call may be slow; after a guess or a rejection, it may never come
            if current.timer:
                current.timer.cancel()
            seconds = SAME_CONTAINER_SECONDS + (CALL_SECONDS if container.pod_spec else 0)
            current.timer = asyncio.get_running_loop().call_later(seconds, self._conclude)

    def refused(self, container: Container, why: str) -> None:
        self._warn_pod(container, "AllocationRefused", f"is refused: {why}")

    def _state_changed(self, before: NodeState, now: NodeState) -> None:
        old, new = before.resources, now.resources
        if old is new:
            return
        for warning in new.warnings:
            if warning not in old.warnings:
                log.warning("%s", warning)
        for name, advertised in new.advertised.items():
            was = None if name in before.unverified else old.advertised.get(name)
            is_news = was is None or advertised.entries.keys() != was.entries.keys()
            if is_news and name not in now.unverified:
                names = " ".join(device.name for device in advertised.members)
                log.info("Offering %d of %s: %s", len(advertised.entries), name, names)
        for device in new.machine.devices.values():
            verdicts = [each.conditions.get(device.id) for each in (old, new)]
            changed = len({found and (found.healthy, found.reason) for found in verdicts}) > 1
            if changed and device.id not in new.left_out:
                self._health_changed(device, verdicts[1])

    def _health_changed(self, device: Device, condition: Condition | None) -> None:
        if condition is None:
            reason, message = "DeviceRecovered", f"{device} is healthy again"
        else:
            reason = "DeviceDegraded" if condition.healthy else "DeviceUnhealthy"
            state = "degraded" if condition.healthy else "unhealthy"
            message = f"{device} is {state}: {condition.detail}"
        log.log(logging.WARNING if condition else logging.INFO, "%s", message)
        if self._events:
            self._events.about_node(reason, message, warning=condition is not None)

    def _conclude(self) -> None:
        """Reports the container that was being admitted, if any."""
        current, self._admitting = self._admitting, None
        if current is None:
            return
        if current.timer:
            current.timer.cancel()
        container, resources = current.container, self._node.state.resources
        if (
            container.pod_spec
            and not container.wants.keys() & resources.advertised.keys() <= current.holds.keys()
        ):
            log.info("%s: its admission ended half way", container)
            return
        if self._assessor.resources is not resources:
            self._assessor = Assessor(resources, self._node.state.strategies)
        outcome = self._assessor.outcome(container, current.holds, current.decisions)
        self.history.add(outcome)
        self._metrics.placed(outcome)
        names = " ".join(name for names in outcome.names.values() for name in names)
        log.info("%s: %s, chosen by %s", container, names, outcome.strategy)
        if shortfall := "; ".join(outcome.shortfall):
            message = f"got {names}, which is less than an idle node would give. {shortfall}"
            self._warn_pod(container, "PlacementDegraded", message)
        self._check_own_hcas(outcome)
        self._check_single_nic(outcome)
        self._check_companions(outcome)

    def _check_companions(self, outcome: Outcome) -> None:
        """Warns of NICs that would have come along, were they healthy. They never will."""
        resources, container = outcome.resources, outcome.container
        due = (
            companions(self._node.state.healthy_resources, container, outcome.holds)
            if resources.conditions
            else {}
        )
        got = all_devices(resources, container, outcome.holds) if due else frozenset()
        out = {
            f"{nic.name} ({resources.conditions[nic.id].reason})": None
            for nics in due.values()
            for nic in nics
            if nic.id not in got and nic.id in resources.conditions
        }
        if out:
            self._warn_pod(container, "MissingNICs", f"does not get {', '.join(out)}")

    def _check_single_nic(self, outcome: Outcome) -> None:
        """Warns a pod with several GPUs and one NIC: under Mellanox's plugin, 1 meant every NIC."""
        resources, names = outcome.resources, outcome.names
        gpus = len(
            resources.devices({r: outcome.holds.get(r, ()) for r in resources.gpu_resources})
        )
        nics = [
            (resource, n) for resource in resources.nic_resources for n in names.get(resource, ())
        ]
        if gpus < 2 or len(nics) != 1:
            return
        advertised = resources.advertised[nics[0][0]]
        if advertised.mode is Mode.EXCLUSIVE and len(advertised.members) > 1:
            message = (
                f"has {gpus} GPUs but only one NIC: {advertised.resource} counts NICs here, and is "
                "not a pool in which 1 means all. Ask for as many as the GPUs need."
            )
            self._warn_pod(outcome.container, "SingleNIC", message)

    def _check_own_hcas(self, outcome: Outcome) -> None:
        """Warns a pod whose own NCCL_IB_HCA selects NICs that it cannot open."""
        spec, machine = outcome.container.spec, outcome.resources.machine
        granted = all_devices(outcome.resources, outcome.container, outcome.holds)
        others = [nic.name for nic in machine.nics if nic.id not in granted]
        if not spec or spec.nccl_ib_hca is None or len(others) == len(machine.nics):
            return
        if wrong := nccl_selection(spec.nccl_ib_hca, others):
            message = (
                f"sets its own NCCL_IB_HCA, which selects NICs that it was not granted: "
                f"{' '.join(wrong)}. Remove the variable to get the right value."
            )
            self._warn_pod(outcome.container, "UngrantedNICs", message)

    def _warn_pod(self, container: Container, reason: str, message: str) -> None:
        log.warning("%s %s", container, message)
        if self._events and container.pod_spec and container.spec:
            message = f"Container {container.spec.name} {message}"
            self._events.about_pod(container.pod_spec, reason, message)
