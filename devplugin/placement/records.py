"""What was asked, and what was decided. Logs, metrics and reports all read these."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from devplugin.model import Container, Grants
from devplugin.strategy.pipeline import Step


class Cause(StrEnum):
    """Why an answer may be less than the best. The values are metric labels."""

    NO_POD_RESOURCES = "no_pod_resources"
    NO_POD_SPEC = "no_pod_spec"
    UNKNOWN_STRATEGY = "unknown_strategy"
    NO_FIT = "no_fit"
    STRATEGY_FAILED = "strategy_failed"
    STRATEGY_OVERRAN = "strategy_overran"
    STRATEGY_STARTING = "strategy_starting"
    INTERNAL_ERROR = "internal_error"


@dataclass(frozen=True, slots=True)
class Fallback:
    cause: Cause
    detail: str


@dataclass(frozen=True, kw_only=True, slots=True)
class ContainerRequest:
    resource: str
    size: int
    available: frozenset[str]
    must_include: frozenset[str] = frozenset()
    container: Container
    free: Grants
    """Healthy and unheld, for every resource."""
    numa_hint: frozenset[int | None] | None = None
    fallbacks: tuple[Fallback, ...] = ()
    """What went missing on the way here."""
    barred: str | None = None
    """The ID of a device to do without if possible, to see what the next best would be."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Decision:
    request: ContainerRequest
    plan: Mapping[str, tuple[str, ...]]
    """The container's advertised IDs by resource, in PCI order."""
    strategy: str
    optimal: bool = False
    steps: tuple[Step, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()

    @property
    def answer(self) -> tuple[str, ...]:
        return self.plan[self.request.resource]
