"""What the operator's commands send to the running plugin, and what comes back.

`PluginStatus` is what `status -o json` prints. It is public: fields may be added, never changed.
"""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from devplugin.frontends.nri import NriStatus
from devplugin.model import Condition, InputError, NvmlState
from devplugin.model.errors import decode_json
from devplugin.node.allocations import Allocation
from devplugin.placement.explanation import Explanation
from devplugin.placement.outcome import Comparison
from devplugin.resources import Mode
from devplugin.system import control


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class GetStatus(_Message, frozen=True, tag="GetStatus"):
    """`devplugin status`."""


class GetState(_Message, frozen=True, tag="GetState"):
    """`devplugin explain`."""


class Clear(_Message, frozen=True, tag="Clear"):
    """`devplugin clear`."""

    device: str


class ReleaseNvml(_Message, frozen=True, tag="ReleaseNvml"):
    """`devplugin nvml release`."""

    seconds: float


class ResumeNvml(_Message, frozen=True, tag="ResumeNvml"):
    """`devplugin nvml resume`."""


Command = GetStatus | GetState | Clear | ReleaseNvml | ResumeNvml


@dataclass(frozen=True, kw_only=True)
class ResourceStatus:
    """One resource, with its IDs counted."""

    name: str
    mode: Mode
    strategy: str | None
    """None for a pool, where there is nothing to choose."""
    watched: bool
    """Whether the kubelet has a ListAndWatch stream open or, under DRA, has registered us."""
    total: int
    healthy: int
    """The node's allocatable. A held ID counts, unless its device has failed."""
    free: int
    """As the scheduler counts: allocatable, less what pods hold."""
    mps: bool = False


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
    nri: NriStatus | None = None
    """None without `--nri-socket`."""


class LiveState(msgspec.Struct, frozen=True):
    """What `explain` needs in order to answer as the plugin would."""

    device_ids: frozenset[str]
    config: str
    """The text of the one in force."""
    conditions: dict[str, Condition]
    """Without `held_elsewhere`, which depends on the config."""
    allocations: frozenset[Allocation]


class Reply(msgspec.Struct, frozen=True):
    """The answer to any command."""

    error: str | None = None
    message: str = ""
    status: PluginStatus | None = None
    state: LiveState | None = None


def send(state_dir: Path, command: Command) -> Reply:
    """Sends a command to the running plugin. Raises InputError if that fails or refuses."""
    try:
        reply = decode_json(control.ask(state_dir, msgspec.json.encode(command)), Reply)
    except msgspec.DecodeError as error:
        raise InputError(f"{state_dir}: the plugin's answer is unreadable: {error}") from None
    if reply.error:
        raise InputError(reply.error)
    return reply
