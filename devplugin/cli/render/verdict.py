"""The end of `demo`: what a machine loses under separate plugins, and whether ours helps."""

from collections import Counter
from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from devplugin.tools.simulator.churn import PODS, Offer, Totals

NEAR_NICS = "NICs on a GPU's switch"
_NAMES = {
    "gpudirect_pairs": "GPUDirect pairs",
    "near_nics": NEAR_NICS,
    "same_numa_pairs": "same-NUMA GPU-NIC pairs",
    "nvlinks": "NVLinks",
}
_METHOD = (
    f"Now {PODS} pods of up to 8 GPUs, each with its share of the NICs, come and go. The table "
    "sums what they get, and what each would get on an idle node. Separate plugins are a model: "
    "one picks the best-linked free GPUs, as NVIDIA's does, and the other leaves the NICs to the "
    "kubelet, which draws them at random. A NUMA policy (the topology manager's best-effort) "
    "first confines the pod to the fewest NUMA nodes that can hold it."
)


def report(offer: Offer, totals: Totals) -> Iterator[RenderableType]:
    """The churn's method and totals, if it had anything to measure, and then the verdict."""
    if measures := _measures(offer, totals):
        table = Table("", "separate", "+ NUMA policy", "devplugin", "idle", box=box.SIMPLE_HEAD)
        for measure in measures:
            table.add_row(_NAMES[measure], *(str(total[measure]) for total in totals))
        yield Text(_METHOD)
        yield table
    yield Text(f"Verdict: {verdict(offer, totals)}", "bold")


def verdict(offer: Offer, totals: Totals) -> str:
    """Says in a sentence or two what ours gains on this machine, or why it gains nothing."""

    def lost(total: Counter[str], measure: str) -> int:
        return round(100 - 100 * total[measure] / totals.possible[measure])

    if why := _not_played(offer):
        return f"none, for the pods here request whole GPUs and NICs of their own, and {why}."
    measures = _measures(offer, totals)
    gains = [m for m in measures if lost(totals.ours, m) < lost(totals.separate, m)]
    if not gains:
        why = _why_no_gain(offer)
        return " ".join(
            [f"this machine has nothing to gain in placement: {why}.", *_unseen(offer, measures)]
        )

    told = list(dict.fromkeys([gains[0], *{"nvlinks"}.intersection(measures)]))
    first = " and ".join(f"{lost(totals.separate, m)}% of its {_NAMES[m]}" for m in told)
    policy, ours = (
        " and ".join(f"{lost(total, m)}%" for m in told)
        for total in (totals.numa_policy, totals.ours)
    )
    sentences = [
        f"this machine loses {first} under separate plugins, {policy} with a NUMA policy, "
        f"and {ours} under devplugin."
    ]
    if "near_nics" in gains[1:]:
        shares = (lost(total, "near_nics") for total in totals)
        sentences.append("Of the {}, it loses {}%, {}% and {}%.".format(NEAR_NICS, *shares))
    if all(lost(totals.numa_policy, m) <= lost(totals.ours, m) for m in measures):
        sentences.append("The NUMA policy alone does as well as devplugin.")
    return " ".join([*sentences, *_unseen(offer, measures)])


def _measures(offer: Offer, totals: Totals) -> list[str]:
    """Those that this machine has any of. With one NIC a GPU, near NICs would repeat the pairs."""
    several = offer.size.nics >= 2 * offer.size.gpus
    return [m for m in _NAMES if totals.possible[m] and (several or m != "near_nics")]


def _not_played(offer: Offer) -> str | None:
    """Why the churn cannot speak for this machine, if it cannot."""
    machine, size = offer.machine, offer.size
    for kind, present, offered in (
        ("GPU", machine.gpus, size.gpus),
        ("NIC", machine.nics, size.nics),
    ):
        if machine.gpus and present and not offered:
            return f"every {kind} is shared, split, unhealthy or left out by the config"
    return None


def _why_no_gain(offer: Offer) -> str:
    machine, (gpus, nics) = offer.machine, (offer.idle.get(r, ()) for r in (offer.gpus, offer.nics))
    if not gpus:
        return "it shows no GPU"
    distances = {machine.distance(gpu, nic) for gpu in gpus for nic in nics}
    if not distances:
        return "NVIDIA's plugin picks its GPUs as well as devplugin does"
    if len(distances) == 1:
        return f"every NIC is equally far from every GPU ({distances.pop().name})"
    return "separate plugins place these pods as well as devplugin does with this config"


def _unseen(offer: Offer, measures: list[str]) -> Iterator[str]:
    """What the machine may have although its file does not show it."""
    if offer.machine.gpus and not offer.machine.nics:
        yield (
            "Its topology shows no RDMA NIC. If there are some, as with EFA on AWS, give the "
            "output of `lstopo --of xml` instead."
        )
    elif offer.machine.gpus and "gpudirect_pairs" not in measures:
        yield (
            "Its topology shows no GPUDirect pair, for no NIC on offer shares a PCIe switch with a "
            "GPU. A VM can hide its switches: for one, try the provider's NCCL XML."
        )
