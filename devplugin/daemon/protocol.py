"""What the operator's commands send to the running plugin, and what comes back."""

from pathlib import Path

import msgspec

from devplugin.daemon.status import PluginStatus
from devplugin.model import InputError
from devplugin.system import control


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class GetStatus(_Message, frozen=True, tag="GetStatus"):
    pass


class Clear(_Message, frozen=True, tag="Clear"):
    device: str


class ReleaseNvml(_Message, frozen=True, tag="ReleaseNvml"):
    seconds: float


class ResumeNvml(_Message, frozen=True, tag="ResumeNvml"):
    pass


Command = GetStatus | Clear | ReleaseNvml | ResumeNvml


class Reply(msgspec.Struct, frozen=True):
    error: str | None = None
    message: str = ""
    status: PluginStatus | None = None


def send(state_dir: Path, command: Command) -> Reply:
    try:
        reply = msgspec.json.decode(
            control.ask(state_dir, msgspec.json.encode(command)), type=Reply
        )
    except msgspec.DecodeError as error:
        raise InputError(f"{state_dir}: the plugin's answer is unreadable: {error}") from None
    if reply.error:
        raise InputError(reply.error)
    return reply
