"""The three kinds of stage, and the pipeline that runs a request through them.

A stage is a class. It is made once for each config, with its `options` as keyword arguments, and
may raise ValueError or TypeError to refuse them. Its method is synchronous and keeps no state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Generic, Protocol, TypeVar, runtime_checkable

from msgspec import Struct

from devplugin.model import Candidate, Demand, NoFit, Placement, Request

SortKey = float | str | tuple["SortKey", ...]

S = TypeVar("S")


@runtime_checkable
class Filter(Protocol):
    """A stage that drops candidates."""

    def keep(self, candidate: Candidate, request: Request) -> bool:
        """Whether `candidate` may be granted. Not asked about one that must be included."""


@runtime_checkable
class Sorter(Protocol):
    """A stage that orders the candidates, and breaks the ties of the sorters before it."""

    def key(self, candidate: Candidate, request: Request) -> SortKey:
        """Lower comes first."""


@runtime_checkable
class Binder(Protocol):
    """The last stage, which picks the placement."""

    def bind(self, request: Request) -> Placement | NoFit:
        """Grants each demand exactly its units, `must_include` among them, or says why not."""


class NamedStage(Struct, Generic[S], frozen=True, kw_only=True):
    """A stage, with the name that the config gives it."""

    name: str
    stage: S
    third_party: bool


class Strategy(Struct, frozen=True, kw_only=True):
    """A named pipeline of filters, sorters and one binder."""

    name: str
    filters: tuple[NamedStage[Filter], ...]
    sorters: tuple[NamedStage[Sorter], ...]
    binder: NamedStage[Binder]

    @property
    def third_party(self) -> bool:
        return self.binder.third_party or any(s.third_party for s in self.filters + self.sorters)


class PipelineStep(Struct, frozen=True, kw_only=True):
    """One resource's candidates in order: those `free`, then what each stage left of them."""

    resource: str
    stage: str
    candidates: tuple[str, ...]
    skipped: bool = False
    """A filter that would have left too few. The pod must get its devices all the same."""


class Nonsense(Exception):
    """A binder's answer does not meet the request. The name shows in logs and Events."""


def prepare(
    request: Request, strategies: Mapping[str, Sequence[Strategy]]
) -> tuple[Request, tuple[PipelineStep, ...]]:
    """Filters and sorts each resource's candidates, and records every step for `explain`.

    Of several strategies for one resource, the last one's filters run first and its sorters last.
    """
    position = {device: n for n, device in enumerate(request.machine.devices)}
    demands, steps = [], []
    for demand in request.demands:
        kept = sorted(demand.candidates, key=lambda c: (position[c.device.id], c.id))
        ids = tuple([c.id for c in kept])
        steps.append(PipelineStep(resource=demand.resource, stage="free", candidates=ids))
        own = strategies[demand.resource]
        filters = [stage for strategy in reversed(own) for stage in strategy.filters]
        sorters = [stage for strategy in own for stage in strategy.sorters]
        for check in filters:
            passed = [c for c in kept if c.must_include or check.stage.keep(c, request)]
            skipped = _room(demand, passed) < demand.units
            kept = kept if skipped else passed
            ids = tuple(c.id for c in kept)
            steps.append(
                PipelineStep(
                    resource=demand.resource, stage=check.name, candidates=ids, skipped=skipped
                )
            )
        keys: dict[str, list[object]] = {c.id: [] for c in kept}
        for sorter in sorters:
            for candidate in kept:
                keys[candidate.id].append(sorter.stage.key(candidate, request))
            kept.sort(key=lambda c: keys[c.id])
            ids = tuple(c.id for c in kept)
            steps.append(PipelineStep(resource=demand.resource, stage=sorter.name, candidates=ids))
        demands.append(replace(demand, candidates=tuple(kept)))
    return replace(request, demands=tuple(demands)), tuple(steps)


def bind(request: Request, binder: Binder) -> Placement | NoFit:
    """Calls the binder if the request can be met. Raises Nonsense if its answer is wrong."""
    for demand in request.demands:
        if (free := _room(demand, demand.candidates)) < demand.units:
            where = " on one device" if demand.undivided else ""
            where += " on distinct devices" if demand.distinct else ""
            return NoFit(reason=f"{demand.units} of {demand.resource} wanted, {free} left{where}")
    answer: object = binder.bind(request)
    if isinstance(answer, NoFit):
        return answer
    if not isinstance(answer, Placement):
        raise Nonsense(f"it returned {type(answer).__name__}, not a Placement or NoFit")
    for demand in request.demands:
        _check(demand, answer.grants.get(demand.resource, {}))
    return answer


def _room(demand: Demand, candidates: Sequence[Candidate]) -> int:
    """The most units of `demand` that `candidates` could give."""
    if demand.distinct:
        return len(candidates)
    if not demand.undivided:
        return sum(c.free for c in candidates)
    forced = [c for c in candidates if c.must_include]
    if len(forced) > 1:
        return 0
    return max((c.free for c in forced or candidates), default=0)


def _check(demand: Demand, granted: Mapping[str, int]) -> None:
    if strangers := granted.keys() - {c.id for c in demand.candidates}:
        raise Nonsense(f"it granted {sorted(strangers)!r}, which {demand.resource} did not offer")
    for candidate in demand.candidates:
        units = granted.get(candidate.id, 0)
        if not isinstance(units, int) or not candidate.must_include <= units <= candidate.free:
            raise Nonsense(f"it granted {units!r} units of {candidate.id}")
    if demand.undivided and sum(map(bool, granted.values())) > 1:
        raise Nonsense(f"it divided {demand.resource} among several devices")
    if demand.distinct and max(granted.values(), default=0) > 1:
        raise Nonsense(f"it granted several units of {demand.resource} from one device")
    if (total := sum(granted.values())) != demand.units:
        raise Nonsense(f"it granted {total} of {demand.resource}, not {demand.units}")
