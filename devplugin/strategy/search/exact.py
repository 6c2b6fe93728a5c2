"""The best way to take so many GPUs and NICs from each subtree, up to the whole machine.

`gpus` is always a vector of counts by lot, and `nics` one by demand (see `BITS`). A part's
table has the best score for each of its possible `nics`, in their order.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, combinations

from devplugin.strategy.search.nvlink import Lot, best_counts
from devplugin.strategy.search.objective import Group, pairs
from devplugin.strategy.search.problem import Budget, Item, Problem, Want

# A vector of small counts is one integer, so that adding, hashing and comparing are one step.
BITS = 16
MASK = (1 << BITS) - 1

Table = list[int]
_STEPS_FOR_A_CALL = 20


def total(counts: int) -> int:
    """The sum of the counts, as casting out nines gives the sum of a number's digits."""
    return counts % MASK


def best_choice(
    problem: Problem, wants: Sequence[Want], budget: Budget | None, hoped_for: Sequence[Want] = ()
) -> int:
    """The best score. The NICs of `hoped_for` are not chosen, but assumed to follow the GPUs.

    Without a `budget` it always answers, and takes the NVLink counts greedily.
    """
    search = _Search(problem, wants, budget, hoped_for)
    root = search.part(problem.objective.root)
    if root is None:
        return 0
    ties = best_counts(problem.objective.fabric, search.lots, search.gpus_wanted, budget)
    wanted = root.nics.index(search.nics_wanted)
    return max(root.table(gpus)[wanted] for gpus in ties)


class _Search:
    """What the parts of one search share: the candidates by device, and the wanted counts."""

    def __init__(
        self,
        problem: Problem,
        wants: Sequence[Want],
        budget: Budget | None,
        hoped_for: Sequence[Want],
    ) -> None:
        self.objective, self.idle, self._share = problem.objective, problem.idle, problem.share
        self.spend: Callable[[int], None] = budget.spend if budget else lambda steps: None
        self.lots: list[Lot] = []
        self.gpus_wanted = self.nics_wanted = 0
        self._nic_demands: list[tuple[int, int, int]] = []  # wanted, forced and offered
        self._at: dict[int, list[tuple[bool, int, Item]]] = {}  # by device: of GPUs?, shift, item
        self._hoped_for = sum({item.device_bit for want in hoped_for for item in want.items})
        self._hoped_count = sum(want.size for want in hoped_for)
        self._linked: dict[int, int] = {}
        for number, want in enumerate(want for want in wants if want.of_gpus):
            self._add_gpus(want, 1 << BITS * number)
        for number, want in enumerate(want for want in wants if not want.of_gpus):
            self._add_nics(want, BITS * number)
        self._offered = sum(self._at)
        islands = [self.objective.fabric.island_of[lot.twins] for lot in self.lots]
        masks = dict.fromkeys(islands, 0)
        for island, lot in zip(islands, self.lots, strict=True):
            masks[island] += MASK * lot.unit
        self._islands = [masks[island] for island in islands]  # by lot, all its island's counts

    def _add_gpus(self, want: Want, demand_unit: int) -> None:
        self.gpus_wanted += want.size * demand_unit
        classes: dict[int, list[Item]] = {}
        for item in want.items:
            classes.setdefault(self.objective.fabric.class_of[item.device_bit], []).append(item)
        for twins, items in classes.items():
            shift = BITS * len(self.lots)
            least = max(sum(i.forced for i in items), want.size - len(want.items) + len(items))
            self.lots.append(Lot(twins, least, min(len(items), want.size), 1 << shift, demand_unit))
            for item in items:
                self._at.setdefault(item.device_bit, []).append((True, shift, item))

    def _add_nics(self, want: Want, shift: int) -> None:
        self.nics_wanted += want.size << shift
        self._nic_demands.append((want.size, sum(i.forced for i in want.items), len(want.items)))
        for item in want.items:
            self._at.setdefault(item.device_bit, []).append((False, shift, item))

    def part(self, group: Group) -> _Part | None:
        """The group's candidates, as a binary tree."""
        loose = group.devices & self._offered
        parts: list[_Part] = []
        for child in group.children:
            if child.devices & loose and (part := self.part(child)):
                parts.append(part)
                loose &= ~child.devices
        if loose:
            found = []
            while loose:
                found += self._at[loose & -loose]
                loose &= loose - 1
            parts.append(_Loose(self, found))
        while len(parts) > 1:
            parts.append(_Joined(self, parts.pop(0), parts.pop(0)))
        if parts and (group.terms or group.gpu_terms):
            parts[0].groups.append(group)
        return parts[0] if parts else None

    def possible_nics(self, part: _Part) -> list[int]:
        """The counts in this part with which the rest of the machine can meet the demands."""
        vectors = [0]
        for number, (wanted, forced, offered) in enumerate(self._nic_demands):
            shift = BITS * number
            least, most = part.least_nics >> shift & MASK, part.most_nics >> shift & MASK
            span = range(
                max(least, wanted - offered + most), min(most, wanted - forced + least) + 1
            )
            self.spend(len(vectors) * len(span))
            vectors = [vector + (n << shift) for vector in vectors for n in span]
        return vectors

    def values(self, group: Group, taken: int, unlinked: int, nics: Sequence[int]) -> Table:
        """What the group's terms add for so many GPUs, with each of `nics`."""
        idle = group.devices & self.idle
        idle_gpus = (idle & self.objective.gpus).bit_count()
        idle_nics = idle.bit_count() - idle_gpus
        value, share = group.value, self._share
        hoped = min(taken * share, self._hoped_count, (group.devices & self._hoped_for).bit_count())
        self.spend(3 * len(nics))
        # A group with no candidates is never visited, so an untouched one must be worth nothing:
        # scores are compared between searches with different candidates.
        untouched = value(0, 0, idle_gpus, idle_nics, 0, share)
        return [
            value(taken, n, idle_gpus - taken, idle_nics - n, unlinked, share) - untouched
            for n in (total(each) + hoped for each in nics)
        ]

    def linked_pairs(self, gpus: int) -> int:
        """The pairs that NVLink joins, summed island by island."""
        linked = 0
        while gpus:
            part = gpus & self._islands[(gpus.bit_length() - 1) // BITS]
            if part not in self._linked:
                self._linked[part] = self._linked_in_island(part)
            linked += self._linked[part]
            gpus -= part
        return linked

    def _linked_in_island(self, gpus: int) -> int:
        weights = self.objective.fabric.weights
        taken = [(lot.twins, n) for lot in self.lots if (n := gpus // lot.unit & MASK)]
        self.spend(2 * len(self.lots) + len(taken) ** 2)
        within = sum(pairs(n) for twins, n in taken if weights[twins][twins])
        return within + sum(n * m for (a, n), (b, m) in combinations(taken, 2) if weights[a][b])


class _Part:
    """Some of the candidates, with the groups that hold just those."""

    least_gpus = most_gpus = least_nics = most_nics = 0
    lots = 0  # the mask of the counts in `gpus` that it has a share of

    def __init__(self, search: _Search) -> None:
        self.search = search
        self.groups: list[Group] = []
        self.nics: list[int] = []
        self._tables: dict[int, Table] = {}
        self._values: dict[tuple[int, int], Table] = {}  # by GPUs taken, and their unlinked pairs

    def table(self, gpus: int) -> Table:
        table = self._tables.get(gpus)
        if table is None:
            table = self._choose(gpus)
            if self.groups:
                table = list(map(operator.add, table, self._value_of_groups(gpus)))
            self._tables[gpus] = table
        return table

    def _value_of_groups(self, gpus: int) -> Table:
        taken = total(gpus)
        key = taken, pairs(taken) - self.search.linked_pairs(gpus)
        self.search.spend(_STEPS_FOR_A_CALL + taken + len(self.nics))
        if key not in self._values:
            by_group = [self.search.values(group, *key, self.nics) for group in self.groups]
            self._values[key] = list(map(sum, zip(*by_group, strict=True)))
        return self._values[key]

    def _choose(self, gpus: int) -> Table:
        raise NotImplementedError


class _Loose(_Part):
    """Candidates that no group tells apart, so the best n of a kind are those with most gain."""

    def __init__(self, search: _Search, found: list[tuple[bool, int, Item]]) -> None:
        super().__init__(search)
        kinds: dict[tuple[bool, int], list[tuple[bool, int]]] = {}
        for of_gpus, shift, item in found:
            kinds.setdefault((of_gpus, shift), []).append((item.forced, item.gain))
            if of_gpus:
                self.lots |= MASK << shift
                self.least_gpus += item.forced << shift
                self.most_gpus += 1 << shift
            else:
                self.least_nics += item.forced << shift
                self.most_nics += 1 << shift
        self._gpu_gains = []
        self.nics = search.possible_nics(self)
        self._nic_table = [0] * len(self.nics)
        for (of_gpus, shift), items in kinds.items():
            gains = [0, *accumulate([gain for _, gain in sorted(items, reverse=True)])]
            if of_gpus:
                self._gpu_gains.append((shift, gains))
            else:
                for at, nics in enumerate(self.nics):
                    self._nic_table[at] += gains[nics >> shift & MASK]

    def _choose(self, gpus: int) -> Table:
        gain = 0
        for shift, gains in self._gpu_gains:
            gain += gains[gpus >> shift & MASK]
        return [gain + score for score in self._nic_table]


class _Joined(_Part):
    """Two parts as one: it tries each way to split the counts between them."""

    def __init__(self, search: _Search, left: _Part, right: _Part) -> None:
        super().__init__(search)
        self._left, self._right = left, right
        self.lots = left.lots | right.lots
        self.least_gpus = left.least_gpus + right.least_gpus
        self.most_gpus = left.most_gpus + right.most_gpus
        self.least_nics = left.least_nics + right.least_nics
        self.most_nics = left.most_nics + right.most_nics
        self.nics = search.possible_nics(self)
        self._sums = self._ways_to_add_up()
        both = left.lots & right.lots
        limits = left.least_gpus, left.most_gpus, right.least_gpus, right.most_gpus
        self._shared = [
            (shift, *(limit >> shift & MASK for limit in limits))
            for shift in range(0, both.bit_length(), BITS)
            if both >> shift & 1
        ]

    def _ways_to_add_up(self) -> list[tuple[int, int, int]]:
        """The places in the left table and in the right one that make each place in ours."""
        left, right, ours = (
            {nics: at for at, nics in enumerate(part.nics)}
            for part in (self._left, self._right, self)
        )
        self.search.spend(len(left) * min(len(right), len(ours)))
        if len(ours) < len(right):  # near the root, few totals are of any use
            return [(left[a], right[n - a], ours[n]) for a in left for n in ours if n - a in right]
        return [(left[a], right[b], ours[a + b]) for a in left for b in right if a + b in ours]

    def _splits(self, gpus: int) -> list[int]:
        """The shares of `gpus` that the left part can take, leaving the right a possible rest."""
        base, extras = gpus & self._left.lots & ~self._right.lots, [0]
        for shift, left_least, left_most, right_least, right_most in self._shared:
            if n := gpus >> shift & MASK:
                least, most = max(left_least, n - right_most), min(left_most, n - right_least)
                base += least << shift
                if most > least:
                    self.search.spend(len(extras) * (most - least + 1))
                    extras = [e + (k << shift) for e in extras for k in range(most - least + 1)]
        return [base + extra for extra in extras]

    def _choose(self, gpus: int) -> Table:
        best = [self.search.objective.scale.floor] * len(self.nics)
        for split in self._splits(gpus):
            left, right = self._left.table(split), self._right.table(gpus - split)
            self.search.spend(_STEPS_FOR_A_CALL + len(self._sums))
            for in_left, in_right, at in self._sums:
                if (score := left[in_left] + right[in_right]) > best[at]:
                    best[at] = score
        return best
