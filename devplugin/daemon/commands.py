"""Carries out the operator's commands."""

import asyncio
import logging
from dataclasses import replace

import msgspec

from devplugin.daemon.admissions import Admissions
from devplugin.daemon.protocol import Clear, Command, GetStatus, ReleaseNvml, Reply, ResumeNvml
from devplugin.daemon.reporter import Reporter
from devplugin.daemon.view import View
from devplugin.hardware import Monitor
from devplugin.model.errors import unknown
from devplugin.planner.explanation import explain

log = logging.getLogger(__name__)

_RELEASE_SECONDS = 20


class Commands:
    def __init__(
        self, view: View, admissions: Admissions, reporter: Reporter, monitor: Monitor | None
    ) -> None:
        self._view, self._admissions = view, admissions
        self._reporter, self._monitor = reporter, monitor
        self._resumption: asyncio.TimerHandle | None = None

    async def answer(self, request: bytes) -> bytes:
        try:
            reply = await self._carry_out(msgspec.json.Decoder(Command).decode(request))
        except msgspec.DecodeError as error:
            reply = Reply(error=f"the plugin does not understand this command: {error}")
        return msgspec.json.encode(reply)

    async def _carry_out(self, command: Command) -> Reply:
        match command:
            case GetStatus():
                await self._admissions.refresh()
                decisions = [explain(outcome, time) for time, outcome in self._reporter.history]
                return Reply(status=replace(self._view.status(), decisions=decisions))
            case Clear(device):
                return self._clear(device)
            case ReleaseNvml() | ResumeNvml():
                return await self._switch_nvml(command)

    def _clear(self, reference: str) -> Reply:
        node = self._view.node
        machine = node.snapshot.machine
        if (device := machine.find(reference)) is None:
            return Reply(
                error=unknown("device", reference, (d.name for d in machine.devices.values()))
            )
        log.warning("The operator cleared %s", device)
        node.clear(device.id)
        if self._monitor and device.id in node.snapshot.absent:
            self._monitor.forget(device.id)
            return Reply(message=f"{device.name} is absent, and is now forgotten")
        if (condition := node.offers.conditions.get(device.id)) and not condition.healthy:
            return Reply(error=f"{device.name} is still unhealthy: {condition.detail}")
        return Reply(message=f"{device.name} is healthy")

    async def _switch_nvml(self, command: ReleaseNvml | ResumeNvml) -> Reply:
        if self._monitor is None:
            return Reply(error="this plugin serves a described machine, and does not use NVML")
        if self._resumption:
            self._resumption.cancel()
        if isinstance(command, ResumeNvml):
            self._monitor.resume()
            return Reply(message="NVML is resumed")
        # An operator who is called away must not leave the GPUs unwatched for good.
        loop = asyncio.get_running_loop()
        self._resumption = loop.call_later(command.seconds, self._monitor.resume)
        try:
            await asyncio.wait_for(self._monitor.release(), _RELEASE_SECONDS)
        except TimeoutError:
            return Reply(error="our NVML process is stuck in the driver; the node needs a reboot")
        log.warning("NVML is released for %g s; GPU health is not watched", command.seconds)
        return Reply(message=f"NVML is released for {command.seconds:g} s, or until `nvml resume`")
