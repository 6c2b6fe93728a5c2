"""Every node's free devices: its own report, brought up to date by the pods bound to it."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import msgspec

from devplugin.extender.memo import remembered
from devplugin.extender.verdict import Fit, State, Unknown, Wish, is_judged, judge
from devplugin.kube import Api
from devplugin.kube.manifests import Pod
from devplugin.kube.watch import Watch
from devplugin.model import InputError, Role
from devplugin.model.pods import peak
from devplugin.publish import report
from devplugin.publish.report import Reading, Units

log = logging.getLogger(__name__)

# A report is written only on change, so its age says nothing. One that misses a pod is stale.
STALE_SECONDS = 60
NO_REPORT = Unknown("it publishes no report")
STALE = Unknown("its report is stale: it lacks a pod that has started")
NODE_SECONDS = 0.25
UNCOUNTED = Unknown("there was no time to count its new pods")
_UNFINISHED = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}


class _Annotations(msgspec.Struct):
    text: str | None = msgspec.field(name=report.ANNOTATION, default=None)


class _Metadata(msgspec.Struct):
    name: str
    labels: dict[str, str] = {}
    annotations: _Annotations = msgspec.field(default_factory=_Annotations)


class _Status(msgspec.Struct):
    allocatable: dict[str, str] = {}


class Node(msgspec.Struct):
    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)


class Booking(NamedTuple):
    """A pod that wants devices."""

    node: str
    """Empty while it waits for the scheduler."""
    wish: Wish
    started: float = math.inf


@dataclass
class Member:
    node: Node | None = None
    reading: Reading | Unknown = NO_REPORT
    pods: dict[str, Booking] = field(default_factory=dict)
    """By UID, in the order of binding, which is the order of admission."""
    _worked_out: tuple[State | Unknown, float] | None = None

    def changed(self) -> None:
        self._worked_out = None

    def state(self, now: float, deadline: float = math.inf) -> State | Unknown:
        """`now` is Unix time, and `deadline` monotonic."""
        self._worked_out = self._worked_out or self._work_out(deadline)
        state, stale_at = self._worked_out or (UNCOUNTED, math.inf)
        return state if now < stale_at else STALE

    def _work_out(self, deadline: float) -> tuple[State | Unknown, float] | None:
        """None if time runs out. Its verdicts are remembered, so the next call gets further."""
        if isinstance(reading := self.reading, Unknown):
            return reading, math.inf
        offered = reading.shape.resources.placeable.keys()
        # What the report has for a pod that has since gone is free.
        state = State.of(reading.shape, reading.unhealthy).less(reading.held.get("", {}))
        unreported = []
        for uid, pod in self.pods.items():
            if uid in reading.held and (
                pod.started < math.inf or _covers(reading.held[uid], pod.wish, offered)
            ):
                state = state.less(reading.held[uid])
            elif pod.wish.resources & offered:
                unreported.append(pod)
        stale_at, deadline = math.inf, min(deadline, time.monotonic() + NODE_SECONDS)
        for pod in unreported:
            if time.monotonic() > deadline and not is_judged(state, pod.wish):
                return None
            verdict = judge(state, pod.wish)
            if isinstance(verdict, Unknown):
                return verdict, math.inf
            state = verdict.after if isinstance(verdict, Fit) else state
            if any(
                role is Role.APP and dict(w).keys() & offered for role, w in pod.wish.containers
            ):
                stale_at = min(stale_at, pod.started + STALE_SECONDS)  # the kubelet lists no others
        return remembered(state.shape, state.free, lambda: state), stale_at  # one for all alike


def _covers(held: Units, wish: Wish, offered: Set[str]) -> bool:
    """False if the report was made half way through the pod's admission."""
    return all(
        sum(held.get(resource, {}).values()) >= units
        for resource, units in peak(wish.spec).items()
        if resource in offered
    )


class Fleet:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.pods: dict[str, Booking] = {}
        """By UID, as the API server has them."""
        self.on_pod: Callable[[str], None] = lambda uid: None
        self.node_store, self.pod_store = _Nodes(self), _Pods(self)
        self._booked_on: dict[str, str] = {}

    def watches(self, api: Api) -> tuple[Watch[Node], Watch[Pod]]:
        return (
            Watch(api, "/api/v1/nodes", {}, Node, self.node_store, what="the nodes", paged=True),
            Watch(
                api, "/api/v1/pods", _UNFINISHED, Pod, self.pod_store, what="the pods", paged=True
            ),
        )

    def state(self, name: str, now: float, deadline: float = math.inf) -> State | Unknown:
        member = self.members.get(name)
        return member.state(now, deadline) if member else NO_REPORT

    def book(self, uid: str, booking: Booking | None) -> None:
        """Counts the pod on that node, or on none, in place of wherever it was counted."""
        before, node = self._booked_on.pop(uid, ""), booking.node if booking else ""
        if before and before != node:
            del self.members[before].pods[uid]
            self.members[before].changed()
            self.drop_if_gone(before)
        if booking and node:
            self._booked_on[uid] = node
            member = self.members.setdefault(node, Member())
            member.pods[uid] = booking
            member.changed()

    def drop_if_gone(self, name: str) -> None:
        if self.members[name].node is None and not self.members[name].pods:
            del self.members[name]


@dataclass
class _Nodes:
    fleet: Fleet

    def replace(self, objects: list[Node]) -> None:
        names = {node.metadata.name for node in objects}
        for name, member in list(self.fleet.members.items()):
            if member.node and name not in names:
                self.delete(member.node)
        for node in objects:
            self.put(node)

    def put(self, changed: Node) -> None:
        name, text = changed.metadata.name, changed.metadata.annotations.text
        member = self.fleet.members.setdefault(name, Member())
        before, member.node = member.node, changed
        if before and before.metadata.annotations.text == text:
            return
        try:
            member.reading = report.read(text) if text else NO_REPORT
        except InputError as error:
            if member.reading != (problem := Unknown(str(error))):
                log.warning("Node %s: %s", name, error)
            member.reading = problem
        member.changed()

    def delete(self, gone: Node) -> None:
        if member := self.fleet.members.get(gone.metadata.name):
            member.node, member.reading = None, NO_REPORT
            member.changed()
            self.fleet.drop_if_gone(gone.metadata.name)


@dataclass
class _Pods:
    fleet: Fleet

    def replace(self, objects: list[Pod]) -> None:
        for uid in self.fleet.pods.keys() - {pod.metadata.uid for pod in objects}:
            self._set(uid, None)
        for pod in objects:
            self.put(pod)

    def put(self, changed: Pod) -> None:
        spec, started = changed.to_model(), math.inf
        if not spec.awaiting_admission:
            started = time.time()
            with contextlib.suppress(ValueError):
                started = datetime.fromisoformat(changed.status.start_time or "").timestamp()
        booking = Booking(changed.spec.node_name, Wish.of(spec), started)
        self._set(spec.uid, booking if spec.wants_devices and not spec.finished else None)

    def delete(self, gone: Pod) -> None:
        self._set(gone.metadata.uid, None)

    def _set(self, uid: str, booking: Booking | None) -> None:
        fleet = self.fleet
        if booking == fleet.pods.get(uid):
            return
        if booking:
            fleet.pods[uid] = booking
        else:
            del fleet.pods[uid]
        if booking is None or booking.node:  # one that waits may be presumed on a node
            fleet.book(uid, booking)
        fleet.on_pod(uid)
