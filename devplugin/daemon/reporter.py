"""Logs and counts what was decided."""

import logging

from prometheus_client import CollectorRegistry, Counter

from devplugin.admission import Subject
from devplugin.daemon.node import Node
from devplugin.model import Grants
from devplugin.planner import Cause, Decision

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.registry = CollectorRegistry()
        self._fallbacks = Counter(
            "devplugin_fallbacks", "Answers that fell back.", ["cause"], registry=self.registry
        )
        for cause in Cause:
            self._fallbacks.labels(cause)

    def decided(self, decision: Decision, seconds: float, list_seconds: float) -> None:
        for fallback in decision.fallbacks:
            self._fallbacks.labels(fallback.cause).inc()
            log.warning("%s: %s: %s", decision.question.subject, fallback.cause, fallback.detail)

    def allocated(
        self, subject: Subject, resource: str, holds: Grants, decision: Decision | None, _: float
    ) -> None:
        entries = self._node.ever_offered[resource]
        names = " ".join(entry.device.name for i, entry in entries.items() if i in holds[resource])
        chooser = decision.strategy if decision else "the kubelet, without asking"
        log.info("%s: %s: %s, chosen by %s", subject, resource, names, chooser)
