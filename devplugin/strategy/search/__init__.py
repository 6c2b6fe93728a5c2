"""Finds the best placement under an objective without trying every set.

The reasoning:

1. A real machine is a tree of groups: switches within host bridges within NUMA nodes. Nearly
   every criterion is a sum, over those groups, of a value that depends only on *how many* GPUs
   and NICs are taken from the group. The GPUDirect matching, for one, is the sum over switches
   of min(GPUs, NICs). `objective` packs the ranked criteria into one integer, so that comparing
   in order is just comparing sums.
2. So the best way to take g GPUs and n NICs from a subtree does not depend on the rest, and
   `exact` finds it bottom-up, once for each (g, n).
3. NVLink need not follow that tree, but it outranks everything else. GPUs with the same links
   to all others are interchangeable, so `nvlink` first finds how many to take of each such
   class, keeping all ties. Those counts then take the place of g.

Three things can spoil the proof, and then `Placement.optimal` is false:

- The steps run out. The GPUs are then chosen first, and the NICs after them.
- The groups overlap or the distances are no tree, as in a hand-edited description. `_polish` then
  improves the answer set by set, and proves it only by measuring every set.
- A placement could have one device twice, which the sums would count as two.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from devplugin.model import Machine, Placement, Request
from devplugin.strategy.search.exact import best_choice
from devplugin.strategy.search.objective import Objective, Tally
from devplugin.strategy.search.problem import Budget, Exhausted, Item, Problem, Want

_EFFORT = 6000  # sets scored, times the devices in each and the groups
_TIE_EFFORT = 25_000  # tied sets whose leftovers are measured, times the machine's devices squared

_Choice = tuple[Item, ...]


def search(
    request: Request,
    objective_for: Callable[[Machine, int], Objective],
    bars: Sequence[frozenset[str]] = (frozenset(),),
) -> Placement:
    """The best placement that avoids all the devices of at least one of `bars`."""
    candidates = sum(len(demand.candidates) for demand in request.demands)
    width = max(candidates, len(request.machine.devices)) | 63  # so that few differ
    problem = Problem(request, objective_for(request.machine, width))
    alternatives = [problem.wants(without=barred) for barred in bars]
    score, proven = None, False
    with suppress(Exhausted):
        budget = Budget(candidates)
        score = max(best_choice(problem, wants, budget) for wants in alternatives)
        proven = True
    if score is None:
        score = max(_one_at_a_time(problem, wants) for wants in alternatives)
    if not problem.objective.fits_tree:
        score, proven = _polish(problem, score)
    optimal = proven and not problem.may_repeat_a_device
    return Placement(grants=problem.grants(score), optimal=optimal)


def _one_at_a_time(problem: Problem, wants: Sequence[Want]) -> int:
    """The fallback when the steps run out: chooses the GPUs, then each NIC resource in turn."""
    settled = [want for want in wants if want.of_gpus]
    nics = [want for want in wants if not want.of_gpus]
    score = best_choice(problem, settled, budget=None, hoped_for=nics)
    for want in nics:
        settled = [*(earlier.settled(score) for earlier in settled), want]
        score = best_choice(problem, settled, budget=None)
    return score


def _polish(problem: Problem, score: int) -> tuple[int, bool]:
    """Improves `score`'s set on a machine that is no tree: tries all sets if few, or else swaps.

    Returns the order bits of the best set found, and whether it is proven the best.
    """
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
        return *measure.pod(objective.ids(_taken(choice)), problem.rails), -shared_places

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
