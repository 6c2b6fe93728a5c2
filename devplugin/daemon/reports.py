"""Wires the parts that report on the node: metrics, Events, history, commands and publishing.

The kubelet needs none of them, so this module is imported only after we have registered.
"""

import socket
from collections.abc import Sequence
from functools import partial

from devplugin.daemon.commands import Commands
from devplugin.daemon.core import Core
from devplugin.daemon.history import History
from devplugin.daemon.metrics import Metrics
from devplugin.daemon.reporter import Reporter
from devplugin.daemon.view import View
from devplugin.system import http, monitoring


async def start(core: Core, sockets: Sequence[socket.socket]) -> Commands:
    """Starts them, and returns what answers the control socket. `sockets` are `--listen`'s."""
    options, jobs, parts = core.options, core.jobs, core.parts
    metrics = Metrics()
    history = await parts.enter_async_context(History(core.node, options.state_dir, core.idle_gate))
    reporter = Reporter(core.answers, core.idle_gate, metrics, history, core.events)
    parts.callback(reporter.flush)
    warnings = [core.store.warnings, jobs.warnings]

    if (
        core.api
        and core.pods
        and core.node_object
        and options.publish.anything
        and not options.shadow
    ):
        from devplugin.publish.publishing import Publishing

        publishing = Publishing(
            options.publish,
            core.api,
            core.node_object,
            core.pods,
            core.pod_resources,
            core.node,
            core.store,
            core.idle_gate,
            metrics.writes,
            options.kubelet_dir,
        )
        warnings.append(publishing.warnings)
        jobs.start("the publishing", partial(publishing.run, options.state_dir))

    nri = core.nri.status if core.nri else None
    view = View(core.node, core.store, core.front_end, core.source, jobs, warnings, nri)
    metrics.add_gauges(view.status, options.expose_pod_names)
    if sockets:
        routes = monitoring.routes(metrics.registry, view.not_ready, reporter.flush)
        await parts.enter_async_context(http.serving(sockets, routes))
    jobs.start("the reporting of answers", reporter.run)
    jobs.start("the saving of decisions", history.run)
    return Commands(core, view, reporter, history)
