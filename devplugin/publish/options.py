"""The settings of publishing. A node that publishes nothing imports only these."""

import typing
from pathlib import Path

from msgspec import Struct, field

from devplugin.model import TopologyManager

CHOICES = {
    name: typing.get_args(hint) for name, hint in typing.get_type_hints(TopologyManager).items()
}


class PublishTimeouts(Struct, frozen=True, kw_only=True):
    """The pace of publishing."""

    tick_seconds: float = 0.5
    """Between two looks at whether anything has changed."""
    pause_seconds: float = 1
    """After a write, by when the watch has long shown it. It doubles with each failure."""
    quiet_seconds: float = 0.25
    """Without a call of the kubelet's, before a look. One pod's calls come milliseconds apart."""
    inventory_seconds: float = 10
    """Between two inventories, as other plugins' devices come and go unannounced."""
    retry_seconds: float = 2
    """Before an inventory that has failed is asked for again."""
    stale_seconds: float = 60
    """For how long a NodeResourceTopology stands while inventories fail."""
    sysfs_seconds: float = 10
    """For a read of the NUMA nodes."""


class PublishOptions(Struct, frozen=True, kw_only=True):
    """What to publish, and where to find what that takes."""

    report: bool = False
    labels: bool = False
    topology: bool = False
    condition: bool = False
    sysfs: Path = Path("/sys")
    """Where the NUMA nodes are read, even for a described machine."""
    kubelet_config: Path | None = None
    policy: str | None = None
    scope: str | None = None
    timeouts: PublishTimeouts = field(default_factory=PublishTimeouts)

    @property
    def anything(self) -> bool:
        return self.report or self.labels or self.topology or self.condition
