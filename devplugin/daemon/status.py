"""What `status -o json` prints. These shapes are public: fields may be added, never changed."""

from dataclasses import dataclass, field

from devplugin.model import Condition, NvmlState
from devplugin.planner.explanation import Explanation


@dataclass(frozen=True, kw_only=True)
class ResourceStatus:
    name: str
    strategy: str
    watched: bool
    """Whether the kubelet has a ListAndWatch stream open."""
    total: int
    healthy: int
    free: int


@dataclass(frozen=True, kw_only=True)
class DeviceStatus:
    id: str
    name: str
    resource: str | None
    left_out: str | None
    """Why it is not offered."""
    healthy: bool
    condition: Condition | None
    holders: list[str]
    """Pods, as `namespace/name`."""


@dataclass(frozen=True, kw_only=True)
class Status:
    version: int = 1
    not_ready: str | None
    config_source: str
    config_error: str | None
    nvml: NvmlState | None
    """None on a described machine."""
    resources: list[ResourceStatus]
    devices: list[DeviceStatus]
    warnings: list[str]
    decisions: list[Explanation] = field(default_factory=list)
    """Oldest first."""
