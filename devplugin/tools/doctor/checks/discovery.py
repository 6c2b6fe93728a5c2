"""What the plugin itself would warn of."""

from devplugin.tools.doctor.checks.gpus import NO_NVML
from devplugin.tools.doctor.facts import Facts
from devplugin.tools.doctor.findings import Findings, ok, warn
from devplugin.topology.overlay import FLAT

_HAVE_OWN_CHECKS = (*NO_NVML, FLAT, "uverbs", "rdma_cm", "gpus.handover.imex")


def warnings(facts: Facts) -> Findings:
    for text in facts.resources.warnings:
        if not any(part in text for part in _HAVE_OWN_CHECKS):
            seen, _, cure = text.rstrip(".").partition("; ")
            yield warn(seen, cure or "see `devplugin topo`")
    yield ok("discovery and the config give no other warning")
