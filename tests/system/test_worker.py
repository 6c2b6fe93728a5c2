import asyncio
import threading

import pytest

from devplugin.system.worker import Worker
from tests.support.plugin import in_loop


@in_loop
async def test_a_job_that_is_cancelled_or_fails_does_not_stop_the_next():
    gate, ran = threading.Event(), []
    with Worker("test") as worker:
        worker.call(gate.wait)
        worker.call(lambda: ran.append("cancelled")).cancel()
        await asyncio.sleep(0)  # for the cancellation to reach the thread's future
        gate.set()
        with pytest.raises(ZeroDivisionError):
            await worker.call(lambda: 1 / 0)
        await worker.call(lambda: ran.append("next"))
    assert ran == ["next"]


@in_loop
async def test_the_process_does_not_wait_for_the_thread_at_exit():
    with Worker("test") as worker:
        assert (await worker.call(threading.current_thread)).daemon
