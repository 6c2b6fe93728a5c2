"""For a machine that is no tree: try every set if there are few, else swap while it helps."""

import itertools
import math
from collections.abc import Iterator, Sequence

from devplugin.strategy.search.objective import Tally
from devplugin.strategy.search.problem import Item, Problem, Want

_EFFORT = 6000  # sets scored, times the devices in each and the groups

_Choice = tuple[Item, ...]


def polish(problem: Problem, score: int) -> tuple[int, bool]:
    """The order bits of a set no worse than `score`'s, and whether it is proven the best."""
    wants = problem.wants()
    best = tuple(item for want in wants for item in want.items if item.order_bit & score)
    tries = _EFFORT // (len(best) + len(problem.objective.terms) // 4 + 1)
    if proven := math.prod(_count(want) for want in wants) <= tries:
        every = itertools.product(*map(_choices, wants))
        best = max((sum(parts, ()) for parts in every), key=lambda choice: _rank(problem, choice))
    else:
        start = None
        while best != start:
            start, swaps = best, list(itertools.islice(_swaps(best, wants), tries))
            tries -= len(swaps)
            best = max([best, *swaps], key=lambda choice: _rank(problem, choice))
    return sum(item.order_bit for item in best), proven


def _count(want: Want) -> int:
    forced = sum(item.forced for item in want.items)
    return math.comb(len(want.items) - forced, want.size - forced)


def _choices(want: Want) -> list[_Choice]:
    forced = tuple(item for item in want.items if item.forced)
    optional = [item for item in want.items if not item.forced]
    return [forced + rest for rest in itertools.combinations(optional, want.size - len(forced))]


def _swaps(choice: _Choice, wants: Sequence[Want]) -> Iterator[_Choice]:
    taken = set(choice)
    for want in wants:
        leaving = [item for item in want.items if item in taken and not item.forced]
        for old, new in itertools.product(leaving, [i for i in want.items if i not in taken]):
            yield tuple(new if item is old else item for item in choice)


def _rank(problem: Problem, choice: _Choice) -> tuple[tuple[float, ...], int]:
    objective = problem.objective
    taken = sum({item.device_bit for item in choice})
    left = problem.idle & ~taken
    score = sum(item.gain for item in choice)
    for members, value in objective.terms:
        gpus, nics = members & objective.gpus, members & ~objective.gpus
        counts = (taken & gpus, taken & nics, left & gpus, left & nics)
        score += value(Tally._make([*map(int.bit_count, counts), 0]))
    if objective.verdict is None:
        return (), score
    return objective.verdict([d for d, bit in objective.bits.items() if bit & taken]), score
