"""`devplugin explain`: what a request would get, and why."""

import time
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from devplugin.cli import options
from devplugin.cli.inputs import load_config, load_snapshot
from devplugin.cli.options import flag
from devplugin.health import Tracker
from devplugin.model import Grants, InputError, Machine
from devplugin.model.errors import unknown
from devplugin.offers import offer
from devplugin.planner import Assessor, decide, what_if
from devplugin.planner.explanation import explain
from devplugin.planner.runner_up import rivals
from devplugin.strategy.registry import Strategies

_COUNT = click.IntRange(min=0)


@click.command("explain")
@flag("--gpus", type=_COUNT, default=0, help="How many GPUs the container asks for.")
@flag("--nics", type=_COUNT, default=0, help="How many NICs.")
@flag("--limit", metavar="RESOURCE=N", multiple=True, help="The same, for any resource.")
@flag(
    "--busy",
    metavar="DEVICE,...",
    multiple=True,
    help="Held by other pods: names, IDs or addresses.",
)
@flag("--strategy", help="As the pod's annotation would name it.")
@options.config
@options.hardware
@flag(
    "--output",
    "-o",
    type=click.Choice(["text", "json", "svg"], case_sensitive=False),
    default="text",
    help="For people, programs or tickets.",
)
def command(
    gpus: int,
    nics: int,
    limit: Sequence[str],
    busy: Sequence[str],
    strategy: str | None,
    config: Path | None,
    topology: str | None,
    sysfs_root: Path,
    dev_root: Path,
    driver_root: Path,
    output: str,
) -> None:
    """Show what a request would get: each stage's work, the winner and the runner-up."""
    settings = load_config(config)
    strategies = Strategies(settings)
    if strategy is not None and strategy not in strategies:
        raise InputError(f"--strategy: {unknown('strategy', strategy, strategies)}")
    snapshot = load_snapshot(topology, sysfs_root, dev_root, driver_root)
    conditions = Tracker(None, "").assess(snapshot, settings.health, None, time.time())
    offers = offer(snapshot, settings, conditions)
    held = _devices(offers.machine, busy)
    free = what_if.free_ids(offers, held)
    wants = _wants({settings.gpus.resource: gpus, settings.nics.resource: nics}, limit, free)

    decision = decide(what_if.question(wants, free, strategy), offers, strategies)
    holds = {resource: frozenset(ids) for resource, ids in decision.plan.items()}
    outcome = Assessor(offers, strategies).outcome(decision.question.subject, holds, [decision])
    if output == "svg":
        from devplugin.cli.render.picture import picture

        won = offers.devices(holds)
        click.echo(picture(offers.machine, highlight=won, busy=held, left_out=offers.left_out))
    elif output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(explain(outcome, rivals(outcome)))))
    else:
        from devplugin.cli.render import explanation

        explanation.show(explain(outcome, rivals(outcome)), offers.warnings)


def _devices(machine: Machine, lists: Sequence[str]) -> set[str]:
    found = set()
    for reference in " ".join(lists).replace(",", " ").split():
        if (device := machine.find(reference)) is None:
            names = (device.name for device in machine.devices.values())
            raise InputError(f"--busy: {unknown('device', reference, names)}")
        found.add(device.id)
    return found


def _wants(counts: dict[str, int], limits: Sequence[str], free: Grants) -> dict[str, int]:
    for limit in limits:
        resource, _, digits = limit.partition("=")
        if not digits.isdecimal() or len(digits) > 9:
            raise InputError(f"--limit: {limit!r} is not RESOURCE=N")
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
