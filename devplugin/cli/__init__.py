"""The command line. Each subcommand is a module with a `command`, imported only when it runs."""

import gc
import importlib
import os
from typing import Any

import click

from devplugin.model import InputError
from devplugin.model.errors import printable

# Read when gRPC is imported. Its notices would land among our log lines, in a format of their own.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

_COMMANDS = (
    *("serve", "demo", "topo", "explain", "status", "clear", "nvml", "config"),
    *("doctor", "probe", "scheduler", "nodes"),
)
_IN_CONTROL = "status", "clear", "nvml"  # these share `control.py`, each under its own name


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = ("control", cmd_name) if cmd_name in _IN_CONTROL else (cmd_name, "command")
        gc.disable()  # imports leave little garbage, and looking for it takes a tenth of their time
        try:
            command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        finally:
            gc.freeze()
            gc.enable()
        for each in (command, *getattr(command, "commands", {}).values()):
            each.short_help = (each.help or "").partition("\n\n")[0]  # click would cut it to fit
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise _BadInput(printable(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="devplugin")
def main() -> None:
    """Gives each pod the best set of GPUs and RDMA NICs that its node has free."""
