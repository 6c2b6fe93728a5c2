"""Threads for work that must stay off the loop, and may never return, as on a hung disk."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Self, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Worker:
    """A thread that runs jobs in order, as a context manager.

    An executor will not do: its threads are joined at exit, so a stuck one blocks our shutdown.
    """

    def __init__(self, name: str) -> None:
        self._jobs = SimpleQueue[Callable[[], None] | None]()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)

    def call(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """Queues a job, and returns the future of its result."""
        future = Future[T]()

        def fulfil() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)

        self._jobs.put(fulfil)
        return asyncio.wrap_future(future)

    def post(self, job: Callable[[], None]) -> None:
        """Queues a job that nobody waits for, and that must not raise."""
        self._jobs.put(job)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()


async def in_thread(job: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Runs one job, as `asyncio.to_thread` does, but on a thread that no exit waits for."""
    with Worker("job") as worker:
        return await worker.call(lambda: job(*arguments))
