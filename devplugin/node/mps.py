"""Watches NVIDIA's MPS control daemon, from outside the loop: its folder may be on a hung disk."""

import asyncio
import os
from pathlib import Path

from devplugin.node.state import Node
from devplugin.node.timeouts import NodeTimeouts
from devplugin.system.changes import Changes
from devplugin.system.sockets import is_dead
from devplugin.system.worker import in_thread


async def watch_mps(node: Node, timeouts: NodeTimeouts) -> None:
    """Tells the node which MPS resources no daemon serves, each tick and as the config changes."""
    changes = Changes()
    node.subscribe(lambda _before, _now: changes.notify())

    def folders() -> dict[str, Path]:
        root, resources = node.state.config.gpus.handover.mps_root, node.state.healthy_resources
        return {name: Path(root, name) for name, each in resources.placeable.items() if each.mps}

    async def look(at: dict[str, Path]) -> None:
        loop = asyncio.get_running_loop()
        overdue = loop.call_later(timeouts.slow_list_seconds, node.observe_mps_down, frozenset(at))
        try:
            node.observe_mps_down(await in_thread(_unserved, at))
        finally:
            overdue.cancel()
        await changes.until(lambda: folders() != at, timeouts.tick_seconds)

    while await changes.until(folders):
        await look(folders())


def _unserved(folders: dict[str, Path]) -> frozenset[str]:
    """The resources in whose folder no daemon listens, or has yet set the clients' limits.

    Its socket is for packets, so the kernel turns our stream away and the daemon logs nothing.
    """
    return frozenset(
        name
        for name, folder in folders.items()
        if not os.access(folder / ".started", os.F_OK) or is_dead(folder / "pipe/control")
    )
