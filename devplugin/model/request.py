"""What a strategy is asked, and what it answers. These types are public."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from devplugin.model.devices import Device
from devplugin.model.machine import Machine


@dataclass(frozen=True, kw_only=True, slots=True)
class Candidate:
    """One grantable thing. A whole device is 1 unit of 1; a shared one has more."""

    id: str
    device: Device
    """Where it sits in the machine."""
    free: int = 1
    """The units that may be granted, `must_include` among them."""
    total: int = 1
    must_include: int = 0
    """The units that the placement has to contain."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Demand:
    """So many units of one resource."""

    resource: str
    units: int
    candidates: tuple[Candidate, ...]
    """A binder gets those that passed the filters, in the sorters' order."""
    undivided: bool = False
    """All the units must come from one candidate, as GPU memory must."""
    distinct: bool = False
    """No candidate may give more than one unit."""

    @property
    def span(self) -> int:
        """Over how many candidates the units go: as many as can be, unless it is undivided."""
        if self.undivided:
            return min(1, len(self.candidates))
        repeats = sum(c.must_include - 1 for c in self.candidates if c.must_include)
        return min(self.units - repeats, len(self.candidates))

    def deal(self, chosen: Iterable[Candidate]) -> dict[str, int]:
        """Deals the units evenly over `chosen`, as far as they have room."""
        chosen = list(chosen)
        units = {c.id: max(1, c.must_include) for c in chosen}
        left = self.units - sum(units.values())
        while left > 0 and (roomy := [c for c in chosen if units[c.id] < c.free]):
            for candidate in roomy[:left]:
                units[candidate.id] += 1
                left -= 1
        return units


@dataclass(frozen=True, kw_only=True, slots=True)
class Request:
    """What a strategy is asked: all the resources of one container, to be placed together."""

    machine: Machine
    demands: tuple[Demand, ...]
    idle: frozenset[str] = frozenset()
    """IDs of the healthy devices that nobody holds, whether candidates or not."""
    siblings: frozenset[str] = frozenset()
    """IDs of the devices that the pod's other containers hold."""
    namespace: str | None = None
    """The pod's, or None if the pod is not known."""
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The pod's. Empty if its spec is not known, as for a static pod."""
    priority: int | None = None
    """The pod's `spec.priority`, or None if its spec is not known."""
    rails: frozenset[str] = frozenset()
    """IDs of the GPUs and NICs on the rails that the pod's `devplugin/rails` names."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Placement:
    """A binder's answer: which candidates the container gets."""

    grants: Mapping[str, Mapping[str, int]]
    """Units by resource and candidate ID."""
    optimal: bool = False
    """Whether it is proven the best under the binder's objective."""


@dataclass(frozen=True, kw_only=True, slots=True)
class NoFit:
    """A binder's refusal. The node then falls back to `topology`, for the pod must not fail."""

    reason: str
