"""The second best placement, and what it lost on.

Any other set lacks at least one of the winner's devices. So the runner-up is the best of the plans
that result from barring each of them in turn.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace

from devplugin.model.quality import Quality, leftovers
from devplugin.placement.companions import all_devices
from devplugin.placement.decide import decide
from devplugin.placement.outcome import Outcome
from devplugin.placement.records import Decision


@dataclass(frozen=True, kw_only=True)
class RunnerUp:
    devices: Mapping[str, Sequence[str]]
    quality: Quality
    lost_on: str
    """The first field of `quality` that differs, or `leftovers`, `order` or `strategy`."""


def rivals(outcome: Outcome) -> Iterator[Decision]:
    """Each costs one search, so a caller that must stay responsive can pause between them."""
    for decision in outcome.decisions[:1]:
        for device in sorted(outcome.resources.devices(decision.plan)):
            request = replace(decision.request, barred=device)
            yield decide(request, outcome.resources, outcome.strategies)


def runner_up(outcome: Outcome, among: Iterable[Decision]) -> RunnerUp | None:
    resources, machine = outcome.resources, outcome.resources.machine
    plans = {all_devices(resources, outcome.container, rival.plan): rival.plan for rival in among}
    if not plans:
        return None
    winner = outcome.decisions[0]
    won = all_devices(resources, outcome.container, winner.plan)
    idle = resources.devices(winner.request.free)

    def standing(devices: frozenset[str]) -> tuple[tuple[float, ...], ...]:
        in_order = tuple(device in devices for device in machine.devices)
        return Quality.of(machine, devices).rank, leftovers(machine, idle - devices), in_order

    second = max(plans.keys() - {won}, key=standing, default=None)
    if second is None:
        return None
    quality, ours, theirs = Quality.of(machine, second), standing(won), standing(second)
    if ours < theirs:
        lost_on = "strategy"  # its stages, or the pod's other containers, overruled `topology`
    elif ours[0] != theirs[0]:
        values = zip(
            fields(Quality), astuple(Quality.of(machine, won)), astuple(quality), strict=True
        )
        lost_on = next(field.name for field, a, b in values if a != b)
    else:
        lost_on = "leftovers" if ours[1] != theirs[1] else "order"
    return RunnerUp(devices=resources.names(plans[second]), quality=quality, lost_on=lost_on)
