"""The NRI plugin: the runtime asks it about each container that it creates.

It grants nothing. It gives a container what no device plugin can: a limit on locked memory, and the
CPUs near its GPUs. Start at `plugin`; `adjustment` has the rules, and `ttrpc` the wire.
"""

from msgspec import Struct


class NriStatus(Struct, frozen=True, kw_only=True):
    """The plugin's connection to the container runtime."""

    connected: bool = False
    runtime: str | None = None
    """Its name and version, while connected."""
    memlock_bytes: int | None = None
    """What a container with a NIC may lock. None is unlimited."""
    trouble: str | None = None
    """Why containers do not get what the config says."""
