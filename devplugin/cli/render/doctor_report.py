"""`doctor` for people: what is wrong comes last, where the eye lands."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from devplugin.cli.render import counted, hanging
from devplugin.tools.doctor.report import CheckFinding, CheckStatus, DoctorReport, PortReport

_MARKS = {
    CheckStatus.PASS: ("ok", "green"),
    CheckStatus.SKIPPED: ("skip", "dim"),
    CheckStatus.WARN: ("WARN", "yellow"),
    CheckStatus.FAIL: ("FAIL", "bold red"),
}
_LAYERS = {"infiniband": "InfiniBand", "ethernet": "Ethernet", None: "unknown link layer"}
_INDENT = " " * 6


def show(report: DoctorReport, verbose: bool) -> None:
    console = Console(highlight=False)
    for line in _lines(report, verbose, console.width if console.is_terminal else 100):
        console.print(line, soft_wrap=True)


def _lines(report: DoctorReport, verbose: bool, width: int) -> Iterator[Text]:
    gpus = ", ".join(f"{count} x {product}" for product, count in Counter(report.gpus).items())
    yield from hanging("GPUs  ", gpus or "none found", width)
    for number, line in enumerate(_ports(report.ports) or ["none found"]):
        yield from hanging(_INDENT if number else "RDMA  ", line, width)
    yield Text()

    found = [(result.id, finding) for result in report.checks for finding in result.findings]
    skipped: dict[str, list[str]] = {}
    for check, finding in found:
        if finding.status is CheckStatus.SKIPPED and (finding.applies or verbose):
            skipped.setdefault(finding.seen, []).append(check)
        elif finding.status is CheckStatus.PASS and verbose:
            yield from _entry(check, finding, width)
        elif finding.status is CheckStatus.PASS and finding.cure:
            yield from hanging("tip   ", finding.cure, width)
    for reason, checks in skipped.items():
        names = ", ".join(checks) if verbose or len(checks) < 3 else counted(len(checks), "check")
        yield from _entry(names, CheckFinding(CheckStatus.SKIPPED, reason), width)
    for status in CheckStatus.WARN, CheckStatus.FAIL:
        for check, finding in found:
            if finding.status is status:
                yield from _entry(check, finding, width)

    counts = Counter(result.status for result in report.checks)
    yield Text(
        f"\n{counts[CheckStatus.FAIL]} failed, {counts[CheckStatus.WARN]} warned, "
        f"{counts[CheckStatus.PASS]} passed, {counts[CheckStatus.SKIPPED]} skipped"
    )


def _ports(ports: list[PortReport]) -> list[str]:
    alike: dict[str, list[str]] = {}
    per_nic = Counter(port.nic for port in ports)
    for port in ports:
        # The rate of a port that is down means nothing.
        rate = f", {port.rate_gbps:g} Gb/s" if port.state == "ACTIVE" else ""
        state = f"{port.state} ({port.physical_state}){rate}, {_LAYERS[port.link_layer]}"
        name = f"{port.nic}:{port.port}" if per_nic[port.nic] > 1 else port.nic
        alike.setdefault(state + ("" if port.offered else ", not offered"), []).append(name)
    return [f"{state}: {' '.join(names)}" for state, names in alike.items()]


def _entry(check: str, finding: CheckFinding, width: int) -> Iterator[Text]:
    mark, style = _MARKS[finding.status]
    subjects = f" ({', '.join(finding.subjects)})" if finding.subjects else ""
    first, *rest = hanging(mark.ljust(len(_INDENT)), f"{check}{subjects}: {finding.seen}", width)
    first.stylize(style, 0, len(mark))
    yield from (first, *rest)
    if finding.cure:
        yield from hanging(f"{_INDENT}-> ", finding.cure, width)
