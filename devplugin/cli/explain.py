"""`devplugin explain`: what a request would get, and why."""

import time
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from devplugin.cli import options
from devplugin.cli.inputs import find_devices, load_config, load_snapshot
from devplugin.cli.options import flag, json_text
from devplugin.config import loads
from devplugin.daemon.protocol import GetState, LiveState, send
from devplugin.health import Tracker
from devplugin.model import Grants, InputError, Machine
from devplugin.model.errors import unknown
from devplugin.node.allocations import Allocations
from devplugin.node.conflicts import withheld
from devplugin.placement import Assessor, decide
from devplugin.placement.companions import all_devices
from devplugin.placement.explanation import explain, rivals
from devplugin.placement.rails import lacking_rails, parse_rails
from devplugin.placement.request import first_request, free_ids
from devplugin.resources import build_resources
from devplugin.strategy.registry import Strategies

_COUNT = click.IntRange(min=0)
_WITH_PLUGIN = "With the holders and the health that the running plugin knows of."
_WITHOUT_PLUGIN = "Assuming an idle node, but for --busy: no running plugin's holders are used."


@click.command("explain")
@flag(
    "--gpus",
    cls=options.GpuCount,
    type=_COUNT,
    default=0,
    help="How many GPUs the container asks for.",
)
@flag("--nics", type=_COUNT, default=0, help="How many NICs.")
@flag("--limit", metavar="RESOURCE=N", multiple=True, help="The same, for any resource.")
@flag(
    "--busy",
    metavar="DEVICE,...",
    multiple=True,
    help="Held by other pods: names, IDs or addresses.",
)
@flag("--strategy", help="As the pod's annotation would name it.")
@options.rails
@flag("--idle", is_flag=True, help="Ignore the running plugin's holders, health and config.")
@options.config
@options.state_dir
@options.hardware
@options.nccl_topology
@options.output_or_picture
def command(
    gpus: int,
    nics: int,
    limit: Sequence[str],
    busy: Sequence[str],
    strategy: str | None,
    rails: str,
    idle: bool,
    config: Path | None,
    state_dir: Path,
    topology: str | None,
    sysfs_root: Path,
    dev_root: Path,
    driver_root: Path,
    nccl_topology: Path | None,
    output: str,
) -> None:
    """Show what a request would get: each stage's work, the winner and the runner-up.

    Where the plugin runs, it starts from the pods, faults and cordons that the plugin knows of.
    """
    parse_rails(rails, "--rails")
    settings = load_config(config)
    snapshot = load_snapshot(topology, sysfs_root, dev_root, driver_root, nccl_topology)
    live = None if idle else _live_state(state_dir, snapshot.machine)
    if live and (config is None or config.is_dir()):  # the Node's label may pick another
        settings = loads(live.config, "the plugin's config", Strategies)
    strategies = Strategies(settings)
    if strategy is not None and strategy not in strategies:
        raise InputError(f"--strategy: {unknown('strategy', strategy, strategies)}")
    conditions = Tracker(None, "").assess(snapshot, settings.health, None, time.time())
    resources = build_resources(
        snapshot, settings, {**conditions, **(live.conditions if live else {})}
    )
    if lacking := lacking_rails(resources, rails):
        raise InputError(f"--rails: {lacking}")
    allocations = Allocations(records=live.allocations if live else frozenset())
    held = find_devices(resources.machine, busy, "--busy") | withheld(allocations, resources).keys()
    free = {r: ids - allocations.held_ids(r) for r, ids in free_ids(resources, held).items()}
    counts = {
        next(iter(resources.gpu_resources), settings.gpus.resource): gpus,
        next(iter(resources.nic_resources), settings.nics.resource): nics,
    }
    slots = {
        resource: frozenset(pool.entries) - allocations.held_ids(resource)
        for resource, pool in resources.pools.items()
    }
    wants = _wants(counts, limit, {**free, **slots})
    if wants.keys() <= slots.keys():
        raise InputError("a pool leaves nothing to choose; ask for GPUs as well")

    decision = decide(first_request(wants, free, strategy, rails=rails), resources, strategies)
    for resource, ids in decision.plan.items():
        if why := resources.placeable[resource].refusal(ids):
            raise InputError(f"the node would refuse this pod: {why}")
    holds = {resource: frozenset(ids) for resource, ids in decision.plan.items()}
    outcome = Assessor(resources, strategies).outcome(decision.request.container, holds, [decision])
    if output == "svg":
        from devplugin.cli.render.picture import picture

        won, title = all_devices(resources, outcome.container, holds), Path(topology or "").name
        click.echo(
            picture(
                resources.machine,
                highlight=won,
                busy=held | allocations.by_device(resources.machine).keys(),
                left_out=resources.left_out,
                warnings=resources.warnings,
                title=title,
            )
        )
    elif output == "json":
        record = msgspec.to_builtins(explain(outcome, rivals(outcome)))
        click.echo(json_text(record | {"live": live is not None}))
    else:
        from devplugin.cli.render import explanation

        click.echo(_WITH_PLUGIN if live else _WITHOUT_PLUGIN)
        explanation.show(explain(outcome, rivals(outcome)), resources.warnings)


def _live_state(state_dir: Path, machine: Machine) -> LiveState | None:
    """What the running plugin knows, if one answers, and serves this machine."""
    try:
        state = send(state_dir, GetState()).state
    except InputError:
        return None
    # It also lists the devices that have gone.
    return state if state and machine.devices.keys() <= state.device_ids else None


def _wants(counts: dict[str, int], limits: Sequence[str], free: Grants) -> dict[str, int]:
    """Adds the `--limit` flags to `counts`, and checks that so much is free."""
    for limit in limits:
        resource, _, digits = limit.partition("=")
        if not digits.isdecimal() or len(digits) > 9:
            raise InputError(f"--limit: {limit!r} is not RESOURCE=N")
        if counts.get(resource):
            raise InputError(f"--limit: {resource} is asked for twice; keep one")
        counts[resource] = int(digits)
    wants = {resource: count for resource, count in counts.items() if count}
    if not wants:
        raise InputError("nothing is asked for; give --gpus, --nics or --limit")
    for resource, count in wants.items():
        if resource not in free:
            raise InputError(
                f"this machine offers no {resource!r}, only: {', '.join(free) or 'none'}"
            )
        if count > len(free[resource]):
            raise InputError(f"{count} of {resource} wanted, but only {len(free[resource])} free")
    return wants
