"""The three kinds of stage.

A stage is a class. It is made once for each config, with its `options` as keyword arguments, and
may raise ValueError or TypeError to refuse them. Its method is synchronous and keeps no state.
"""

from typing import Protocol, runtime_checkable

from devplugin.model import Candidate, NoFit, Placement, Request

SortKey = float | str | tuple["SortKey", ...]


@runtime_checkable
class Filter(Protocol):
    def keep(self, candidate: Candidate, request: Request) -> bool:
        """Whether `candidate` may be granted. Not asked about one that must be included."""


@runtime_checkable
class Sorter(Protocol):
    def key(self, candidate: Candidate, request: Request) -> SortKey:
        """Lower comes first."""


@runtime_checkable
class Binder(Protocol):
    def bind(self, request: Request) -> Placement | NoFit:
        """Grants each demand exactly its units, `must_include` among them, or says why not."""
