"""The protocols by which pods get devices, one folder each. None imports another."""

from typing import Protocol

from devplugin.model import Container, Grants
from devplugin.placement import Decision


class Observer(Protocol):
    """Whoever logs, counts and explains a front end's answers. It hears of each once it is sent."""

    def decided(self, decision: Decision, seconds: float, list_seconds: float) -> None: ...
    def allocated(
        self, container: Container, holds: Grants, decision: Decision | None, seconds: float
    ) -> None: ...
    def refused(self, container: Container, why: str) -> None: ...
