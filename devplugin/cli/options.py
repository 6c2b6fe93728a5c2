"""Flags that several commands share. Every flag also reads a `DEVPLUGIN_*` variable."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)


def flag(name: str, *aliases: str, **settings: Any) -> Callable[[F], F]:
    """Like `click.option`, but `--state-dir` also reads `DEVPLUGIN_STATE_DIR`."""
    variable = "DEVPLUGIN_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(
        name, *aliases, envvar=variable, show_envvar=True, show_default=True, **settings
    )


class GpuCount(click.Option):
    """For `--gpus`. In a pod that has GPUs, its variable holds their IDs, which are no count."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        return None if value and value[0].isalpha() else value


def address(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, int] | None:
    """Parses a flag's HOST:PORT."""
    if not text:
        return None
    host, colon, port = text.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise click.BadParameter(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9410 or :9410")
    return host.strip("[]"), int(port)


def _qualified(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, str] | None:
    if not text:
        return None
    if not (match := re.fullmatch(r"([-a-z0-9]+)/([-.a-z0-9]+)", text)):
        raise click.BadParameter(f"{text!r} is not NAMESPACE/NAME")
    return match[1], match[2]


def _together(*flags: Callable[[Any], Any]) -> Callable[[F], F]:
    """Makes one decorator of several flags. `--help` lists them in this order."""

    def add(command: F) -> F:
        for each in reversed(flags):
            command = each(command)
        return command

    return add


def _output(formats: list[str], about: str) -> Callable[[F], F]:
    choice = click.Choice(formats, case_sensitive=False)
    return flag("--output", "-o", type=choice, default="text", help=about)


output = _output(["text", "json"], "For people or programs.")
output_or_picture = _output(["text", "json", "svg"], "For people, programs or tickets.")
api = flag(
    "--api",
    type=click.Choice(["device-plugin", "dra"], case_sensitive=False),
    default="device-plugin",
    help="How pods get devices: `device-plugin` or `dra`.",
)
config = flag("--config", type=PATH, help="A YAML config, or a folder of named ones.")
config_map = flag(
    "--config-map",
    metavar="NAMESPACE/NAME",
    callback=_qualified,
    help="A ConfigMap of named configs, which `serve` watches.",
)
kubelet_dir = flag(
    "--kubelet-dir", type=PATH, default="/var/lib/kubelet", help="The kubelet's root folder."
)
proc_root = flag("--proc-root", type=PATH, default="/proc", help="Where /proc is.")
kubeconfig = flag(
    "--kubeconfig", type=PATH, help="In a pod, the service account is used without it."
)
rails = flag("--rails", metavar="N-N,...", default="", help="As `devplugin/rails` would name them.")
node_name = flag("--node-name", help="This node's name in the API server.")
state_dir = flag(
    "--state-dir", type=PATH, default="/var/lib/devplugin", help="For what must outlive a restart."
)
nccl_topology = flag(
    "--nccl-topology",
    type=PATH,
    help="A cloud provider's NCCL topology XML, to lay over the devices.",
)
hardware = _together(
    flag(
        "--topology",
        metavar="FILE|NAME",
        help="A machine in place of this one: a built-in name, the output of `nvidia-smi topo -m`, "
        "`lstopo --of xml` or `devplugin topo -o json`, or NCCL's XML.",
    ),
    flag("--sysfs-root", type=PATH, default="/sys", help="Where the host's /sys is."),
    flag("--dev-root", type=PATH, default="/dev", help="Where the host's /dev is."),
    flag("--driver-root", type=PATH, default="/", help="Where NVIDIA's driver is installed."),
)
logging = _together(
    flag(
        "--log-format",
        type=click.Choice(["text", "json"]),
        default="text",
        help="`text` or `json`.",
    ),
    flag(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"]),
        default="info",
        help="The least that is logged.",
    ),
)


def words(*values: str) -> list[str]:
    """Splits a flag's values at commas and spaces."""
    return " ".join(values).replace(",", " ").split()


def json_text(value: object) -> str:
    """What `-o json` prints for `value`."""
    return msgspec.json.format(msgspec.json.encode(value)).decode()
