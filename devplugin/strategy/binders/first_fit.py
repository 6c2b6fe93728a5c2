"""`first-fit`: no regard for the links. It is there to compare against."""

from dataclasses import dataclass

from devplugin.model import Demand, Placement, Request


@dataclass(frozen=True)
class FirstFit:
    def bind(self, request: Request) -> Placement:
        return Placement(grants={demand.resource: _first(demand) for demand in request.demands})


def _first(demand: Demand) -> dict[str, int]:
    return demand.deal(sorted(demand.candidates, key=lambda c: not c.must_include)[: demand.span])
