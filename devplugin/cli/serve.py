"""`devplugin serve`: the plugin itself."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import click

from devplugin.cli import options
from devplugin.cli.inputs import described, load_nccl_tree
from devplugin.cli.options import PATH, flag
from devplugin.daemon.core import DEVINFO_DIR, ServeOptions
from devplugin.daemon.main import serve
from devplugin.hardware import Roots
from devplugin.hardware.numa import read_node_cpus
from devplugin.publish.options import CHOICES, PublishOptions
from devplugin.system import logs


@click.command("serve")
@options.api
@options.config
@options.config_map
@options.hardware
@options.nccl_topology
@options.kubelet_dir
@options.state_dir
@flag(
    "--cdi-dir",
    type=PATH,
    multiple=True,
    default=("/etc/cdi", "/var/run/cdi"),
    help="The runtime's CDI folders; ours goes in the last.",
)
@flag("--devinfo-dir", type=PATH, default=str(DEVINFO_DIR), help="For Multus's files.")
@flag("--nri-socket", type=PATH, help="The runtime's NRI socket, to set locked memory and CPUs.")
@flag(
    "--listen",
    metavar="HOST:PORT",
    callback=options.address,
    help="For /metrics, /healthz, /readyz.",
)
@flag("--expose-pod-names", is_flag=True, help="Name the pods that hold devices in /metrics.")
@flag("--shadow", is_flag=True, help="Register nothing; judge the running pods' placements.")
@options.kubeconfig
@options.node_name
@flag("--publish-report", is_flag=True, help="Annotate the Node for `scheduler` and `nodes`.")
@flag("--publish-labels", is_flag=True, help="Label the Node with its interconnect and NICs.")
@flag("--publish-topology", is_flag=True, help="Keep the node's NodeResourceTopology.")
@flag("--publish-condition", is_flag=True, help="Keep the Node condition DeviceUnhealthy.")
@flag("--kubelet-config", type=PATH, help="If it is not `config.yaml` in `--kubelet-dir`.")
@flag(
    "--topology-manager-policy",
    type=click.Choice(CHOICES["policy"], case_sensitive=False),
    help="The kubelet's, in place of what its config says.",
)
@flag(
    "--topology-manager-scope",
    type=click.Choice(CHOICES["scope"], case_sensitive=False),
    help="Likewise.",
)
@options.logging
def command(
    api: str,
    config: Path | None,
    config_map: tuple[str, str] | None,
    topology: str | None,
    sysfs_root: Path,
    dev_root: Path,
    driver_root: Path,
    nccl_topology: Path | None,
    kubelet_dir: Path,
    state_dir: Path,
    cdi_dir: tuple[Path, ...],
    devinfo_dir: Path,
    nri_socket: Path | None,
    listen: tuple[str, int] | None,
    expose_pod_names: bool,
    shadow: bool,
    kubeconfig: Path | None,
    node_name: str | None,
    publish_report: bool,
    publish_labels: bool,
    publish_topology: bool,
    publish_condition: bool,
    kubelet_config: Path | None,
    topology_manager_policy: str | None,
    topology_manager_scope: str | None,
    log_format: str,
    log_level: str,
) -> None:
    """Offer this node's GPUs and NICs to its kubelet."""
    roots = Roots(sysfs=sysfs_root, dev=dev_root, driver=driver_root)
    settings = ServeOptions(
        hardware=described(topology) if topology else roots,
        nccl_tree=load_nccl_tree(nccl_topology),
        node_cpus=read_node_cpus(sysfs_root),
        kubelet_dir=kubelet_dir,
        state_dir=state_dir,
        cdi_dirs=cdi_dir,
        devinfo_dir=devinfo_dir,
        nri_socket=nri_socket,
        config=config,
        config_map=config_map,
        listen=listen,
        expose_pod_names=expose_pod_names,
        shadow=shadow,
        dra=api == "dra",
        kubeconfig=kubeconfig,
        node_name=node_name,
        publish=PublishOptions(
            report=publish_report,
            labels=publish_labels,
            topology=publish_topology,
            condition=publish_condition,
            sysfs=sysfs_root,
            kubelet_config=kubelet_config,
            policy=topology_manager_policy,
            scope=topology_manager_scope,
        ),
    )
    logs.configure(log_format, log_level)
    # A call takes the interpreter's lock often, and each time waits this long for a busy thread.
    sys.setswitchinterval(0.001)
    # Until it serves there is nothing to finish, and a hung file may be holding up its loop.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    asyncio.run(serve(settings))
