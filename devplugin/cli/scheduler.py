"""`devplugin scheduler`: the kube-scheduler extender."""

import asyncio
from pathlib import Path

import click

from devplugin.cli import options
from devplugin.cli.options import flag
from devplugin.extender.server import ExtenderLimits, serve
from devplugin.system import logs


@click.command("scheduler")
@flag(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:9411",
    callback=options.address,
    help="For /filter, /prioritize, /preempt, /metrics and the probes.",
)
@options.kubeconfig
@options.logging
def command(
    listen: tuple[str, int] | None, kubeconfig: Path | None, log_format: str, log_level: str
) -> None:
    """Tell kube-scheduler on which nodes a pod's devices would be placed well."""
    if listen is None:
        raise click.BadParameter("it cannot be empty", param_hint="--listen")
    logs.configure(log_format, log_level)
    asyncio.run(serve(listen, kubeconfig, ExtenderLimits()))
