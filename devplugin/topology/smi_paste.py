"""Finds the table in a paste of `nvidia-smi topo -m`, and checks that it is whole."""

import itertools
import re
from dataclasses import dataclass

from devplugin.model import InputError
from devplugin.topology.limits import check_count, check_name

_CURE = "save it afresh with `nvidia-smi topo -m > FILE`"
# The escape byte may be whole, spelled out, replaced or lost.
_ANSI = re.compile(r"(?:[\x1b\ufffd␛←?]|\^\[|\\(?:e|033|x1[bB]|u001[bB]))?\[[0-9;]{0,16}[mMK]")
_INVISIBLE = re.compile("[\u200b-\u200f\u2060\ufeff\x1a]")
# What chats, Markdown and comments put around the text.
_DECORATION = re.compile(r"^[\s>#/]+|[|`*\"'“”]")
_LINK = r"X|NV[1-9][0-9]{0,2}|PIX|PXB|PHB|NODE|SYS|SOC"
_CELL = re.compile(rf"( ?)({_LINK})", re.IGNORECASE)
_FIRST_ROW = re.compile(r"(GPU[0-9]{1,4}) X(?: |$|NV|P|NODE|S)", re.IGNORECASE)
_COLUMN = re.compile(r"(?:GPU|NIC)[0-9]+(?=GPU|NIC)|\S+", re.IGNORECASE)
_AFFINITY_COLUMN = re.compile(r"CPU ?Affinity|NUMA ?Affinity|GPU ?NUMA ?ID", re.IGNORECASE)
_LEGEND = re.compile(r"(NIC[0-9]+) ?: ?(.+)", re.IGNORECASE)

_Line = tuple[int, str]


@dataclass(frozen=True, kw_only=True, slots=True)
class Row:
    line: int
    label: str
    cells: tuple[str, ...]
    affinity: str
    """What follows the cells."""
    fused: bool

    def error(self, cause: str) -> InputError:
        return InputError(f"line {self.line}: row {self.label}: {cause}; {_CURE}")


@dataclass(frozen=True, kw_only=True, slots=True)
class Table:
    rows: tuple[Row, ...]
    """Square and symmetric."""
    affinity_columns: tuple[str, ...]
    """Each one's first word: `CPU`, `NUMA`, `GPU`."""
    legend: dict[str, str]


def read(text: str) -> Table:
    lines = _clean(text)
    starts = [at for at, (_, line) in enumerate(lines) if _FIRST_ROW.match(line)]
    if not starts:
        raise InputError(
            "found neither a matrix with a row that starts `GPU0 X`, nor JSON or XML; give the "
            "output of `nvidia-smi topo -m` or of `devplugin topo -o json`, or NCCL's topology XML"
        )
    if len(starts) > 1:
        raise InputError(
            f"line {lines[starts[1]][0]}: a second matrix starts, or a row is repeated; "
            "keep one machine in a file"
        )
    start = starts[0]
    labels, affinity_columns = _header(lines[start - 1][1] if start else "", lines[start])
    rows = []
    for at, label in enumerate(labels, start):
        if at == len(lines):
            raise InputError(f"line {lines[-1][0]}: the text ends before row {label}; {_CURE}")
        rows.append(_row(lines[at], label, labels))
    _check_symmetry(rows)
    legend = _legend(lines[start + len(rows) :], labels)
    return Table(rows=tuple(rows), affinity_columns=affinity_columns, legend=legend)


def _clean(text: str) -> list[_Line]:
    """The lines that say something, numbered, with single spaces between their words."""
    text = _INVISIBLE.sub("", _ANSI.sub(" ", text)).replace("&nbsp;", " ").replace("\\_", "_")
    lines = (" ".join(_DECORATION.sub(" ", line).split()) for line in re.split(r"\r\n?|\n", text))
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip("-=:+ ")]


def _label(word: str) -> str:
    if re.fullmatch(r"(GPU|NIC)[0-9]+", word, re.IGNORECASE):
        return word.upper()
    return word.lower() if re.match(r"mlx[0-9]_", word, re.IGNORECASE) else word


def _header(line: str, first_row: _Line) -> tuple[list[str], tuple[str, ...]]:
    number, first = first_row[0], first_row[1].split()[0].upper()
    # A prompt or a title may share the header's line.
    found = re.match(rf".*({first}(?![0-9]).*)", line, re.IGNORECASE)
    if not found:
        raise InputError(f"line {number}: row {first} has no header above it; {_CURE}")
    labels = [_label(word) for word in _COLUMN.findall(_AFFINITY_COLUMN.split(found[1])[0])]
    check_count(labels)
    for label in labels:
        check_name(label, f"the header above line {number}")
        if labels.count(label) > 1:
            raise InputError(f"the header above line {number} has {label} twice; {_CURE}")
    titles = _AFFINITY_COLUMN.findall(found[1].upper())
    return labels, tuple("NUMA" if title[0] == "N" else title[:3] for title in titles)


def _row(line: _Line, label: str, labels: list[str]) -> Row:
    number, text = line
    first = text.split()[0]
    if _label(first) != label:
        raise InputError(
            f"line {number}: by the header, row {label} comes next, not {first[:20]!r}; {_CURE}"
        )
    cells, at, fused = [], len(first), False
    while cell := _CELL.match(text, at):
        cells.append(cell[2].upper().replace("SOC", "SYS"))
        at, fused = cell.end(), fused or not cell[1]
    rest = text[at:].strip()
    row = Row(line=number, label=label, cells=tuple(cells), affinity=rest, fused=fused)
    if len(cells) < len(labels) and re.match(r"(?!N/A)[^0-9]", rest, re.IGNORECASE):
        raise row.error(
            f"{rest.split()[0][:20]!r} in column {labels[len(cells)]} is none of "
            "X, NV#, PIX, PXB, PHB, NODE and SYS"
        )
    if len(cells) != len(labels):
        raise row.error(f"it has {len(cells)} links, but the header has {len(labels)} devices")
    if cells.count("X") != 1 or cells[labels.index(label)] != "X":
        raise row.error(f"X must be in column {label} and in no other")
    return row


def _check_symmetry(rows: list[Row]) -> None:
    for (i, ours), (j, theirs) in itertools.combinations(enumerate(rows), 2):
        if ours.cells[j] != theirs.cells[i]:
            raise ours.error(
                f"its link to {theirs.label} is {ours.cells[j]}, but row {theirs.label} "
                f"(line {theirs.line}) says {theirs.cells[i]}"
            )


def _legend(lines: list[_Line], labels: list[str]) -> dict[str, str]:
    names = {label: label for label in labels}
    legend: dict[str, str] = {}
    for number, line in lines:
        if re.match(rf"\S+ (?:{_LINK}) (?:{_LINK})\b", line, re.IGNORECASE):
            raise InputError(f"line {number}: a row that the header has no column for; {_CURE}")
        if not (entry := _LEGEND.fullmatch(line)) or (label := entry[1].upper()) not in names:
            continue
        name = _label(entry[2])
        check_name(name, f"line {number}")
        if legend.get(label) == name:
            continue
        if label in legend or (name != label and name in names.values()):
            twice = label if label in legend else name
            raise InputError(f"line {number}: the NIC legend has {twice} twice; {_CURE}")
        legend[label] = names[label] = name
    return legend
