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
from typing import Self

from devplugin.config import Config
from devplugin.daemon.config_source import Loaded
from devplugin.offers import Offers
from devplugin.planner import Cause, Decision, Fallback, Question, decide, runs_third_party_code
from devplugin.planner.decide import Strategies

log = logging.getLogger(__name__)

_DECIDE_SECONDS = 0.05
_START_SECONDS = 30
_LOAD_WAIT_SECONDS = 3  # a config waits this long for its child, then takes effect without
_RETRY_SECONDS = 5


class _Worker:
    """Each message either way is a pickle, after its length in four bytes."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.offers: Offers | None = None

    async def ask(self, message: object) -> object:
        assert self.process.stdin and self.process.stdout
        data = pickle.dumps(message)
        self.process.stdin.write(len(data).to_bytes(4) + data)
        length = int.from_bytes(await self.process.stdout.readexactly(4))
        return pickle.loads(await self.process.stdout.readexactly(length))


class Sandbox:
    def __init__(self) -> None:
        self._idle: _Worker | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._ready, self._spoiled = asyncio.Event(), asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stop()

    async def load(self, loaded: Loaded) -> None:
        await self._stop()
        if any(strategy.third_party for strategy in loaded.strategies.values()):
            self._ready, self._spoiled = asyncio.Event(), asyncio.Event()
            self._keeper = asyncio.create_task(self._keep_running(loaded.config))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ready.wait(), _LOAD_WAIT_SECONDS)

    async def decide(self, question: Question, offers: Offers, strategies: Strategies) -> Decision:
        """Built-in stages run here, and so does `topology` when the child gives no answer."""
        if not runs_third_party_code(question, offers, strategies):
            return decide(question, offers, strategies)
        outcome = await self._ask(question, offers, _DECIDE_SECONDS)
        if isinstance(outcome, Decision):
            return outcome
        return decide(question, offers, strategies, instead=outcome)

    async def _ask(self, question: Question, offers: Offers, seconds: float) -> Decision | Fallback:
        worker, self._idle, spoiled = self._idle, None, self._spoiled
        if worker is None:
            return Fallback(Cause.STRATEGY_STARTING, "its process is starting")
        news, worker.offers = None if offers is worker.offers else offers, offers
        try:
            async with asyncio.timeout(seconds):
                decision = await worker.ask((question, news))
            assert isinstance(decision, Decision)
            if spoiled is self._spoiled:
                self._idle = worker
            return decision
        except TimeoutError:
            return Fallback(Cause.STRATEGY_OVERRAN, f"no answer in {seconds * 1000:.0f} ms")
        except Exception as error:
            return Fallback(Cause.STRATEGY_FAILED, f"its process ended: {type(error).__name__}")
        finally:
            if self._idle is not worker:
                spoiled.set()

    async def _stop(self) -> None:
        keeper, self._keeper, self._idle = self._keeper, None, None
        if keeper:
            keeper.cancel()
            await asyncio.wait([keeper])

    async def _keep_running(self, config: Config) -> None:
        while True:
            try:
                await self._run_one(config)
            except (OSError, EOFError) as error:
                log.error("The process for third-party stages did not start: %r", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _run_one(self, config: Config) -> None:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "devplugin.daemon.sandbox_child", str(os.getpid())),
            stdin=PIPE,
            stdout=PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        try:
            worker = _Worker(process)
            await asyncio.wait_for(worker.ask(config), _START_SECONDS)
            self._spoiled.clear()
            self._idle = worker
            self._ready.set()
            await self._spoiled.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
