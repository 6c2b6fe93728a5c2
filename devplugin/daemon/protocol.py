"""What the operator's commands send to the running plugin, and what comes back."""

from pathlib import Path

import msgspec

from devplugin.daemon.status import PluginStatus
from devplugin.model import InputError
from devplugin.system import control


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class GetStatus(_Message, frozen=True, tag="GetStatus"):
    """`devplugin status`."""


class Clear(_Message, frozen=True, tag="Clear"):
    """`devplugin clear`."""

    device: str


class ReleaseNvml(_Message, frozen=True, tag="ReleaseNvml"):
    """`devplugin nvml release`."""

    seconds: float


class ResumeNvml(_Message, frozen=True, tag="ResumeNvml"):
    """`devplugin nvml resume`."""


Command = GetStatus | Clear | ReleaseNvml | ResumeNvml


class Reply(msgspec.Struct, frozen=True):
    """The answer to any command."""

    error: str | None = None
    message: str = ""
    status: PluginStatus | None = None


def send(state_dir: Path, command: Command) -> Reply:
    """Sends a command to the running plugin. Raises InputError if that fails or refuses."""
    try:
        reply = msgspec.json.decode(
            control.ask(state_dir, msgspec.json.encode(command)), type=Reply
        )
    except msgspec.DecodeError as error:
        raise InputError(f"{state_dir}: the plugin's answer is unreadable: {error}") from None
    if reply.error:
        raise InputError(reply.error)
    return reply
