"""Starts the daemon's parts, and supervises them until a signal says stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from functools import partial

from devplugin import kube
from devplugin.daemon.core import Core, ServeOptions
from devplugin.model import InputError
from devplugin.system import control, http
from devplugin.system.jobs import Supervisor

log = logging.getLogger(__name__)


async def serve(options: ServeOptions) -> None:
    """Returns on SIGTERM or SIGINT. Raises InputError only before it has offered anything."""
    api = kube.connect(options.kubeconfig, options.node_name)
    if options.publish.anything and not api:
        raise InputError("--publish-* needs the API server; give --kubeconfig, or run in a pod")
    if options.dra and not api:
        raise InputError("--api dra needs the API server; give --kubeconfig, or run in a pod")
    if not api:
        log.warning("No API server, so what else a container wants has to be guessed")
    if options.shadow:
        log.info("In shadow mode: nothing is registered with the kubelet, or published")

    # The jobs stop first: calls that are under way still need what `parts` closes.
    async with contextlib.AsyncExitStack() as parts, Supervisor() as jobs:
        if api:
            parts.push_async_callback(api.close)
        if events := kube.Events(api) if api and not options.shadow else None:
            jobs.start("the posting of Events", events.run)
        try:
            await _run(Core(options, api, events, parts, jobs))
        finally:
            if events:  # the last one may say why we could not start
                await events.drain(options.timeouts.source_seconds)
    log.info("Stopped")


async def _run(core: Core) -> None:
    """A kubelet that has restarted fails running pods if we are late, so a restart registers first.

    A first start has nothing saved to offer, and must hear its sources before it can.
    """
    listen, stop, has_reports = core.options.listen, asyncio.Event(), asyncio.Event()

    async def answer(request: bytes) -> bytes:
        await has_reports.wait()
        return await commands.answer(request)

    sockets = await core.parts.enter_async_context(http.bound(listen)) if listen else ()
    await core.open()
    remembered = core.remembered()
    has_resumed_config = remembered is not None and await core.resume_config()
    if not has_resumed_config:
        await core.catch_up()
    if remembered:
        core.node.observe(remembered)
    else:
        await core.watch_hardware()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    core.jobs.start("the control socket", partial(control.serve, core.options.state_dir, answer))
    core.join_runtime()
    await core.offer()

    from devplugin.daemon import reports

    commands = await reports.start(core, sockets)
    if remembered:
        await core.watch_hardware()
    if has_resumed_config:
        await core.catch_up()
    has_reports.set()
    gc.freeze()  # or a full collection would walk every module while the kubelet waits
    await stop.wait()
