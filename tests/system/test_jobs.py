import asyncio

from devplugin.system.jobs import Breaker, Supervisor
from tests.support.plugin import eventually, in_loop


@in_loop
async def test_a_job_that_fails_is_logged_shown_and_restarted_while_the_others_run_on(caplog):
    starts = []

    async def flaky():
        starts.append("flaky")
        if starts.count("flaky") <= 3:
            async with asyncio.TaskGroup():
                raise ValueError("oops")

    async def steady():
        starts.append("steady")
        await asyncio.Event().wait()

    async with Supervisor(recovery_seconds=0.6) as jobs:
        jobs.start("the flaky job", flaky)
        jobs.start("the steady job", steady)
        await eventually(jobs.warnings)
        assert jobs.warnings() == ["the flaky job failed, and is restarted: ValueError('oops')"]
        assert jobs.broken() is None
        await eventually(jobs.broken)
        await eventually(lambda: not jobs.warnings() and not jobs.broken())
    assert (starts.count("flaky"), starts.count("steady")) == (4, 1)
    assert caplog.text.count("the flaky job failed") == 3


@in_loop
async def test_a_job_that_fails_as_it_is_stopped_is_not_restarted():
    starts = []

    async def messy():
        starts.append(1)
        try:
            await asyncio.Event().wait()
        finally:
            raise ValueError

    async with Supervisor() as jobs:
        jobs.start("a job", messy)
        await eventually(lambda: starts)
    assert starts == [1]


@in_loop
async def test_a_breaker_that_is_reset_stops_checking():
    breaker, others = Breaker("a source", 1), asyncio.all_tasks()
    breaker.trip(asyncio.Event().wait)
    [check] = asyncio.all_tasks() - others
    breaker.reset()
    await eventually(check.cancelled)
    assert not breaker.tripped
