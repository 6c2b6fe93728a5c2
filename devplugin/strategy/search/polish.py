"""For a machine that is no tree: try every set if there are few, else swap while it helps."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from devplugin.strategy.search.objective import Tally
from devplugin.strategy.search.problem import Item, Problem, Want

_EFFORT = 6000  # sets scored, times the devices in each and the groups
_TIE_EFFORT = 25_000  # tied sets whose leftovers are measured, times the machine's devices squared

_Choice = tuple[Item, ...]


def polish(problem: Problem, score: int) -> tuple[int, bool]:
    """The order bits of a set no worse than `score`'s, and whether it is proven the best."""
    wants, objective = problem.wants(), problem.objective
    best = tuple(item for want in wants for item in want.items if item.order_bit & score)
    tries = _EFFORT // (len(best) + len(objective.terms) // 4 + 1)
    proven = False
    if math.prod(_count(want) for want in wants) <= tries:
        every = itertools.product(*map(_choices, wants))
        best, proven = _best(problem, (sum(parts, ()) for parts in every))
    else:
        start = None
        while best != start and tries:
            start, swaps = best, list(itertools.islice(_swaps(best, wants), tries))
            tries -= len(swaps)
            best, _ = _best(problem, [best, *swaps])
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


def _best(problem: Problem, choices: Iterable[_Choice]) -> tuple[_Choice, bool]:
    """The best of `choices`, and whether that is certain."""
    objective, measure = problem.objective, problem.objective.measure
    if measure is None:
        return max(choices, key=lambda c: _sum_of_terms(problem, c)), not objective.approximate

    def for_the_pod(choice: _Choice) -> tuple[float, ...]:
        shared_places = sum(item.shared_place for item in choice)
        return *measure.pod(objective.ids(_taken(choice))), -shared_places

    def for_the_next(choice: _Choice) -> tuple[float, ...]:
        order = sum(item.order_bit for item in choice)
        return *measure.leftovers(objective.ids(problem.idle & ~_taken(choice))), order

    ranks = {choice: for_the_pod(choice) for choice in choices}
    top = max(ranks.values())
    ties = [choice for choice, rank in ranks.items() if rank == top]
    ties.sort(key=lambda choice: _sum_of_terms(problem, choice), reverse=True)
    most = 1 + _TIE_EFFORT // len(objective.bits) ** 2
    return max(ties[:most], key=for_the_next), len(ties) <= most


def _sum_of_terms(problem: Problem, choice: _Choice) -> int:
    objective, taken = problem.objective, _taken(choice)
    left = problem.idle & ~taken
    score = sum(item.gain for item in choice)
    for members, value in objective.terms:
        gpus, nics = members & objective.gpus, members & ~objective.gpus
        counts = (taken & gpus, taken & nics, left & gpus, left & nics)
        score += value(Tally._make([*map(int.bit_count, counts), 0, problem.share]))
    return score


def _taken(choice: _Choice) -> int:
    return sum({item.device_bit for item in choice})
