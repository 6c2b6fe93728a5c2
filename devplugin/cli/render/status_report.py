"""What `devplugin status` prints: resources, devices and the latest decisions."""

from collections.abc import Iterator
from datetime import UTC, datetime

from rich.console import Console
from rich.table import Table
from rich.text import Text

from devplugin.cli.render import hanging, health_word
from devplugin.cli.render.explanation import in_brief
from devplugin.daemon.protocol import DeviceStatus, PluginStatus
from devplugin.model.errors import printable
from devplugin.resources import Mode

_DECISIONS_SHOWN = 10


def show(status: PluginStatus) -> None:
    console = Console(highlight=False)
    for line in _summary(status, console.width):
        console.print(line)
    table = Table("DEVICE", "HEALTH", "HELD BY", box=None, pad_edge=False)
    table.columns[2].overflow = "fold"
    for device in status.devices:
        held = ", ".join(device.holders) or "-"
        table.add_row(Text(printable(device.name)), _health(device), Text(printable(held)))
    console.print("", table, sep="\n")
    for section in _reasons, _decisions, _shadow:
        for line in section(status, console.width):
            console.print(line)


def _summary(status: PluginStatus, width: int) -> Iterator[Text]:
    if status.not_ready:
        yield Text(f"Not ready: {status.not_ready}", "red")
    else:
        yield Text(
            "Ready" if status.shadow is None else "Shadowing: nothing is registered", "green"
        )
    for r in status.resources:
        counts = f"{r.free} free, {r.healthy - r.free} held, {r.total - r.healthy} unhealthy"
        mode = "" if r.mode is Mode.EXCLUSIVE else f"; {r.mode}"
        mode += ", by MPS" if r.mps else ""
        strategy = f"; strategy {r.strategy}" if r.strategy else ""
        yield from hanging(f"{r.name}: ", counts + mode + strategy, width)
    if status.nvml:
        yield Text(f"NVML: {status.nvml}")
    if status.nri:
        yield from hanging("NRI: ", status.nri.runtime or "not connected", width)
    yield from hanging("Config: ", status.config_source, width)
    if status.config_error:
        yield from hanging("Config refused: ", status.config_error, width)
    for warning in status.warnings:
        yield from hanging("Warning: ", warning, width)


def _health(device: DeviceStatus) -> Text:
    if device.left_out:
        return Text("not offered", "dim")
    if device.condition is None:
        return Text("healthy", "green")
    word = health_word(device.healthy, device.condition.reason)
    return Text(word, "yellow" if device.healthy else "red")


def _reasons(status: PluginStatus, width: int) -> Iterator[Text]:
    reasons = {}
    for device in status.devices:
        if device.left_out:
            reasons[device.name] = device.left_out
        elif condition := device.condition:
            reasons[device.name] = f"{condition.detail} (since {_when(condition.since)})"
    if reasons:
        yield Text()
    for name, reason in reasons.items():
        yield from hanging(f"{name}: ", reason, width)


def _decisions(status: PluginStatus, width: int) -> Iterator[Text]:
    if status.decisions:
        yield Text("\nDecisions", "bold")
    holders = {pod for device in status.devices for pod in device.holders}
    of_holders = [each for each in status.decisions[:-_DECISIONS_SHOWN] if each.pod in holders]
    for decision in of_holders + status.decisions[-_DECISIONS_SHOWN:]:
        who = "/".join(filter(None, (decision.pod or "an unknown pod", decision.container)))
        yield from hanging(f"{_when(decision.time or 0)} ", who, width)
        for lead, text in in_brief(decision):
            yield from hanging(f"  {lead}", text, width)


def _shadow(status: PluginStatus, width: int) -> Iterator[Text]:
    if not (running := status.shadow):
        return
    worse = sum(bool(each.shortfall) for each in running)
    yield Text("\nRunning containers", "bold")
    yield Text(f"{worse} of {len(running)} are placed worse than we would place them")
    for label, field in (
        ("GPUDirect pairs", "gpudirect_pairs"),
        ("NICs on a GPU's switch", "near_nics"),
    ):
        has = sum(getattr(each.quality, field) for each in running)
        ours = sum(getattr(each.would_get, field) for each in running)
        yield Text(f"{label}: {has}, against our {ours}")
    for each in running:
        yield from hanging("", f"{each.pod}/{each.container}", width)
        for lead, names in ("has", each.devices), ("we would choose", each.would_choose):
            yield from hanging(
                f"  {lead}: ", " ".join(n for ns in names.values() for n in ns), width
            )
        yield from hanging("  loses: ", "; ".join(each.shortfall), width)


def _when(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%SZ")
