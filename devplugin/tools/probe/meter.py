"""The parent's end of the one child that touches the hardware."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from devplugin.system.child import Child, ChildGone
from devplugin.system.parent import json_codec
from devplugin.tools.probe.messages import Answer, Close, Request, Write
from devplugin.tools.probe.results import Blocked, Obstacle

_CHILD = "devplugin.tools.probe.meter_child"
_CURE = "Look in the kernel's log for the driver's errors; on a slow machine, raise --timeout."


class Stuck(Blocked):
    """The child hung or died, and has been reaped."""


class Meter:
    """One request at a time, so no two measurements ever share a NIC, a GPU or a PCIe link."""

    def __init__(self, driver_root: Path, gpus: Iterable[str], timeout_s: float) -> None:
        """CUDA is shown no GPUs but these."""
        self._arguments = str(driver_root), ",".join(gpus)
        self._timeout_s = timeout_s
        self._child: Child[Answer] | None = None

    async def ask(self, request: Request) -> Answer:
        """Has the child carry out one request, and starts a child if need be. Raises Blocked."""
        if self._child is None:
            self._child = Child(_CHILD, *self._arguments, codec=json_codec(Answer))
            await self._child.start()
        seconds = self._timeout_s + (request.seconds if isinstance(request, Write) else 0)
        answer = None
        try:
            self._child.send(request)
            answer = await self._child.receive(seconds)
        except ChildGone as end:
            raise Stuck(Obstacle(f"the measuring process {end}", _CURE)) from None
        finally:
            if answer is None:
                await self.aclose()  # or its late answer would be taken for the next
        if answer is None:
            raise Stuck(Obstacle(f"the driver gave no answer in {seconds:g} s", _CURE))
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
            await child.close()
