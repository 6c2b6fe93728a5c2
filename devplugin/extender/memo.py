"""Remembers what has been worked out about a shape, within a bound, while the shape lasts."""

from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakSet

from devplugin.publish.report import Shape

T = TypeVar("T")
MOST_NOTES = 100_000


class _Memo:
    def __init__(self) -> None:
        self._shapes: WeakSet[Shape] = WeakSet()
        self._count = 0

    def __call__(self, shape: Shape, key: Hashable, work_out: Callable[[], T]) -> T:
        found: T | None = shape.notes.get(key)
        if found is None:
            found = work_out()
            if self._count >= MOST_NOTES:
                self._count = 0
                for each in self._shapes:
                    each.notes.clear()
            self._count += 1
            self._shapes.add(shape)
            shape.notes[key] = found
        return found


remembered = _Memo()
