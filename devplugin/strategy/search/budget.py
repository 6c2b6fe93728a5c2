"""How long an exact search may run. It counts steps, so that equal states get equal answers."""

import time

STEPS = 140_000  # each 0.1 to 0.2 microseconds
_MANY_CANDIDATES = 48  # beyond it steps cost more, and time must be left for a second attempt
SECONDS = 0.2  # only a backstop: the steps run out long before, unless the CPU is starved
_STEPS_BETWEEN_LOOKS = 25_000  # an everyday search ends before the first


class Exhausted(Exception):
    pass


class Budget:
    def __init__(self, candidates: int) -> None:
        self._limit = STEPS if candidates <= _MANY_CANDIDATES else STEPS // 2
        self._spent = 0
        self._next_look = _STEPS_BETWEEN_LOOKS
        self._deadline = time.monotonic() + SECONDS

    def spend(self, steps: int) -> None:
        self._spent += steps
        if self._spent > self._next_look:
            if self._spent > self._limit or time.monotonic() > self._deadline:
                raise Exhausted
            self._next_look = min(self._spent + _STEPS_BETWEEN_LOOKS, self._limit)
