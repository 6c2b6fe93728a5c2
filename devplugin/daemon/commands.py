"""Carries out the operator's commands."""

import asyncio
import logging
import time
from dataclasses import replace

import msgspec

from devplugin.daemon.protocol import Clear, Command, GetStatus, ReleaseNvml, Reply, ResumeNvml
from devplugin.daemon.reporter import Reporter
from devplugin.daemon.view import View
from devplugin.frontends.deviceplugin.admissions import Admissions
from devplugin.hardware import Monitor
from devplugin.model import Absence
from devplugin.model.errors import unknown
from devplugin.node.conflicts import holders
from devplugin.node.state_store import StateStore

log = logging.getLogger(__name__)

_RELEASE_SECONDS = 20


class Commands:
    def __init__(
        self,
        view: View,
        admissions: Admissions,
        reporter: Reporter,
        monitor: Monitor | None,
        memory: StateStore,
    ) -> None:
        self._view, self._admissions = view, admissions
        self._reporter, self._monitor, self._memory = reporter, monitor, memory
        self._resumption: asyncio.TimerHandle | None = None

    async def restore_release(self) -> None:
        """Call it before the monitor runs, or a restart would open a GPU that is being reset."""
        if self._monitor and (left := self._memory.released_until() - time.time()) > 0:
            await self._release(self._monitor, left)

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
                if self._view.shadow:
                    await self._view.shadow.update()
                decisions = await self._reporter.history.explanations()
                return Reply(status=replace(self._view.status(), decisions=decisions))
            case Clear(device):
                await self._admissions.refresh()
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
        if self._monitor:
            node.observe(self._monitor.accept_nvlinks(device.id))
        node.clear(device.id)
        absence, holdings = node.snapshot.absent.get(device.id), self._admissions.holdings
        held = not holdings.listed or device.id in holders(holdings.claims(), machine)
        if absence is Absence.HIDDEN and held:
            return Reply(message=f"{device.name} is kept: it seems to be in a pod's namespace")
        if self._monitor and absence:
            self._monitor.forget(device.id)
            return Reply(message=f"{device.name} is absent, and is now forgotten")
        if (condition := node.resources.conditions.get(device.id)) is None:
            return Reply(message=f"{device.name} is healthy")
        if condition.healthy:
            return Reply(message=f"{device.name} is offered, but degraded: {condition.detail}")
        return Reply(error=f"{device.name} is still unhealthy: {condition.detail}")

    async def _switch_nvml(self, command: ReleaseNvml | ResumeNvml) -> Reply:
        if self._monitor is None:
            return Reply(error="this plugin serves a described machine, and does not use NVML")
        if self._resumption:
            self._resumption.cancel()
        if isinstance(command, ResumeNvml):
            self._memory.keep_release(0)
            self._monitor.resume()
            return Reply(message="NVML is resumed")
        self._memory.keep_release(time.time() + command.seconds)
        try:
            await asyncio.wait_for(self._release(self._monitor, command.seconds), _RELEASE_SECONDS)
        except TimeoutError:
            return Reply(error="our NVML process is stuck in the driver; the node needs a reboot")
        return Reply(message=f"NVML is released for {command.seconds:g} s, or until `nvml resume`")

    async def _release(self, monitor: Monitor, seconds: float) -> None:
        # An operator who is called away must not leave the GPUs unwatched for good.
        self._resumption = asyncio.get_running_loop().call_later(seconds, monitor.resume)
        await monitor.release()
        log.warning("NVML is released for %g s; GPU health is not watched", seconds)
