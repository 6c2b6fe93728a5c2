"""What a pod's owner is told of its placement: one summary, and any warnings with their reasons."""

import math
from collections.abc import Iterator, Sequence

from devplugin.edits.nics import nccl_selection
from devplugin.model import InputError, PodSpec
from devplugin.model.errors import unknown
from devplugin.placement import Outcome
from devplugin.placement.companions import all_devices, companions
from devplugin.placement.rails import lacking_rails, parse_rails
from devplugin.placement.requirements import check_requirements, requirements_met
from devplugin.resources import Mode, Resources


def summary(outcomes: Sequence[Outcome]) -> str:
    """Each container's devices, and how good they are."""
    return " ".join(map(_described, outcomes))


def _described(outcome: Outcome) -> str:
    resources, quality, spec = outcome.resources, outcome.quality, outcome.container.spec
    devices = all_devices(resources, outcome.container, outcome.holds)
    gpus = sum(gpu.id in devices for gpu in resources.machine.gpus)
    facts = []
    if gpus > 1:
        facts.append(f"NVLink pairs {quality.nvlink_pairs}/{math.comb(gpus, 2)}")
    if pairs := min(gpus, len(devices) - gpus):
        facts.append(f"GPUDirect pairs {quality.gpudirect_pairs}/{pairs}")
    if gpus > 1:
        facts.append(f"NUMA nodes {quality.numa_nodes}")
    if outcome.on_idle_node:
        facts.append(f"{'less than' if outcome.shortfall else 'as good as'} on an idle node")
    if causes := dict.fromkeys(fallback.cause for fallback in outcome.fallbacks):
        facts.append(f"fell back ({' '.join(causes)})")
    got = f"Container {spec.name if spec else ''} got {outcome.listed}, by {outcome.strategy}"
    return f"{got}: {', '.join(facts)}." if facts else f"{got}."


def pod_warnings(spec: PodSpec, outcomes: Sequence[Outcome]) -> Iterator[tuple[str, str]]:
    """Yields a reason and a message for each annotation of the pod's that was not honoured."""
    resources, strategies = outcomes[-1].resources, outcomes[-1].strategies
    if spec.strategy is not None and spec.strategy not in strategies:
        why = unknown("strategy", spec.strategy[:63], strategies)
        yield "UnknownStrategy", f"The annotation devplugin/strategy is ignored: {why}"
    try:
        parse_rails(spec.rails, "The annotation devplugin/rails is ignored")
    except InputError as error:
        yield "UnknownRails", str(error)
    if lacking := lacking_rails(resources, spec.rails):
        yield "UnknownRails", f"The annotation devplugin/rails is {spec.rails!r}, but {lacking}."
    try:
        check_requirements(spec, "The annotation devplugin/require is ignored")
    except InputError as error:
        yield "RequirementUnmet", str(error)
        return
    if required := spec.required:
        held = {each.container.spec.name: each.holds for each in outcomes if each.container.spec}
        met = requirements_met(resources, spec, held)
        if unmet := ", ".join(sorted(required - met)):
            cure = "Only a scheduler with devplugin's extender can keep a pod from such a node."
            yield "RequirementUnmet", f"Its devices do not meet devplugin/require: {unmet}. {cure}"


def container_warnings(outcome: Outcome, healthy: Resources) -> Iterator[tuple[str, str]]:
    """Yields a reason, and a message that follows the container's name.

    `healthy` is what would be advertised if every device were well.
    """
    if shortfall := "; ".join(outcome.shortfall):
        message = f"got {outcome.listed}, which is less than an idle node would give. {shortfall}"
        yield "PlacementDegraded", message
    if skipped := next((f for f in outcome.fallbacks if f.cause.startswith("strategy_")), None):
        yield "StrategySkipped", f"was placed without its strategy: {skipped.detail}"
    yield from _ungranted_nics(outcome)
    yield from _single_nic(outcome)
    yield from _missing_nics(outcome, healthy)


def _ungranted_nics(outcome: Outcome) -> Iterator[tuple[str, str]]:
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
        yield "UngrantedNICs", message


def _single_nic(outcome: Outcome) -> Iterator[tuple[str, str]]:
    """Warns a pod with several GPUs and one NIC: under Mellanox's plugin, 1 meant every NIC."""
    resources, names = outcome.resources, outcome.names
    gpus = len(resources.devices({r: outcome.holds.get(r, ()) for r in resources.gpu_resources}))
    nics = [(resource, n) for resource in resources.nic_resources for n in names.get(resource, ())]
    if gpus < 2 or len(nics) != 1:
        return
    advertised = resources.advertised[nics[0][0]]
    if advertised.mode is Mode.EXCLUSIVE and len(advertised.members) > 1:
        message = (
            f"has {gpus} GPUs but only one NIC: {advertised.resource} counts NICs here, and is "
            "not a pool in which 1 means all. Ask for as many as the GPUs need."
        )
        yield "SingleNIC", message


def _missing_nics(outcome: Outcome, healthy: Resources) -> Iterator[tuple[str, str]]:
    """Warns of NICs that would have come along, were they healthy. They never will."""
    resources, container = outcome.resources, outcome.container
    due = companions(healthy, container, outcome.holds) if resources.conditions else {}
    got = all_devices(resources, container, outcome.holds) if due else frozenset()
    out = {
        f"{nic.name} ({resources.conditions[nic.id].reason})": None
        for nics in due.values()
        for nic in nics
        if nic.id not in got and nic.id in resources.conditions
    }
    if out:
        yield "MissingNICs", f"does not get {', '.join(out)}"
