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
- The groups overlap or the distances are no tree, as in a hand-edited description. `polish` then
  improves the answer set by set, and proves it only by measuring every set.
- A placement could have one device twice, which the sums would count as two.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from devplugin.model import Machine, Placement, Request
from devplugin.strategy.search.budget import Budget, Exhausted
from devplugin.strategy.search.exact import best_choice
from devplugin.strategy.search.objective import Objective
from devplugin.strategy.search.polish import polish
from devplugin.strategy.search.problem import Problem, Want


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
        score, proven = max(best_choice(problem, wants, budget) for wants in alternatives), True
    if score is None:
        score = max(_one_at_a_time(problem, wants) for wants in alternatives)
    if not problem.objective.fits_tree:
        score, proven = polish(problem, score)
    optimal = proven and not problem.may_repeat_a_device
    return Placement(grants=problem.grants(score), optimal=optimal)


def _one_at_a_time(problem: Problem, wants: Sequence[Want]) -> int:
    settled = [want for want in wants if want.of_gpus]
    nics = [want for want in wants if not want.of_gpus]
    score = best_choice(problem, settled, budget=None, hoped_for=nics)
    for want in nics:
        settled = [*(earlier.settled(score) for earlier in settled), want]
        score = best_choice(problem, settled, budget=None)
    return score
