"""Turns decisions and changes of health into log lines, metrics, Events and recent history."""

import asyncio
import logging
from dataclasses import dataclass, field

from devplugin.daemon.history import History
from devplugin.daemon.metrics import Counts
from devplugin.edits import nccl
from devplugin.frontends.deviceplugin import CALL_SECONDS
from devplugin.frontends.deviceplugin.attribution import SAME_CONTAINER_SECONDS
from devplugin.kube import Events
from devplugin.model import Condition, Container, Device, Grants
from devplugin.node.node import Node
from devplugin.placement import Assessor, Decision, Outcome
from devplugin.placement.companions import all_devices, companions
from devplugin.resources import Mode

log = logging.getLogger(__name__)


@dataclass
class _Admitting:
    container: Container
    holds: Grants = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    timer: asyncio.TimerHandle | None = None


class Reporter:
    def __init__(self, node: Node, counts: Counts, events: Events | None) -> None:
        self.history = History()
        self._node, self._counts, self._events = node, counts, events
        self._assessor = Assessor(node.resources, node.strategies)
        self._admitting: _Admitting | None = None

    def decided(self, decision: Decision, seconds: float, list_seconds: float) -> None:
        self._counts.call_seconds.labels("GetPreferredAllocation").observe(seconds)
        self._counts.list_seconds.observe(list_seconds)
        for fallback in decision.fallbacks:
            self._counts.fallbacks.labels(fallback.cause).inc()
            log.warning("%s: %s: %s", decision.request.container, fallback.cause, fallback.detail)

    def allocated(
        self, container: Container, holds: Grants, decision: Decision | None, seconds: float
    ) -> None:
        self._counts.call_seconds.labels("Allocate").observe(seconds)
        ours = self._node.resources.advertised.keys()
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

    def health_changed(self, device: Device, condition: Condition | None) -> None:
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
        current, self._admitting = self._admitting, None
        if current is None:
            return
        if current.timer:
            current.timer.cancel()
        container, resources = current.container, self._node.resources
        if (
            container.pod_spec
            and not container.wants.keys() & resources.advertised.keys() <= current.holds.keys()
        ):
            log.info("%s: its admission ended half way", container)
            return
        if self._assessor.resources is not resources:
            self._assessor = Assessor(resources, self._node.strategies)
        outcome = self._assessor.outcome(container, current.holds, current.decisions)
        self.history.add(outcome)
        self._counts.placed(outcome)
        names = " ".join(name for names in outcome.names.values() for name in names)
        log.info("%s: %s, chosen by %s", container, names, outcome.strategy)
        if shortfall := "; ".join(outcome.shortfall):
            message = f"got {names}, which is less than an idle node would give. {shortfall}"
            self._warn_pod(container, "PlacementDegraded", message)
        self._check_own_hcas(outcome)
        self._check_single_nic(outcome)
        self._check_companions(outcome)

    def _check_companions(self, outcome: Outcome) -> None:
        """A container keeps its NICs for life, so it never gets those that are out now."""
        resources, container = outcome.resources, outcome.container
        due = (
            companions(self._node.healthy_resources, container, outcome.holds)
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
        """Under Mellanox's plugin, a request for 1 meant every NIC."""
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
        spec, machine = outcome.container.spec, outcome.resources.machine
        granted = all_devices(outcome.resources, outcome.container, outcome.holds)
        others = [nic.name for nic in machine.nics if nic.id not in granted]
        if not spec or spec.nccl_ib_hca is None or len(others) == len(machine.nics):
            return
        if wrong := nccl.selected(spec.nccl_ib_hca, others):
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
