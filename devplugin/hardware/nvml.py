"""What one NVML child has said so far, and what its silences mean. GPUs go by their index."""

from collections.abc import Collection
from time import monotonic

from devplugin.hardware.messages import (
    EventsFail,
    FindPeers,
    GpuCount,
    GpuFailure,
    GpuReading,
    Peers,
    Report,
    Turn,
)


class Session:
    def __init__(self, call_s: float, straggler_s: float) -> None:
        self._call_s, self._straggler_s = call_s, straggler_s
        self.started = self.useful_at = monotonic()
        self.count = 0
        self.readings: dict[int, GpuReading] = {}
        """The latest of each GPU, however old."""
        self.peers: dict[int, frozenset[int]] = {}
        self.event_error: str | None = None
        self._turn: int | None = None
        self._failures: dict[int, GpuFailure] = {}
        self._asked: dict[int, object] = {}
        self._unanswered: set[int] = set()
        self._complete = False
        self._last_answer = self._last_newcomer = self.started
        # A GPU's silence is timed by a clock that runs only while NVML answers for others.
        # By the wall clock, a stall of all would look like the fault of the first to fall silent.
        self._clock = 0.0
        self._heard_at: dict[int, float] = {}
        self._read_at: dict[int, float] = {}

    def hear(self, report: Report) -> None:
        match report:
            case GpuCount(count):
                if not self.count:
                    self._last_answer = monotonic()
                elif count == 1:  # with no sibling, only this shows that NVML itself is alive
                    self._tick()
                self.count = count
            case Turn(index):
                self._turn = index
            case GpuReading(index):
                if index not in self.readings:
                    self._last_newcomer = monotonic()
                self._heard_at[index] = self._read_at[index] = self._tick()
                self.readings[index] = report
                self._failures.pop(index, None)
            case GpuFailure(index):
                self._heard_at[index] = self._tick()
                if index not in self._failures or not self._failures[index].lost:
                    self._failures[index] = report
            case Peers(index, peers):
                self.peers[index] = peers
                self._unanswered.discard(index)
            case EventsFail(reason):
                self.event_error = reason

    def _tick(self) -> float:
        now = monotonic()
        self._clock += min(now - self._last_answer, self._call_s / 2)
        self._last_answer = now
        return self._clock

    @property
    def age_s(self) -> float:
        return monotonic() - self.started

    def suspect(self) -> int | None:
        """The GPU whose turn it is, until it answers."""
        return None if self._turn in self._heard_at else self._turn

    def stalled(self) -> bool:
        return monotonic() - self._last_answer > self._call_s

    def roll_called(self) -> bool:
        """Every GPU has answered, or has had its time."""
        if self.readings and monotonic() - self._last_newcomer > self._straggler_s:
            self._complete = True
        return self._complete or 0 < self.count == len(self._heard_at) or self._overdue(0)

    def complete(self) -> bool:
        """Nothing more is worth waiting for. Once true, it stays so."""
        if self.roll_called() and not self._unanswered:
            self._complete = True
        return self._complete

    def _overdue(self, since: float) -> bool:
        return self._clock - since > self._call_s

    def troubles(self) -> dict[int, GpuFailure]:
        """A GPU that has been read is forgiven a passing failure, unless it is lost."""
        troubles = {}
        for index in range(self.count):
            failure = self._failures.get(index)
            unread = index not in self._read_at or self._overdue(self._read_at[index])
            if unread or (failure and failure.lost):
                troubles[index] = failure or GpuFailure(index, "NVML gives no answer about it")
        return troubles

    def all_troubled(self) -> bool:
        return self.complete() and len(self.troubles()) == self.count

    def questions(self, in_doubt: Collection[int]) -> list[FindPeers]:
        """For the GPUs whose peers may have changed since they were asked; one at a time each."""
        well = sorted(set(in_doubt) - self.troubles().keys())
        state = [(i, self.readings[i].links, self.readings[i].vitals.fabric_ready) for i in well]
        due = [i for i in well if i not in self._unanswered and self._asked.get(i) != state]
        self._asked |= dict.fromkeys(due, state)
        self._unanswered.update(due)
        return [FindPeers(index, tuple(i for i in well if i != index)) for index in due]
