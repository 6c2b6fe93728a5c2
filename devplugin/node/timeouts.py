"""How long the node waits for the things that it asks, and how often it asks them.

The kubelet sets no deadline on a call, and a placement lasts for days, so the facts are worth a
wait. But it admits no other pod meanwhile, so an outage must not cost every call that wait.
"""

import time

from msgspec import Struct

CALL_SECONDS = 3.0
"""The longest that we take to answer a call of the kubelet's."""
SAME_CONTAINER_SECONDS = 1.0
"""One container's calls come milliseconds apart. After this long, a call is another container's."""

_SEARCH_SECONDS = 0.6  # kept back for `topology`, which may search three times on a starved CPU


class NodeTimeouts(Struct, frozen=True, kw_only=True):
    """The time limits of the node's state and of its allocation store."""

    source_seconds: float = 1.0
    """In a call, for each of PodResources, the API server and a third-party strategy."""
    disk_seconds: float = 0.25
    """In a call, for the state folder."""
    next_call_seconds: float = SAME_CONTAINER_SECONDS
    """For how long after one call the next can be the same container's, with no list to say so."""
    first_list_seconds: float = 0.3
    """At the start. A kubelet that has restarted fails pods if we register a second late."""
    slow_list_seconds: float = 20
    """For a list, or a look at the MPS folder, that no call is waiting on."""
    poll_seconds: float = 5
    """Between two such lists."""
    quiet_seconds: float = 0.05
    """Without a call of the kubelet's, before such a list."""
    kubelet_start_seconds: float = 30
    """For how long after its start a kubelet may not know all its pods."""
    absence_seconds: float = 3
    """For how long lists must omit a pod before its allocations end."""
    predecessor_seconds: float = 30
    """In a call to prepare claims, for devices to become free. The kubelet waits for 45 s."""
    orphan_seconds: float = 60
    """Between two looks for claims that have ended without a call to unprepare them."""
    config_seconds: float = 20
    """For a read of the config, and for the construction of its stages."""
    tick_seconds: float = 0.5
    """Between two looks at the clock, for hold-downs, and at the state folder."""

    def source_seconds_left(self, call_started: float) -> float:
        """What one more source gets: its usual time, unless the call has less left."""
        left = call_started + CALL_SECONDS - _SEARCH_SECONDS - time.monotonic()
        return max(0, min(self.source_seconds, left))
