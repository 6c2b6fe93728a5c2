"""What `status -o json` prints. These shapes are public: fields may be added, never changed."""

from dataclasses import dataclass, field

from devplugin.model import Condition, NvmlState
from devplugin.placement.explanation import Explanation
from devplugin.placement.outcome import Comparison
from devplugin.resources import Mode


@dataclass(frozen=True, kw_only=True)
class ResourceStatus:
    """One resource, with its IDs counted."""

    name: str
    mode: Mode
    strategy: str | None
    """None for a pool, where there is nothing to choose."""
    watched: bool
    """Whether the kubelet has a ListAndWatch stream open."""
    total: int
    healthy: int
    free: int


@dataclass(frozen=True, kw_only=True)
class DeviceStatus:
    """One physical device."""

    id: str
    name: str
    resources: list[str]
    """Those that it is offered under, and `accompanying` if it comes with GPUs."""
    left_out: str | None
    """Why it is not offered."""
    healthy: bool
    condition: Condition | None
    holders: list[str]
    """Pods, as `namespace/name`."""


@dataclass(frozen=True, kw_only=True)
class PluginStatus:
    """All that the running plugin knows."""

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
    shadow: list[Comparison] | None = None
    """The running containers, under `serve --shadow`."""
