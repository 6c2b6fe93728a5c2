"""Which GPUs a container's memory may go on, so that the pod's later containers still fit."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from devplugin.model import Container, Role

_MOST_STEPS = 500

_Spare = tuple[str, int] | None
"""A GPU, and the units on it that an init container has passed on."""


def viable(free: Mapping[str, int], containers: Sequence[Container], resource: str) -> list[str]:
    """The GPUs for the first of `containers`, given the units free on each. When in doubt, yes."""
    steps = itertools.count()
    asks = [(c.wants[resource], c.role is Role.INIT) for c in containers if resource in c.wants]

    def fits(free: Mapping[str, int], spare: _Spare, n: int) -> bool:
        if n == len(asks) or next(steps) > _MOST_STEPS:
            return True
        alike = {units: gpu for gpu, units in free.items()}.values()
        return any(
            fits(*after, n + 1)
            for gpu in ([spare[0]] if spare else alike)  # the kubelet hands out spare units first
            for after in _take(free, spare, gpu, *asks[n])
        )

    return [
        gpu for gpu in free if any(fits(*after, 1) for after in _take(free, None, gpu, *asks[0]))
    ]


def _take(
    free: Mapping[str, int], spare: _Spare, gpu: str, units: int, passes_on: bool
) -> Iterator[tuple[Mapping[str, int], _Spare]]:
    """What is left afterwards, if there is room."""
    reused = spare[1] if spare else 0
    if (left := free[gpu] - max(0, units - reused)) >= 0:
        passed = max(units, reused) if passes_on else reused - units
        yield {**free, gpu: left}, (gpu, passed) if passed > 0 else None
