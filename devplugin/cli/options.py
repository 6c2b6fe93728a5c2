"""Flags that several commands share. Every flag also reads a `DEVPLUGIN_*` variable."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)


def flag(name: str, *aliases: str, **settings: Any) -> Callable[[F], F]:
    variable = "DEVPLUGIN_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(
        name, *aliases, envvar=variable, show_envvar=True, show_default=True, **settings
    )


def output(command: F) -> F:
    choice = click.Choice(["text", "json"], case_sensitive=False)
    return flag("--output", "-o", type=choice, default="text", help="For people or programs.")(
        command
    )


def output_or_picture(command: F) -> F:
    choice = click.Choice(["text", "json", "svg"], case_sensitive=False)
    about = "For people, programs or tickets."
    return flag("--output", "-o", type=choice, default="text", help=about)(command)


def address(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if not text:
        return None
    host, colon, port = text.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise click.BadParameter(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9410 or :9410")
    return host.strip("[]"), int(port)


def logging(command: F) -> F:
    levels, formats = (
        click.Choice(["debug", "info", "warning", "error"]),
        click.Choice(["text", "json"]),
    )
    command = flag("--log-level", type=levels, default="info", help="The least that is logged.")(
        command
    )
    return flag("--log-format", type=formats, default="text", help="`text` or `json`.")(command)


def config(command: F) -> F:
    return flag("--config", type=PATH, help="A YAML config, or a folder of named ones.")(command)


def _qualified(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, str] | None:
    if not text:
        return None
    if not (match := re.fullmatch(r"([-a-z0-9]+)/([-.a-z0-9]+)", text)):
        raise click.BadParameter(f"{text!r} is not NAMESPACE/NAME")
    return match[1], match[2]


def config_map(command: F) -> F:
    about = "A ConfigMap of named configs, which `serve` watches."
    return flag("--config-map", metavar="NAMESPACE/NAME", callback=_qualified, help=about)(command)


def kubelet_dir(command: F) -> F:
    about = "The kubelet's root folder."
    return flag("--kubelet-dir", type=PATH, default="/var/lib/kubelet", help=about)(command)


def proc_root(command: F) -> F:
    return flag("--proc-root", type=PATH, default="/proc", help="Where /proc is.")(command)


def kubeconfig(command: F) -> F:
    about = "In a pod, the service account is used without it."
    return flag("--kubeconfig", type=PATH, help=about)(command)


def node_name(command: F) -> F:
    return flag("--node-name", help="This node's name in the API server.")(command)


def state_dir(command: F) -> F:
    about = "For what must outlive a restart."
    return flag("--state-dir", type=PATH, default="/var/lib/devplugin", help=about)(command)


def nccl_topology(command: F) -> F:
    about = "A cloud provider's NCCL topology XML, to lay over the devices."
    return flag("--nccl-topology", type=PATH, help=about)(command)


def hardware(command: F) -> F:
    for add in (
        flag("--driver-root", type=PATH, default="/", help="Where NVIDIA's driver is installed."),
        flag("--dev-root", type=PATH, default="/dev", help="Where the host's /dev is."),
        flag("--sysfs-root", type=PATH, default="/sys", help="Where the host's /sys is."),
        flag("--topology", metavar="FILE|NAME", help="A described machine, in place of this one."),
    ):
        command = add(command)
    return command
