"""Turns a front end's answers into log lines, metrics, Events on the pod, and history."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass, field

from devplugin.daemon.history import History
from devplugin.daemon.metrics import Metrics
from devplugin.daemon.pod_events import container_warnings, pod_warnings, summary
from devplugin.frontends import Allocated, Answer, Answers, Decided, Denied, Placed, Prepared
from devplugin.kube import Events
from devplugin.model import Container, PodSpec
from devplugin.node.idle_gate import IdleGate
from devplugin.node.state import NodeState
from devplugin.node.timeouts import CALL_SECONDS, SAME_CONTAINER_SECONDS
from devplugin.placement import Assessor, Decision, Outcome

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.005  # longer than the kubelet takes between two calls for one pod
_LONGEST_DELAY_SECONDS = 0.25


@dataclass
class _Admitting:
    """A container that has had some of its Allocate calls. It is reported after the last."""

    last: Allocated
    decisions: list[Decision] = field(default_factory=list)
    timer: asyncio.TimerHandle | None = None


class Reporter:
    """Takes the front end's answers from their queue while `run` runs, between admissions."""

    def __init__(
        self,
        answers: Answers,
        idle_gate: IdleGate,
        metrics: Metrics,
        history: History,
        events: Events | None,
    ) -> None:
        self._answers, self._idle_gate = answers, idle_gate
        self._metrics, self._history, self._events = metrics, history, events
        self._assessor: Assessor | None = None
        self._admitting: _Admitting | None = None
        self._placed: list[Outcome] = []
        """The containers so far of the pod being admitted."""

    async def run(self) -> None:
        while await self._answers.until_any():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_DELAY_SECONDS):
                    await self._idle_gate.wait(_QUIET_SECONDS)
            for answer in self._answers.take():
                self._report(answer)
                await asyncio.sleep(0)  # a call may have come

    def flush(self) -> None:
        """Reports all that is waiting, for somebody who is about to look."""
        for answer in self._answers.take():
            self._report(answer)

    def _report(self, answer: Answer) -> None:
        match answer:
            case Decided():
                self._decided(*answer)
            case Allocated():
                self._allocated(answer)
            case Denied(container, why):
                self._warn_container(container, "AllocationRefused", f"is refused: {why}")
            case Prepared(containers, state, seconds):
                self._metrics.call_seconds.labels("NodePrepareResources").observe(seconds)
                for placed in containers:
                    self._fell_back(placed.decisions[0])
                    self._assess(placed, state)

    def _decided(self, decision: Decision, seconds: float, list_seconds: float) -> None:
        self._metrics.call_seconds.labels("GetPreferredAllocation").observe(seconds)
        self._metrics.list_seconds.observe(list_seconds)
        self._fell_back(decision)

    def _fell_back(self, decision: Decision) -> None:
        for fallback in decision.fallbacks:
            self._metrics.fallbacks.labels(fallback.cause).inc()
            log.warning("%s: %s: %s", decision.request.container, fallback.cause, fallback.detail)

    def _allocated(self, answer: Allocated) -> None:
        container, holds, decision, state, seconds = answer
        self._metrics.call_seconds.labels("Allocate").observe(seconds)
        ours = state.resources.advertised.keys()
        if len(ours & holds.keys()) <= 1:
            self._conclude()
        current = self._admitting = self._admitting or _Admitting(answer)
        current.last = answer
        current.decisions += [decision] if decision else []
        if container.wants.keys() & ours <= holds.keys():
            self._conclude()
        else:  # the next call may be slow; after a guess or a rejection, it may never come
            if current.timer:
                current.timer.cancel()
            seconds = SAME_CONTAINER_SECONDS + (CALL_SECONDS if container.pod_spec else 0)
            current.timer = asyncio.get_running_loop().call_later(seconds, self._conclude)

    def _conclude(self) -> None:
        """Reports the container that was being admitted, if any."""
        current, self._admitting = self._admitting, None
        if current is None:
            return
        if current.timer:
            current.timer.cancel()
        container, holds, state = current.last.container, current.last.holds, current.last.state
        resources = state.resources
        if (
            container.pod_spec
            and not container.wants.keys() & resources.advertised.keys() <= holds.keys()
        ):
            log.info("%s: its admission ended half way", container)
            return
        kept = state.kept
        if old := sorted(i for r, ids in holds.items() for i in ids & kept.get(r, frozenset())):
            message = f"got IDs that were being withdrawn, and keeps them: {' '.join(old)}"
            self._warn_container(container, "WithdrawnDevices", message)
            return  # the rest would be told without them
        self._assess(Placed(container, holds, current.decisions), state)

    def _assess(self, placed: Placed, state: NodeState) -> None:
        """Reports a container that has all its devices."""
        container, resources = placed.container, state.resources
        if not self._assessor or self._assessor.resources is not resources:
            self._assessor = Assessor(resources, state.strategies)
        outcome = self._assessor.outcome(*placed)
        self._history.add(outcome)
        self._metrics.placed(outcome)
        log.info("%s: %s, chosen by %s", container, outcome.listed, outcome.strategy)
        for reason, message in container_warnings(outcome, state.healthy_resources):
            self._warn_container(container, reason, message)
        if container.pod and container.pod_spec:
            self._conclude_pod(container.pod_spec, outcome)

    def _conclude_pod(self, spec: PodSpec, outcome: Outcome) -> None:
        """Reports the pod as a whole, if this was the last of its containers to get devices."""
        earlier = (o for o in self._placed if (s := o.container.pod_spec) and s.uid == spec.uid)
        self._placed = [*earlier, outcome]
        ours = outcome.resources.advertised.keys()
        if [c for c in spec.containers if c.wants.keys() & ours][-1:] != [outcome.container.spec]:
            return
        if self._events:
            message = summary(self._placed)
            self._events.about_pod(spec.name, spec.uid, "DevicesPlaced", message, warning=False)
        for reason, message in pod_warnings(spec, self._placed):
            log.warning("%s: %s", spec.name, message)
            if self._events:
                self._events.about_pod(spec.name, spec.uid, reason, message, warning=True)

    def _warn_container(self, container: Container, reason: str, message: str) -> None:
        log.warning("%s %s", container, message)
        if self._events and container.pod and (pod := container.pod_spec) and container.spec:
            message = f"Container {container.spec.name} {message}"
            self._events.about_pod(pod.name, pod.uid, reason, message, warning=True)
