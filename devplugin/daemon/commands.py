"""Carries out the operator's commands."""

import asyncio
import logging
from dataclasses import replace

import msgspec

from devplugin.daemon.core import Core
from devplugin.daemon.history import History
from devplugin.daemon.protocol import (
    Clear,
    Command,
    GetState,
    GetStatus,
    ReleaseNvml,
    Reply,
    ResumeNvml,
)
from devplugin.daemon.reporter import Reporter
from devplugin.daemon.shadow import Shadow
from devplugin.daemon.view import View
from devplugin.model import Absence
from devplugin.model.errors import decode_json, unknown

log = logging.getLogger(__name__)

_START_SECONDS = 9  # for the hardware, after a restart
_RELEASE_SECONDS = 20


class Commands:
    """Answers the control socket."""

    def __init__(self, core: Core, view: View, reporter: Reporter, history: History) -> None:
        self._core, self._store, self._view = core, core.store, view
        self._reporter, self._history = reporter, history

    async def answer(self, request: bytes) -> bytes:
        try:
            reply = await self._carry_out(decode_json(request, Command))  # type: ignore[arg-type]
        except msgspec.DecodeError as error:
            reply = Reply(error=f"the plugin does not understand this command: {error}")
        return msgspec.json.encode(reply)

    async def _carry_out(self, command: Command) -> Reply:
        await self._core.node.until_confirmed(_START_SECONDS)
        match command:
            case GetStatus():
                await self._store.reconcile()
                if isinstance(self._view.front_end, Shadow):
                    await self._view.front_end.update()
                self._reporter.flush()
                decisions = await self._history.explanations()
                return Reply(status=replace(self._view.status(), decisions=decisions))
            case GetState():
                await self._store.reconcile()
                return Reply(state=self._view.live_state())
            case Clear(device):
                await self._store.reconcile()
                return self._clear(device)
            case ReleaseNvml() | ResumeNvml():
                return await self._switch_nvml(command)

    def _clear(self, reference: str) -> Reply:
        node, monitor = self._core.node, self._core.monitor
        machine = node.state.snapshot.machine
        if (device := machine.find(reference)) is None:
            return Reply(
                error=unknown("device", reference, (d.name for d in machine.devices.values()))
            )
        log.warning("The operator cleared %s", device)
        if monitor:
            node.observe(monitor.accept_nvlinks(device.id))
        node.clear(device.id)
        state = node.state
        absence = state.snapshot.absent.get(device.id)
        held = not self._store.reconciled or device.id in state.allocations.by_device(machine)
        if absence is Absence.HIDDEN and held:
            return Reply(message=f"{device.name} is kept: it seems to be in a pod's namespace")
        if monitor and absence:
            monitor.forget(device.id)
            return Reply(message=f"{device.name} is absent, and is now forgotten")
        if (condition := state.resources.conditions.get(device.id)) is None:
            return Reply(message=f"{device.name} is healthy")
        if condition.healthy:
            return Reply(message=f"{device.name} is offered, but degraded: {condition.detail}")
        return Reply(error=f"{device.name} is still unhealthy: {condition.detail}")

    async def _switch_nvml(self, command: ReleaseNvml | ResumeNvml) -> Reply:
        if (release := self._core.release) is None:
            return Reply(error="this plugin serves a described machine, and does not use NVML")
        if isinstance(command, ResumeNvml):
            await release.resume()
            return Reply(message="NVML is resumed")
        try:
            await asyncio.wait_for(release.release(command.seconds), _RELEASE_SECONDS)
        except TimeoutError:
            return Reply(error="our NVML process is stuck in the driver; the node needs a reboot")
        return Reply(message=f"NVML is released for {command.seconds:g} s, or until `nvml resume`")
