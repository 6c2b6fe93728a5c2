"""One search's input: the request in the search's own terms, and the budget that it may spend."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from devplugin.model import Gpu, Request
from devplugin.model.quality import even_share
from devplugin.strategy.search.objective import Objective

_GPUS_FIRST = 1 << 24

_MANY_CANDIDATES = 48  # beyond it steps cost more, and time must be left for a second attempt
_STEPS_BETWEEN_LOOKS = 25_000  # at the clock; an everyday search ends before the first

# A step takes 0.1 to 0.2 microseconds. The seconds are only a backstop for a starved CPU.
_limits = ContextVar("search_limits", default=(140_000, 0.2))


class Item(NamedTuple):
    """A `Candidate` in the search's terms. `gain` is what taking it adds to the score."""

    gain: int
    order_bit: int
    device_bit: int
    forced: bool
    shared_place: int
    """Its weighted place in the sorters' order if it is shared, else 0. `gain` includes it."""


class Want(NamedTuple):
    """A `Demand` in the search's terms: `size` of `items`."""

    size: int
    items: list[Item]
    of_gpus: bool

    def settled(self, score: int) -> Want:
        """This demand with no choice left but the one that `score` names."""
        return self._replace(items=[item for item in self.items if item.order_bit & score])


class Problem:
    """A `Request` in the search's terms: bit masks for sets of devices, and integer gains."""

    def __init__(self, request: Request, objective: Objective) -> None:
        self.objective, self.rails = objective, request.rails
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
                gain += objective.scale.on_rails if candidate.device.id in self.rails else 0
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
        """The demands, GPUs first, without the candidates on these devices."""
        barred = self.objective.mask(without)
        return [
            Want(size, [item for item in items if not item.device_bit & barred], of_gpus)
            for size, items, of_gpus in self._wants
        ]

    def grants(self, score: int) -> dict[str, dict[str, int]]:
        """Decodes a score into the units that it grants, by resource and candidate."""
        return {
            demand.resource: demand.deal(
                candidate
                for candidate, item in zip(demand.candidates, want.items, strict=True)
                if item.order_bit & score
            )
            for demand, want in zip(self.demands, self._wants, strict=True)
        }


@contextlib.contextmanager
def search_limits(*, steps: int | None = None, seconds: float | None = None) -> Iterator[None]:
    """Sets the budget of the searches inside the block, and in the tasks that it starts.

    It is no argument of `search`, because a binder gets only a `Request`, whose fields are public.
    """
    outer_steps, outer_seconds = _limits.get()
    token = _limits.set(
        (outer_steps if steps is None else steps, outer_seconds if seconds is None else seconds)
    )
    try:
        yield
    finally:
        _limits.reset(token)


class Exhausted(Exception):
    """A search has spent its budget."""


class Budget:
    """How long one exact search may run. It counts steps, so equal states get equal answers."""

    def __init__(self, candidates: int) -> None:
        steps, seconds = _limits.get()
        self._limit = steps if candidates <= _MANY_CANDIDATES else steps // 2
        self._spent = 0
        self._next_look = min(_STEPS_BETWEEN_LOOKS, self._limit)
        self._deadline = time.monotonic() + seconds

    def spend(self, steps: int) -> None:
        self._spent += steps
        if self._spent > self._next_look:
            if self._spent > self._limit or time.monotonic() > self._deadline:
                raise Exhausted
            self._next_look = min(self._spent + _STEPS_BETWEEN_LOOKS, self._limit)
