"""A request in the search's own terms: bit masks and gains."""

from __future__ import annotations

from typing import NamedTuple

from devplugin.model import Gpu, Request
from devplugin.model.quality import even_share
from devplugin.strategy.search.objective import Objective

_GPUS_FIRST = 1 << 24


class Item(NamedTuple):
    """A candidate."""

    gain: int
    order_bit: int
    device_bit: int
    forced: bool
    shared_place: int
    """Its weighted place in the sorters' order if it is shared, else 0. `gain` includes it."""


class Want(NamedTuple):
    """A demand: `size` of `items`."""

    size: int
    items: list[Item]
    of_gpus: bool

    def settled(self, score: int) -> Want:
        """With no choice left but the one in `score`."""
        return self._replace(items=[item for item in self.items if item.order_bit & score])


class Problem:
    def __init__(self, request: Request, objective: Objective) -> None:
        self.objective = objective
        self.demands = sorted(
            (demand for demand in request.demands if demand.candidates),
            key=lambda d: (not isinstance(d.candidates[0].device, Gpu), d.resource),
        )
        # What a pod already holds counts as idle and then taken, so that its second call
        # maximises the same sum as its first, and finds the same set.
        offered = (c.device.id for demand in self.demands for c in demand.candidates)
        self.idle = objective.mask(request.idle.union(offered))
        self._wants = []
        order_bit = 1 << objective.scale.width
        for demand in self.demands:
            items = []
            for place, candidate in enumerate(demand.candidates):
                order_bit >>= 1
                weight = _GPUS_FIRST if isinstance(candidate.device, Gpu) else 1
                shared_place = place * weight if candidate.total > 1 else 0
                gain = objective.gain(candidate.device, self.idle) + order_bit
                gain -= shared_place * objective.scale.shared_order
                device_bit, forced = objective.bits[candidate.device.id], candidate.must_include > 0
                items.append(Item(gain, order_bit, device_bit, forced, shared_place))
            self._wants.append(Want(demand.span, items, items[0].device_bit <= objective.gpus))
        self.share = even_share(
            gpus=sum(want.size for want in self._wants if want.of_gpus),
            nics=sum(want.size for want in self._wants if not want.of_gpus),
        )

    @property
    def may_repeat_a_device(self) -> bool:
        """Whether a placement could have one device twice, as two MIG instances of one GPU."""
        seen = 0
        for size, items, _ in self._wants:
            devices = {item.device_bit for item in items}
            if seen & sum(devices) or (size > 1 and len(devices) < len(items)):
                return True
            seen |= sum(devices)
        return False

    def wants(self, without: frozenset[str] = frozenset()) -> list[Want]:
        barred = self.objective.mask(without)
        return [
            Want(size, [item for item in items if not item.device_bit & barred], of_gpus)
            for size, items, of_gpus in self._wants
        ]

    def grants(self, score: int) -> dict[str, dict[str, int]]:
        return {
            demand.resource: demand.deal(
                candidate
                for candidate, item in zip(demand.candidates, want.items, strict=True)
                if item.order_bit & score
            )
            for demand, want in zip(self.demands, self._wants, strict=True)
        }
