"""An explanation, for people: in full for `explain`, and in brief for `status`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.table import Table

from devplugin.cli.render import hanging
from devplugin.placement.explanation import Explanation

_CRITERIA = {
    "nvlink_pairs": "GPU pairs with NVLink",
    "nvlinks": "NVLinks",
    "link_layers": "kinds of link layer",
    "off_rails": "devices off the pod's rails",
    "same_pf_pairs": "NIC pairs that share a link",
    "gpudirect_pairs": "GPUDirect pairs",
    "same_numa_pairs": "same-NUMA GPU-NIC pairs",
    "numa_nodes": "NUMA nodes",
    "pcie_distance": "PCIe distance between GPUs",
    "evenly_near_nics": "NICs spread evenly over near GPUs",
    "near_nics": "NICs on a GPU's switch",
    "same_numa_nics": "NICs on a GPU's NUMA node",
    "gpus_with_near_nic": "GPUs with a near NIC",
    "nic_distance": "distance to the nearest NICs",
    "rate_gbps": "total NIC rate in Gb/s",
}
_TIES = {
    "leftovers": "as good for this pod, but it leaves less for the next",
    "order": "just as good, but later in order",
    "strategy": "the strategy's own criteria put it second",
}


def show(explanation: Explanation, warnings: Iterable[str]) -> None:
    console = Console(highlight=False)

    def say(lead: str, text: str) -> None:
        for line in hanging(lead, text, console.width):
            console.print(line)

    for warning in warnings:
        say("Warning: ", warning)
    for resource in explanation.devices:
        say("", resource)
        steps = [step for step in explanation.steps if step.resource == resource]
        for step in steps:
            left = (
                "skipped, for it would leave too few" if step.skipped else " ".join(step.candidates)
            )
            say(f"  {step.stage:12} ", left)
        say(f"  {'granted':12} ", " ".join(explanation.devices[resource]))
    second, idle = explanation.runner_up, explanation.on_idle_node
    columns = {
        "Winner": explanation.quality,
        "Runner-up": second and second.quality,
        "Idle node": idle,
    }
    table = Table("Criteria of topology, by rank", box=None, pad_edge=False)
    for title in filter(columns.get, columns):
        table.add_column(title, justify="right")
    for field, label in _CRITERIA.items():
        values = [getattr(quality, field) for quality in columns.values() if quality]
        if any(values):
            style = "bold" if second and second.lost_on == field else None
            table.add_row(label, *(f"{value:g}" for value in values), style=style)
    console.print(*(("", table, "") if table.rows else ("",)), sep="\n")
    for lead, text in in_brief(explanation):
        say(lead, text)


def in_brief(explanation: Explanation) -> Iterator[tuple[str, str]]:
    """Yields the outcome in a few lines, each as a lead and a text."""
    proof = ", the best that was free" if explanation.optimal else ""
    yield "Got: ", f"{_names(explanation.devices)}, by {explanation.strategy}{proof}"
    if second := explanation.runner_up:
        if (why := _TIES.get(field := second.lost_on)) is None:
            theirs, ours = getattr(second.quality, field), getattr(explanation.quality, field)
            why = f"it lost on {_CRITERIA[field]}, with {theirs:g} against {ours:g}"
        yield "Runner-up: ", f"{_names(second.devices)}; {why}"
    if explanation.shortfall:
        yield "Less than on an idle node: ", "; ".join(explanation.shortfall)
    for fallback in explanation.fallbacks:
        yield "Fell back: ", f"{fallback.cause}: {fallback.detail}"


def _names(devices: Mapping[str, Sequence[str]]) -> str:
    return " ".join(name for names in devices.values() for name in names)
