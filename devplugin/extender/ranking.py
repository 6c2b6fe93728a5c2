"""Which of some nodes a pod may go to, and how good each is for it."""

import time
from collections.abc import Iterable, Mapping

from devplugin.extender import requirements
from devplugin.extender.fleet import UNCOUNTED, Fleet
from devplugin.extender.verdict import Fit, State, Unknown, Verdict, Wish, is_judged, judge
from devplugin.model import InputError, NoFit, PodSpec

NEUTRAL, BEST = 5, 10  # the scheduler's scale starts at 0
# Such a node may be one that would fail the pod. The next attempt finds more of them remembered.
_UNJUDGED = NoFit(reason="there was no time to judge this node")


def verdicts(
    fleet: Fleet, pod: PodSpec, names: Iterable[str], seconds: float
) -> dict[str, Verdict]:
    try:
        required = requirements.parse(pod.require)
    except InputError as error:
        return dict.fromkeys(names, NoFit(reason=str(error)))
    wish, now, deadline = Wish.of(pod), time.time(), time.monotonic() + seconds
    found: dict[str, Verdict] = {}
    alike: dict[int, Verdict] = {}  # equal states are one object, which is quicker to look up
    for name in names:
        if id(state := fleet.state(name, now, deadline)) not in alike:
            new = isinstance(state, State) and not is_judged(state, wish)
            late = state is UNCOUNTED or (new and time.monotonic() > deadline)
            alike[id(state)] = _UNJUDGED if late else verdict(state, wish, required)
        found[name] = alike[id(state)]
    return found


def verdict(state: State | Unknown, wish: Wish, required: frozenset[str]) -> Verdict:
    found = state if isinstance(state, Unknown) else judge(state, wish)
    if required and isinstance(found, Fit) and (unmet := required - found.meets):
        word = min(unmet)
        return NoFit(reason=f"the pod requires {word}, and {requirements.LACKING[word]}")
    return found


def scores(found: Mapping[str, Verdict]) -> dict[str, int]:
    """Those nearest to what they would give when idle are above neutral, and the rest below."""
    fits = {id(each): each for each in found.values() if isinstance(each, Fit)}
    ranks = sorted({fit.rank for fit in fits.values()}, reverse=True)
    best = [rank for rank in ranks if rank[0] == ranks[0][0]]
    by_rank = {rank: max(NEUTRAL + 1, BEST - n) for n, rank in enumerate(best)}
    by_rank |= {rank: max(0, NEUTRAL - 1 - n) for n, rank in enumerate(ranks[len(best) :])}
    score = {key: by_rank[fit.rank] for key, fit in fits.items()}
    return {
        name: score.get(id(each), NEUTRAL if isinstance(each, Unknown) else 0)
        for name, each in found.items()
    }
