"""Runs pipelines with third-party stages in a child that can be killed.

A thread will not do: one that holds the GIL stalls the loop, and cannot be stopped.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from functools import partial
from typing import Self

from devplugin.config import Config
from devplugin.node.config_source import LoadedConfig
from devplugin.node.timeouts import Breaker
from devplugin.placement import (
    Cause,
    ContainerRequest,
    Decision,
    Fallback,
    decide,
    third_party_strategies,
)
from devplugin.placement.decide import Strategies
from devplugin.resources import Resources

log = logging.getLogger(__name__)

_START_SECONDS = 30
_LOAD_WAIT_SECONDS = 3  # a config waits this long for its child, then takes effect without
_LONGEST_PAUSE_SECONDS = 60  # between checks of a strategy that overruns; each starts a process
_SKIPPED = Fallback(Cause.STRATEGY_OVERRAN, "skipped since it timed out")


class _Worker:
    """One child, which starts at once. Each message is a pickle, after its length in four bytes."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.is_spoiled = False
        """It has been killed, for it overran or broke."""
        self._started = asyncio.Event()  # it has loaded the config, or has failed to
        self._in_use = asyncio.Lock()
        self._process: Process | None = None
        self._resources: Resources | None = None
        self._life = asyncio.create_task(self._live())

    async def wait_for_start(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._started.wait(), seconds)

    async def decide(
        self, request: ContainerRequest, resources: Resources, seconds: float
    ) -> Decision | Fallback:
        try:
            async with asyncio.timeout(seconds), self._in_use:
                await self._started.wait()
                news, self._resources = (
                    None if resources is self._resources else resources,
                    resources,
                )
                decision = await self._ask((request, news))
            assert isinstance(decision, Decision)
            return decision
        except TimeoutError:
            if not self._started.is_set():
                return Fallback(Cause.STRATEGY_STARTING, "its process is starting")
            self.kill()
            return Fallback(Cause.STRATEGY_OVERRAN, f"no answer in {seconds:.1f} s")
        except Exception as error:
            self.kill()
            return Fallback(Cause.STRATEGY_FAILED, f"its process ended: {type(error).__name__}")
        except asyncio.CancelledError:
            self.kill()  # or its answer would be taken for the next call's
            raise

    def kill(self) -> None:
        if not self.is_spoiled:
            self.is_spoiled = True
            self._life.cancel()

    async def close(self) -> None:
        self.kill()
        await asyncio.wait([self._life])

    async def _ask(self, message: object) -> object:
        if not (self._process and self._process.stdin and self._process.stdout):
            raise EOFError
        data = pickle.dumps(message)
        self._process.stdin.write(len(data).to_bytes(4) + data)
        length = int.from_bytes(await self._process.stdout.readexactly(4))
        return pickle.loads(await self._process.stdout.readexactly(length))

    async def _live(self) -> None:
        try:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "devplugin.node.sandbox_child", str(os.getpid())),
                stdin=PIPE,
                stdout=PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
            await asyncio.wait_for(self._ask(self.config), _START_SECONDS)
            self._started.set()
            await self._process.wait()
        except (OSError, EOFError) as error:
            log.error("The process for third-party stages did not start: %r", error)
        finally:
            process, self._process = self._process, None
            self._started.set()
            if process:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()


class Sandbox:
    """Decides with any strategy, and keeps a child ready if the config has third-party stages."""

    def __init__(self, seconds: float) -> None:
        """`seconds` is the longest that a third-party strategy gets for one decision."""
        self._seconds = seconds
        self._worker: _Worker | None = None
        self._breakers: dict[frozenset[str], Breaker] = {}  # by the strategies that run together

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reset_breakers()
        if self._worker:
            await self._worker.close()

    async def load(self, loaded: LoadedConfig) -> None:
        """Changes to this config. The last one's child answers until the new one is ready."""
        worker = None
        if any(strategy.third_party for strategy in loaded.strategies.values()):
            worker = _Worker(loaded.config)
            await worker.wait_for_start(_LOAD_WAIT_SECONDS)
        if self._worker:  # a call may be under way
            asyncio.get_running_loop().call_later(self._seconds, self._worker.kill)
        self._worker = worker
        self._reset_breakers()

    async def decide(
        self,
        request: ContainerRequest,
        resources: Resources,
        strategies: Strategies,
        seconds: float | None = None,
    ) -> Decision:
        """Built-in stages run here, and so does `topology` when the child gives no answer."""
        if not (names := third_party_strategies(request, resources, strategies)):
            return decide(request, resources, strategies)
        worker = self._sound_worker()
        breaker = self._breakers.setdefault(
            names, Breaker(f"The strategy {' with '.join(sorted(names))}", _LONGEST_PAUSE_SECONDS)
        )
        if breaker.tripped:
            outcome: Decision | Fallback = _SKIPPED
        else:
            outcome = await worker.decide(
                request, resources, self._seconds if seconds is None else seconds
            )
        if isinstance(outcome, Decision):
            return outcome
        if worker is self._worker:  # unless the config has changed meanwhile
            self._sound_worker()  # now, or the next call would spend its second on the start
            if _is_late(outcome):
                breaker.trip(
                    partial(_answers_in_time, worker.config, request, resources, self._seconds)
                )
        return decide(request, resources, strategies, instead=outcome)

    def _sound_worker(self) -> _Worker:
        assert self._worker  # `load` has seen the third-party stages
        if self._worker.is_spoiled:
            self._worker = _Worker(self._worker.config)
        return self._worker

    def _reset_breakers(self) -> None:
        while self._breakers:
            self._breakers.popitem()[1].reset()


async def _answers_in_time(
    config: Config, request: ContainerRequest, resources: Resources, seconds: float
) -> bool:
    """Asks a child of its own, so that a stage that hangs keeps no other strategy waiting."""
    worker = _Worker(config)
    try:
        await worker.wait_for_start(_START_SECONDS)
        return not _is_late(await worker.decide(request, resources, seconds))
    finally:
        await worker.close()


def _is_late(outcome: Decision | Fallback) -> bool:
    return isinstance(outcome, Fallback) and outcome.cause is not Cause.STRATEGY_FAILED
