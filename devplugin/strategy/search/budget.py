"""How long an exact search may run. It counts steps, so that equal states get equal answers."""

import time

STEPS = 200_000  # each about 0.1 microseconds
SECONDS = 0.04  # the backstop, for a starved CPU
_STEPS_BETWEEN_LOOKS = 25_000  # an everyday search ends before the first


class Exhausted(Exception):
    pass


class Budget:
    def __init__(self) -> None:
        self._spent = 0
        self._next_look = _STEPS_BETWEEN_LOOKS
        self._deadline = time.monotonic() + SECONDS

    def spend(self, steps: int) -> None:
        self._spent += steps
        if self._spent > self._next_look:
            if self._spent > STEPS or time.monotonic() > self._deadline:
                raise Exhausted
            self._next_look = min(self._spent + _STEPS_BETWEEN_LOOKS, STEPS)
