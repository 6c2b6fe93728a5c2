"""Runs strategies that have third-party stages in a child process, which can be killed."""

import asyncio
import contextlib
import logging
from functools import partial
from typing import Self, cast

from devplugin.config import Config
from devplugin.node.config_source import LoadedConfig
from devplugin.placement import (
    Cause,
    ContainerRequest,
    Decision,
    Fallback,
    decide,
    third_party_strategies,
)
from devplugin.placement.planner import Strategies
from devplugin.resources import Resources
from devplugin.system.child import Child, ChildGone
from devplugin.system.jobs import Breaker
from devplugin.system.parent import PICKLE

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 60  # between checks of a strategy that overruns; each starts a process
_SKIPPED = Fallback(Cause.STRATEGY_OVERRAN, "skipped since it timed out")


class _StageProcess:
    """A child that runs one config's stages. It starts at once, and is killed if it fails."""

    def __init__(self, config: Config, start_seconds: float) -> None:
        self.config = config
        self.is_killed = False
        self._started = asyncio.Event()  # it has loaded the config, or has failed to
        self._in_use = asyncio.Lock()
        self._child: Child[object] | None = None
        """The child, from when it has loaded the config until it ends."""
        self._resources: Resources | None = None
        self._life = asyncio.create_task(self._live(start_seconds))

    async def wait_for_start(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._started.wait(), seconds)

    async def decide(
        self, request: ContainerRequest, resources: Resources, seconds: float
    ) -> Decision | Fallback:
        """Returns the child's decision, or why it gave none within `seconds`."""
        try:
            async with asyncio.timeout(seconds), self._in_use:
                await self._started.wait()
                return await self._ask(request, resources)
        except TimeoutError:
            if not self._started.is_set():
                return Fallback(Cause.STRATEGY_STARTING, "its process is starting")
            self.kill()
            return Fallback(Cause.STRATEGY_OVERRAN, f"no answer in {seconds:.1f} s")
        except Exception as error:
            self.kill()
            how = error if isinstance(error, ChildGone) else f"ended: {type(error).__name__}"
            return Fallback(Cause.STRATEGY_FAILED, f"its process {how}")
        except asyncio.CancelledError:
            self.kill()  # or its answer would be taken for the next call's
            raise

    def kill(self) -> None:
        if not self.is_killed:
            self.is_killed = True
            self._life.cancel()

    async def close(self) -> None:
        self.kill()
        await asyncio.wait([self._life])

    async def _ask(self, request: ContainerRequest, resources: Resources) -> Decision:
        if not (child := self._child):
            raise ChildGone("ended before it was asked")
        is_new = resources is not self._resources  # they are large, so each is sent once
        self._resources = resources
        child.send((request, resources if is_new else None))
        return cast(Decision, await child.receive())

    async def _live(self, start_seconds: float) -> None:
        """Starts the child and gives it the config; once it ends or this is cancelled, reaps it."""
        child = Child[object]("devplugin.node.sandbox_child", codec=PICKLE)
        try:
            await child.start()
            child.send(self.config)
            if not await child.receive(start_seconds):
                raise ChildGone(f"gave no answer in {start_seconds:g} s")
            self._child = child
            self._started.set()
            await child.ended()
        except ChildGone as end:
            log.error("The process for third-party stages did not start: it %s", end)
        finally:
            self._child = None
            self._started.set()
            await child.close()


class Sandbox:
    """Decides with any strategy, and keeps a child ready if the config has third-party stages."""

    def __init__(self, seconds: float, start_seconds: float = 30, load_seconds: float = 3) -> None:
        self._seconds = seconds
        """The longest that a third-party strategy gets for one decision."""
        self._start_seconds = start_seconds
        """The longest that a child gets to import and construct the stages."""
        self._load_seconds = load_seconds
        """How long a new config waits for its child, before it takes effect without."""
        self._process: _StageProcess | None = None
        self._breakers: dict[frozenset[str], Breaker] = {}  # by the strategies that run together

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reset_breakers()
        if self._process:
            await self._process.close()

    async def load(self, loaded: LoadedConfig, wait: bool = True) -> None:
        """Changes to this config. With `wait`, the last one's child answers until it is ready."""
        process = None
        if any(strategy.third_party for strategy in loaded.strategies.values()):
            process = _StageProcess(loaded.config, self._start_seconds)
            await process.wait_for_start(self._load_seconds if wait else 0)
        if self._process:  # a call may be under way
            asyncio.get_running_loop().call_later(self._seconds, self._process.kill)
        self._process = process
        self._reset_breakers()

    async def decide(
        self,
        request: ContainerRequest,
        resources: Resources,
        strategies: Strategies,
        seconds: float | None = None,
    ) -> Decision:
        """Decides a request: here if its stages are all built in, and otherwise in the child.

        If the child gives no answer, the `topology` strategy decides here instead.
        """
        if not (names := third_party_strategies(request, resources, strategies)):
            return decide(request, resources, strategies)
        process = self._usable_process()
        breaker = self._breakers.setdefault(
            names, Breaker(f"The strategy {' with '.join(sorted(names))}", _LONGEST_PAUSE_SECONDS)
        )
        if breaker.tripped:
            outcome: Decision | Fallback = _SKIPPED
        else:
            outcome = await process.decide(
                request, resources, self._seconds if seconds is None else seconds
            )
        if isinstance(outcome, Decision):
            return outcome
        if process is self._process:  # unless the config has changed meanwhile
            self._usable_process()  # starts one now, or the next call would have to wait for it
            if _is_late(outcome):
                breaker.trip(partial(self._answers_in_time, process.config, request, resources))
        return decide(request, resources, strategies, instead=outcome)

    def _usable_process(self) -> _StageProcess:
        """Returns the process, after replacing it if it has been killed."""
        assert self._process  # `load` has seen the third-party stages
        if self._process.is_killed:
            self._process = _StageProcess(self._process.config, self._start_seconds)
        return self._process

    async def _answers_in_time(
        self, config: Config, request: ContainerRequest, resources: Resources
    ) -> bool:
        """Tries a request again in a child of its own, where a hang keeps no other call waiting."""
        process = _StageProcess(config, self._start_seconds)
        try:
            await process.wait_for_start(self._start_seconds)
            return not _is_late(await process.decide(request, resources, self._seconds))
        finally:
            await process.close()

    def _reset_breakers(self) -> None:
        while self._breakers:
            self._breakers.popitem()[1].reset()


def _is_late(outcome: Decision | Fallback) -> bool:
    return isinstance(outcome, Fallback) and outcome.cause is not Cause.STRATEGY_FAILED
