"""The sections of `devplugin probe`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from devplugin.cli.probe_figures import figures, gbps
from devplugin.cli.render import hanging
from devplugin.model.errors import printable
from devplugin.tools.probe.results import ProbeReport, ProbeResult, ProbeStatus, Test

_WORDS = {ProbeStatus.PASS: "ok", ProbeStatus.FAIL: "FAIL", ProbeStatus.SKIPPED: "skip"}
_STYLES = {ProbeStatus.PASS: "green", ProbeStatus.FAIL: "bold red", ProbeStatus.SKIPPED: "yellow"}
_MAX_NAMED = 8
_Cells = dict[tuple[str, str], ProbeResult]


def show(report: ProbeReport) -> None:
    console = Console()
    blocks = [
        Text("\n").join([Text(printable(title), "bold"), *lines] if title else lines)
        for title, section in _sections(report, console.width)
        if (lines := list(section))
    ]
    console.print(Text("\n\n").join(blocks), soft_wrap=True)


def _sections(report: ProbeReport, width: int) -> Iterator[tuple[str, Iterator[Text]]]:
    of = {test: [each for each in report.results if each.test is test] for test in Test}
    yield "RDMA writes in loopback", _list(of[Test.LOOPBACK])
    copies = {(e.subject[0], e.subject[1]): e for e in of[Test.NVLINK] if len(e.subject) == 2}
    gpus = list(dict.fromkeys(source for source, _ in copies))
    yield "Copies over NVLink in Gb/s, from row to column", _grid(gpus, gpus, copies)
    yield "RDMA writes from and to GPU memory", _list(of[Test.GPUDIRECT])
    between: dict[tuple[str, ...], _Cells] = {}
    for each in of[Test.RAIL]:
        between.setdefault(each.subject, {})[str(each.source), str(each.target)] = each
    tcp = {(str(each.source), str(each.target)): each for each in of[Test.TCP]}
    numbers = [str(number) for number in range(len(report.hosts))]
    yield "TCP, from row to column", _grid(report.hosts, numbers, tcp)
    for rail in filter(None, between):
        yield f"RDMA writes on {rail[0]} in Gb/s", _grid(report.hosts, numbers, between[rail])
    yield "Failed", _reasons(report.results, ProbeStatus.FAIL, width)
    yield "Skipped", _reasons(report.results, ProbeStatus.SKIPPED, width)
    yield "Notes", (line for note in report.notes for line in hanging("  - ", note, width))
    yield "", iter([_summary(report)])


def _list(results: Sequence[ProbeResult]) -> Iterator[Text]:
    width = max((len(printable(each.title)) for each in results), default=0)
    for each in results:
        rest = f"  {printable(each.title):{width}}  {printable(figures(each))}".rstrip()
        yield Text.assemble("  ", (f"{each.status:7}", _STYLES[each.status]), rest)


def _grid(names: Sequence[str], heads: Sequence[str], cells: _Cells) -> Iterator[Text]:
    if not cells:
        return
    labels = [printable(n if n == h else f"{h} {n}") for n, h in zip(names, heads, strict=True)]
    lead = max(map(len, labels))
    width = 2 + max(*map(len, heads), *(len(_cell(each)) for each in cells.values()))
    yield Text(" " * (lead + 2) + "".join(f"{printable(head):>{width}}" for head in heads))
    for source, label in zip(names, labels, strict=True):
        line = Text(f"  {label:{lead}}")
        for target in names:
            if each := cells.get((source, target)):
                line.append(f"{_cell(each):>{width}}", _STYLES[each.status])
            else:
                line.append(f"{'-':>{width}}")
        yield line


def _cell(result: ProbeResult) -> str:
    if result.gbps is not None:
        return "!" * (result.status is ProbeStatus.FAIL) + gbps(result.gbps)
    return _WORDS[result.status]


def _reasons(results: Sequence[ProbeResult], status: ProbeStatus, width: int) -> Iterator[Text]:
    alike: dict[tuple[Test, str, str], list[str]] = {}
    for each in results:
        if each.status is status:
            alike.setdefault((each.test, each.reason, each.cure), []).append(each.title)
    for (test, reason, cure), titles in alike.items():
        more = f" and {len(titles) - _MAX_NAMED} more" if len(titles) > _MAX_NAMED else ""
        subjects = f"{test} {', '.join(titles[:_MAX_NAMED])}{more}".rstrip()
        yield from hanging("  - ", f"{subjects}: {reason}", width)
        yield from hanging("    ", cure, width)


def _summary(report: ProbeReport) -> Text:
    count = Counter(each.status for each in report.results)
    passed, failed = count[ProbeStatus.PASS], count[ProbeStatus.FAIL]
    said = f"{passed} passed, {failed} failed, {count[ProbeStatus.SKIPPED]} skipped"
    if not passed and not failed:
        why = said if count else "no free NIC or NVLink suits these tests"
        said = f"Nothing was measured: {why}"
    return Text(said, _STYLES[ProbeStatus.PASS if report.passed else ProbeStatus.FAIL])
