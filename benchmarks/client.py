"""Times any running device plugin. Run: python -m benchmarks.client SOCKET

It never calls Allocate. Use it on a test node: some plugins send each health change to only one
of their ListAndWatch streams, and this opens a second.
"""

import argparse
import asyncio
import random
import sys
import time
from pathlib import Path

from benchmarks import table
from devplugin.tools.simulator import registry as simulated
from tests.support.plugin import running

PAUSE_SECONDS = 0.01  # so that what follows one answer is not charged to the next
_CALL_SECONDS = 600  # a peer may search for minutes


async def timed(client, available, size):
    """The IDs that the plugin prefers, checked, and the seconds that it took."""
    client.call_seconds, started = _CALL_SECONDS, time.perf_counter()
    ids = await client.prefer(available, (), size)
    return ids, time.perf_counter() - started


def some_busy(rng, ids, size):
    """At least one of `ids`, unless `size` needs them all."""
    spare = len(ids) - size
    return rng.sample(ids, rng.randint(min(1, spare), spare))


async def healthy_ids(client):
    lists = asyncio.Queue()
    async with running(client.watch(lists.put_nowait)), asyncio.timeout(10):
        return sorted(device.id for device in await lists.get() if device.healthy)


async def main(socket, sizes, samples):
    client = simulated.PluginClient(socket.name, socket.absolute())
    rng = random.Random(1)
    async with client.channel:
        await client.connect()
        ids = await healthy_ids(client)
        table.header(f"Size, of {len(ids)}", "Idle, p50 ms", "Part used, p50 ms")
        for size in (size for size in sizes if 0 < size <= len(ids)):
            idle, used = [], []
            for _ in range(samples):
                for times, busy in (idle, ()), (used, some_busy(rng, ids, size)):
                    await asyncio.sleep(PAUSE_SECONDS)
                    _, seconds = await timed(client, [i for i in ids if i not in busy], size)
                    times.append(seconds)
            table.row(size, table.p50(idle), table.p50(used))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("socket", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=range(1, 9))
    parser.add_argument("--samples", type=int, default=20, help="for each size and state")
    try:
        asyncio.run(main(**vars(parser.parse_args())))
    except simulated.PluginFault as fault:
        sys.exit(str(fault))
