import asyncio
import contextlib

import pytest
from msgspec.structs import replace

from devplugin.hardware import Monitor
from devplugin.system.child import Child
from tests.support.node import BRISK


class Watched:
    """The loop runs only while a test waits."""

    def __init__(self, node, known, timeouts):
        self.monitor = Monitor(node.roots, known, replace(BRISK, **timeouts))
        self.seen = []
        self._runner = asyncio.Runner()
        self._task = self._runner.get_loop().create_task(self.monitor.run(self.seen.append))

    def run(self, coroutine):
        return self._runner.run(asyncio.wait_for(coroutine, 30))

    def until(self, holds=lambda snapshot: True):
        async def wait():
            while not (self.seen and holds(self.seen[-1])):
                assert not self._task.done(), self._task.exception()
                await asyncio.sleep(0.005)
            return self.seen[-1]

        return self.run(wait())

    def close(self):
        self._task.cancel()
        self.run(asyncio.wait([self._task]))
        self._runner.close()


@pytest.fixture
def watch():
    with contextlib.ExitStack() as stack:
        yield lambda node, known=None, **timeouts: stack.enter_context(
            contextlib.closing(Watched(node, known, timeouts))
        )


@pytest.fixture
def spawns(monkeypatch):
    """The module of each child that has been started."""
    started, start = [], Child.start

    def counted(self):
        started.append(self.module)
        return start(self)

    monkeypatch.setattr(Child, "start", counted)
    return started
