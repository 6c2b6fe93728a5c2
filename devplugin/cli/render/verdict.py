"""The end of `demo`: what a machine loses under separate plugins, and whether ours helps."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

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
_ALWAYS_TOLD = "near_nics", "nvlinks"
_WORTH_IT = 10  # percentage points
_METHOD = (
    f"Now {PODS} pods of up to 8 GPUs, with up to their share of the NICs, come and go. The table "
    "sums what they get, and what each would get on an idle node. Separate plugins are a model: "
    "one picks the best-linked free GPUs, as NVIDIA's does, and the other leaves the NICs to the "
    "kubelet, which draws them at random. A NUMA policy (the topology manager's best-effort) "
    "first confines the pod to the fewest NUMA nodes that can hold it."
)


class _Loss(NamedTuple):
    """The share of one measure that each contender loses, in whole per cent."""

    separate: int
    numa_policy: int
    ours: int

    @classmethod
    def of(cls, totals: Totals, measure: str) -> "_Loss":
        *got, possible = (total[measure] for total in totals)
        return cls(*(round(100 - 100 * count / possible) for count in got))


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
    """Says whether ours is worth it on this machine, and then what it gains or why it cannot."""
    machine, size = offer.machine, offer.size
    if machine.gpus and (not size.gpus or (machine.nics and not size.nics)):
        return (
            f"not simulated. These pods request whole {'NICs' if size.gpus else 'GPUs'} of their "
            "own, and none is on offer. To see what they would gain, leave out --config."
        )
    losses = {measure: _Loss.of(totals, measure) for measure in _measures(offer, totals)}
    gains = [measure for measure, loss in losses.items() if loss.ours < loss.separate]
    if not gains:
        sentences = [f"this machine has nothing to gain in placement: {_why_no_gain(offer)}."]
        return " ".join([*sentences, *_unseen(offer, losses)])

    first, *others = dict.fromkeys([gains[0], *(m for m in _ALWAYS_TOLD if m in losses)])
    sentences = [
        _answer([losses[measure] for measure in (first, *others)]),
        "This machine loses {1}% of its {0} under separate plugins, {2}% with a NUMA policy, and "
        "{3}% under devplugin.".format(_NAMES[first], *losses[first]),
    ]
    for measure in others:
        shares = "{}%, {}% and {}%".format(*losses[measure]) if any(losses[measure]) else "none"
        sentences.append(f"Of its {_NAMES[measure]} it loses {shares}.")
    return " ".join([*sentences, *_unseen(offer, losses)])


def _answer(losses: Sequence[_Loss]) -> str:
    if all(loss.separate - loss.ours < _WORTH_IT for loss in losses):
        return "little to gain."
    if all(loss.numa_policy - loss.ours < _WORTH_IT for loss in losses):
        return "worth it if you run no NUMA policy; if you do, there is little to gain."
    return "worth it."


def _measures(offer: Offer, totals: Totals) -> list[str]:
    """The measures that this machine has. With one NIC a GPU, near NICs would repeat the pairs."""
    several = offer.size.nics >= 2 * offer.size.gpus
    return [m for m in _NAMES if totals.possible[m] and (several or m != "near_nics")]


def _why_no_gain(offer: Offer) -> str:
    machine, (gpus, nics) = offer.machine, (offer.idle.get(r, ()) for r in (offer.gpus, offer.nics))
    if not gpus:
        return "it shows no GPU"
    distances = {machine.distance(gpu, nic) for gpu in gpus for nic in nics}
    if not distances:
        return "NVIDIA's plugin picks its GPUs as well as devplugin does"
    if len(distances) == 1:
        return f"every NIC is equally far from every GPU ({distances.pop().name})"
    return "separate plugins place these pods no worse than devplugin with this config"


def _unseen(offer: Offer, measures: Collection[str]) -> Iterator[str]:
    """What the machine may have although its file does not show it."""
    if offer.machine.gpus and not offer.machine.nics:
        yield (
            "Its topology shows no RDMA NIC. If there are some, as with EFA on AWS, give the "
            "output of `lstopo --of xml` instead."
        )
    elif offer.machine.gpus and "gpudirect_pairs" not in measures:
        yield (
            "Its topology shows no GPUDirect pair, for no NIC on offer shares a PCIe switch with a "
            "GPU. If it is a VM, which can hide them, try the provider's NCCL XML."
        )
