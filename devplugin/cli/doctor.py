"""`devplugin doctor`: what is wrong with this node, and what to do."""

import asyncio
import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import click

from devplugin import kube
from devplugin.cli import options
from devplugin.cli.inputs import described, load_nccl_tree
from devplugin.cli.options import flag, json_text
from devplugin.cli.render import doctor_report
from devplugin.config import Config, loads
from devplugin.daemon.protocol import GetStatus, send
from devplugin.frontends.nri import NriStatus
from devplugin.hardware import Roots
from devplugin.model import InputError
from devplugin.model.errors import printable
from devplugin.node.config_origin import NamedConfigs, config_origin
from devplugin.strategy.registry import Strategies
from devplugin.system.jobs import Supervisor
from devplugin.tools.doctor import DoctorOptions, DoctorReport, examine
from devplugin.tools.doctor.report import BootReport

_IDLE = "import signal as s; s.sigwait({s.SIGTERM, s.SIGINT})"
_MOST_SECONDS = 86400


def _seconds(_: click.Context, __: click.Parameter, value: float) -> float:
    if not 0 <= value <= _MOST_SECONDS:  # click's own range lets NaN through
        raise click.BadParameter(f"give 0 to {_MOST_SECONDS} seconds")
    return value


@click.command("doctor")
@options.config
@options.config_map
@options.hardware
@options.nccl_topology
@options.proc_root
@options.kubelet_dir
@options.state_dir
@options.kubeconfig
@options.node_name
@flag(
    "--cuda",
    type=click.Choice(["free", "all", "none"], case_sensitive=False),
    default="free",
    help="The GPUs to start CUDA on; `all` includes those that pods hold.",
)
@flag("--timeout", default=60.0, callback=_seconds, help="Seconds for each source of facts.")
@flag("--wait", default=0.0, callback=_seconds, help="Seconds for a starting node to come up.")
@flag("--once-per-boot", is_flag=True, help="Keep the report, and reuse it until the next boot.")
@flag("--stay", is_flag=True, help="Whatever happens, idle afterwards until SIGTERM.")
@flag("--verbose", "-v", is_flag=True, help="List every check.")
@options.output
def command(
    config: Path | None,
    config_map: tuple[str, str] | None,
    topology: str | None,
    sysfs_root: Path,
    dev_root: Path,
    driver_root: Path,
    nccl_topology: Path | None,
    proc_root: Path,
    kubelet_dir: Path,
    state_dir: Path,
    kubeconfig: Path | None,
    node_name: str | None,
    cuda: Literal["free", "all", "none"],
    timeout: float,
    wait: float,
    once_per_boot: bool,
    stay: bool,
    verbose: bool,
    output: str,
) -> None:
    """Check this node's GPUs, RDMA and kubelet, and say what to do about each fault.

    It changes nothing. Exits 0 if nothing failed, 1 if a check failed, 3 if CUDA cannot start.
    """
    with _staying() if stay else contextlib.nullcontext():
        if not timeout:
            raise InputError("--timeout 0 leaves no time to look; give more")
        if not topology and not os.path.isdir(sysfs_root / "class"):  # noqa: PTH112
            raise InputError(f"{sysfs_root}: it has no class/ folder; give sysfs as --sysfs-root")
        settings = DoctorOptions(
            roots=Roots(sysfs=sysfs_root, dev=dev_root, driver=driver_root),
            proc=proc_root,
            described=described(topology) if topology else None,
            nccl_tree=load_nccl_tree(nccl_topology),
            kubelet_dir=kubelet_dir,
            state_dir=state_dir,
            nri=lambda: _nri(state_dir),
            config_map=config_map,
            cuda=cuda,
            timeout_s=timeout,
            wait_s=wait,
        )
        kept = BootReport(state_dir, proc_root) if once_per_boot else None
        if kept and (report := kept.load()):
            click.echo(f"This boot was examined at {printable(report.time)}.", err=True)
        else:
            report = asyncio.run(_examine(settings, config, kubeconfig, node_name))
            if kept:
                kept.save(report)
        if output == "json":
            click.echo(json_text(report))
        else:
            doctor_report.show(report, verbose)
    sys.exit(report.exit_code)


def _nri(state_dir: Path) -> NriStatus | None:
    with contextlib.suppress(InputError):
        status = send(state_dir, GetStatus()).status
        return status.nri if status else None
    return None


async def _examine(
    settings: DoctorOptions, config: Path | None, kubeconfig: Path | None, node_name: str | None
) -> DoctorReport:
    """Runs the checks with the config that `serve` would pick for this node."""
    async with contextlib.AsyncExitStack() as cleanup:
        # A job's pod has a service account too, but it is not the plugin's.
        asked = kubeconfig or node_name or settings.config_map
        api = kube.connect(kubeconfig, node_name) if asked else None
        if api:
            cleanup.push_async_callback(api.close)
        node = kube.follow_node(api) if api else None
        if source := config_origin(config, api, node, settings.config_map):
            jobs = await cleanup.enter_async_context(Supervisor())
            jobs.start("the watch of the ConfigMap", source.run)
            if node and isinstance(source, NamedConfigs):
                jobs.start("the watch of the Node", node.watch.run)
            await source.wait(None)

        def chosen() -> Config:
            found = source.read() if source else None
            return loads(found.text, found.source, Strategies) if found else Config()

        return await examine(settings, chosen, api)


@contextlib.contextmanager
def _staying() -> Iterator[None]:
    """Idles after the block until SIGTERM, whatever happened in it.

    A container of a DaemonSet that ends is restarted, and leaves its pod unready meanwhile.
    """
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # process 1 ignores it otherwise
    try:
        yield
    except InputError as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    # A bare interpreter gives our memory back. Blocked, a signal waits for it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _IDLE])
