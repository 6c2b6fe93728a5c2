"""How many GPUs to take of each interchangeable class, for the most NVLink."""

from __future__ import annotations

import heapq
import operator
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from devplugin.strategy.search.objective import Fabric
from devplugin.strategy.search.problem import Budget

_TIES_WITHOUT_BUDGET = 4
_STEPS_FOR_A_TIE = 4  # each is searched later, so too many should end the search early


class Lot(NamedTuple):
    """The candidates of one demand that are in one class."""

    twins: int
    """The class."""
    least: int
    most: int
    unit: int
    """One of it, in the vector of counts by lot."""
    demand_unit: int
    """One of it, in the vector of counts by demand."""


class _Ways(NamedTuple):
    value: int
    counts: list[int]


def best_counts(
    fabric: Fabric, lots: Sequence[Lot], wanted: int, budget: Budget | None
) -> list[int]:
    """Every vector by lot that adds up to `wanted` by demand and ties for the most NVLink.

    Without a budget to stop it, it follows only a few leads, and so may miss the best.
    """
    by_island: dict[int, list[Lot]] = {}
    for lot in lots:
        by_island.setdefault(fabric.island_of[lot.twins], []).append(lot)
    islands = [_island_ways(fabric, island, budget) for island in by_island.values()]

    best = [{0: 0}]  # best[n][taken]: the most that the first n islands can give
    for ways in islands:
        if budget:
            budget.spend(2 * len(best[-1]) * len(ways))
        extended: dict[int, int] = {}
        for before, value in best[-1].items():
            for taken, way in ways.items():
                if value + way.value > extended.get(before + taken, -1):
                    extended[before + taken] = value + way.value
        best.append(extended)

    @cache
    def ties(n: int, wanted: int) -> list[int]:
        if n == 0:
            return [0]
        found: list[int] = []
        for taken, way in islands[n - 1].items():
            if best[n - 1].get(wanted - taken) == best[n][wanted] - way.value:
                earlier = ties(n - 1, wanted - taken)
                if budget:
                    new_ties = len(earlier) * len(way.counts)
                    budget.spend(len(islands[n - 1]) + _STEPS_FOR_A_TIE * new_ties)
                found += [some + more for more in way.counts for some in earlier]
                if not budget and len(found) >= _TIES_WITHOUT_BUDGET:
                    return found[:_TIES_WITHOUT_BUDGET]
        return found

    return ties(len(islands), wanted)


def _island_ways(fabric: Fabric, lots: Sequence[Lot], budget: Budget | None) -> dict[int, _Ways]:
    """For each number taken from one island, the best ways to take it."""
    partial: dict[int, list[tuple[int, int, tuple[int, ...]]]] = {0: [(0, 0, ())]}
    for lot in lots:
        row = fabric.weights[lot.twins]
        towards = [row[other.twins] for other in lots]
        if budget:
            budget.spend(8 * sum(map(len, partial.values())) * (lot.most - lot.least + 1))
        extended: dict[int, list[tuple[int, int, tuple[int, ...]]]] = {}
        for taken, ways in partial.items():
            for value, counts, earlier in ways:
                each = sum(map(operator.mul, towards, earlier))
                for n in range(lot.least, lot.most + 1):
                    gained = n * each + n * (n - 1) // 2 * row[lot.twins]
                    way = value + gained, counts + n * lot.unit, (*earlier, n)
                    extended.setdefault(taken + n * lot.demand_unit, []).append(way)
        partial = extended if budget else {t: heapq.nlargest(1, w) for t, w in extended.items()}
    best = {taken: max(ways)[0] for taken, ways in partial.items()}
    return {
        taken: _Ways(best[taken], [counts for value, counts, _ in ways if value == best[taken]])
        for taken, ways in partial.items()
    }
