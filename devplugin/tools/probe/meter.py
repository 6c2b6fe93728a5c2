"""The parent's end of the one child that touches the hardware."""

import asyncio
import contextlib
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import msgspec

from devplugin.hardware.child import Child
from devplugin.tools.probe.messages import Answer, Close, Request, Write
from devplugin.tools.probe.results import Blocked, Obstacle

_CURE = "Look in the kernel's log for the driver's errors; on a slow machine, raise --timeout."


class Stuck(Blocked):
    """The child hung or died, and has been reaped."""


class _MeterChild(Child):
    async def ask(self, request: Request) -> Answer:
        process = self._process
        if not isinstance(process, Process):
            raise Stuck(Obstacle(f"the measuring process could not start: {process.strerror}"))
        assert process.stdin and process.stdout
        process.stdin.write(msgspec.json.encode(request) + b"\n")
        if not (line := await process.stdout.readline()).endswith(b"\n"):
            status = await process.wait()
            raise Stuck(Obstacle(f"the measuring process ended with status {status}", _CURE))
        return msgspec.json.decode(line, type=Answer)


class Meter:
    """One request at a time, so no two measurements ever share a NIC, a GPU or a PCIe link."""

    def __init__(self, driver_root: Path, gpus: Iterable[str], timeout_s: float) -> None:
        """CUDA is shown no GPUs but these."""
        self._arguments = str(driver_root), ",".join(gpus)
        self._timeout_s = timeout_s
        self._child: _MeterChild | None = None

    async def ask(self, request: Request) -> Answer:
        """Raises Blocked."""
        if self._child is None:
            self._child = _MeterChild("devplugin.tools.probe.meter_child", *self._arguments)
            await self._child.__aenter__()
        seconds = self._timeout_s + (request.seconds if isinstance(request, Write) else 0)
        try:
            async with asyncio.timeout(seconds):
                answer = await self._child.ask(request)
        except TimeoutError:
            await self.aclose()
            raise Stuck(Obstacle(f"the driver gave no answer in {seconds:g} s", _CURE)) from None
        except BaseException:
            await self.aclose()  # or its late answer would be taken for the next
            raise
        if answer.obstacle:
            raise Blocked(answer.obstacle)
        return answer

    @contextlib.asynccontextmanager
    async def ends(self) -> AsyncIterator[None]:
        """Those opened inside are gone afterwards, so that no peer can write any longer."""
        try:
            yield
        finally:
            if self._child:
                try:
                    await self.ask(Close())
                except Blocked:
                    await self.aclose()

    async def aclose(self) -> None:
        child, self._child = self._child, None
        if child:
            await child.__aexit__()
