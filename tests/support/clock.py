"""An event loop that skips each wait, so that a test can use time limits of minutes."""

import asyncio
import functools
import selectors


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        has_sockets = len(self.get_map()) > 1  # besides the loop's own
        events = super().select(0.002 if has_sockets and timeout != 0 else 0)
        self.now += 1e-6 if events else max(timeout, 1e-6)
        return events


def _new_loop():
    loop = asyncio.SelectorEventLoop(selector := _SkippingSelector())
    loop.time = lambda: selector.now
    return loop


def now():
    return asyncio.get_running_loop().time()


def in_simulated_time(test):
    """Runs an async test on such a loop. It must not wait for a thread or a process."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            runner.run(asyncio.wait_for(test(*args, **kwargs), 1000))

    return run
