"""Turns decisions and changes of health into log lines, metrics, Events and recent history."""

import asyncio
import logging
from dataclasses import dataclass, field

from devplugin.admission import Subject
from devplugin.admission.attribution import SAME_CONTAINER_SECONDS
from devplugin.cluster import Events
from devplugin.daemon.history import History
from devplugin.daemon.metrics import Counts
from devplugin.daemon.node import Node
from devplugin.handover import nccl
from devplugin.kubelet import CALL_SECONDS
from devplugin.model import Condition, Device, Grants
from devplugin.offers import Mode
from devplugin.planner import Assessor, Decision, Outcome
from devplugin.planner.companions import all_devices, companions

log = logging.getLogger(__name__)


@dataclass
class _Admitting:
    subject: Subject
    holds: Grants = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    timer: asyncio.TimerHandle | None = None


class Reporter:
    def __init__(self, node: Node, counts: Counts, events: Events | None) -> None:
        self.history = History()
        self._node, self._counts, self._events = node, counts, events
        self._assessor = Assessor(node.offers, node.strategies)
        self._admitting: _Admitting | None = None

    def decided(self, decision: Decision, seconds: float, list_seconds: float) -> None:
        self._counts.call_seconds.labels("GetPreferredAllocation").observe(seconds)
        self._counts.list_seconds.observe(list_seconds)
        for fallback in decision.fallbacks:
            self._counts.fallbacks.labels(fallback.cause).inc()
            log.warning("%s: %s: %s", decision.question.subject, fallback.cause, fallback.detail)

    def allocated(
        self, subject: Subject, holds: Grants, decision: Decision | None, seconds: float
    ) -> None:
        self._counts.call_seconds.labels("Allocate").observe(seconds)
        ours = self._node.offers.advertised.keys()
        if len(ours & holds.keys()) <= 1:
            self._conclude()
        current = self._admitting = self._admitting or _Admitting(subject)
        current.subject, current.holds = subject, holds
        current.decisions += [decision] if decision else []
        if subject.wants.keys() & ours <= holds.keys():
            self._conclude()
        else:  # the next call may be slow; after a guess or a rejection, it may never come
            if current.timer:
                current.timer.cancel()
            seconds = SAME_CONTAINER_SECONDS + (CALL_SECONDS if subject.spec else 0)
            current.timer = asyncio.get_running_loop().call_later(seconds, self._conclude)

    def refused(self, subject: Subject, why: str) -> None:
        self._warn_pod(subject, "AllocationRefused", f"is refused: {why}")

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
        subject, offers = current.subject, self._node.offers
        if (
            subject.spec
            and not subject.wants.keys() & offers.advertised.keys() <= current.holds.keys()
        ):
            log.info("%s: its admission ended half way", subject)
            return
        if self._assessor.offers is not offers:
            self._assessor = Assessor(offers, self._node.strategies)
        outcome = self._assessor.outcome(subject, current.holds, current.decisions)
        self.history.add(outcome)
        self._counts.placed(outcome)
        names = " ".join(name for names in outcome.names.values() for name in names)
        log.info("%s: %s, chosen by %s", subject, names, outcome.strategy)
        if shortfall := "; ".join(outcome.shortfall):
            message = f"got {names}, which is less than an idle node would give. {shortfall}"
            self._warn_pod(subject, "PlacementDegraded", message)
        self._check_own_hcas(outcome)
        self._check_single_nic(outcome)
        self._check_companions(outcome)

    def _check_companions(self, outcome: Outcome) -> None:
        """A container keeps its NICs for life, so it never gets those that are out now."""
        offers, subject = outcome.offers, outcome.subject
        due = (
            companions(self._node.healthy_offers, subject, outcome.holds)
            if offers.conditions
            else {}
        )
        got = all_devices(offers, subject, outcome.holds) if due else frozenset()
        out = {
            f"{nic.name} ({offers.conditions[nic.id].reason})": None
            for nics in due.values()
            for nic in nics
            if nic.id not in got and nic.id in offers.conditions
        }
        if out:
            self._warn_pod(subject, "MissingNICs", f"does not get {', '.join(out)}")

    def _check_single_nic(self, outcome: Outcome) -> None:
        """Under Mellanox's plugin, a request for 1 meant every NIC."""
        offers, names = outcome.offers, outcome.names
        gpus = len(offers.devices({r: outcome.holds.get(r, ()) for r in offers.gpu_resources}))
        nics = [(resource, n) for resource in offers.nic_resources for n in names.get(resource, ())]
        if gpus < 2 or len(nics) != 1:
            return
        offer = offers.advertised[nics[0][0]]
        if offer.mode is Mode.EXCLUSIVE and len(offer.members) > 1:
            message = (
                f"has {gpus} GPUs but only one NIC: {offer.resource} counts NICs here, and is "
                "not a pool in which 1 means all. Ask for as many as the GPUs need."
            )
            self._warn_pod(outcome.subject, "SingleNIC", message)

    def _check_own_hcas(self, outcome: Outcome) -> None:
        container, machine = outcome.subject.container, outcome.offers.machine
        granted = all_devices(outcome.offers, outcome.subject, outcome.holds)
        others = [nic.name for nic in machine.nics if nic.id not in granted]
        if not container or container.nccl_ib_hca is None or len(others) == len(machine.nics):
            return
        if wrong := nccl.selected(container.nccl_ib_hca, others):
            message = (
                f"sets its own NCCL_IB_HCA, which selects NICs that it was not granted: "
                f"{' '.join(wrong)}. Remove the variable to get the right value."
            )
            self._warn_pod(outcome.subject, "UngrantedNICs", message)

    def _warn_pod(self, subject: Subject, reason: str, message: str) -> None:
        log.warning("%s %s", subject, message)
        if self._events and subject.spec and subject.container:
            message = f"Container {subject.container.name} {message}"
            self._events.about_pod(subject.spec, reason, message)
