"""Finds the table of `nvidia-smi topo -m` in a paste or a log, and checks that it is sound.

Two rules cover the ways in which it travels. A line is read from its label on, so it does not
matter what a logger, a prompt or a quotation has put in front. And a line counts for what it says,
not for where it stands, so other lines may come between the rows, and rows may be repeated.
"""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec import Struct

from devplugin.model import InputError
from devplugin.model.machine import MAX_DEVICES, MAX_NAME, check_count, check_name

GPU = re.compile(r"GPU[0-9]{1,4}")

_CURE = "save it afresh with `nvidia-smi topo -m > FILE`"
# The escape byte may be whole, spelled out, replaced or lost.
_ANSI = r"(?:[\x1b\ufffd␛←?]|\^\[|#033|\\(?:e|033|x1[bB]|u001[bB]))?\[[0-9;]{0,16}[mMK]"
# Colours, white space that is spelled out, and what chats and Markdown put around words.
_BLANK = re.compile(rf"{_ANSI}|&nbsp;|#011|\\t|[|`*\"'“”]")
_INVISIBLE = re.compile("[\u200b-\u200f\u2060\ufeff\x1a]")

_LINK = r"(?:X|NV[1-9][0-9]{0,2}|PIX|PXB|PHB|NODE|SYS|SOC)"
_CELL = re.compile(rf"( ?)({_LINK})", re.IGNORECASE)
_CELLS = re.compile(rf"(?<= ){_LINK}(?: ?{_LINK})+", re.IGNORECASE)
_KEY = re.compile(r" = (?:Self|Connection)", re.IGNORECASE)  # what the cells stand for
_FIRST_ROW = re.compile(rf"\b({GPU.pattern}) X(?: |$|{_LINK})", re.IGNORECASE)
_NUMBERED = re.compile(r"(?:GPU|NIC)[0-9]{1,4}", re.IGNORECASE)
_MELLANOX = re.compile(r"mlx[0-9]_(?:bond_)?[0-9]*", re.IGNORECASE)
_AFFINITY_COLUMN = re.compile(r"CPU ?Affinity|NUMA ?Affinity|GPU ?NUMA ?ID", re.IGNORECASE)
_LEGEND = re.compile(r"\b(NIC[0-9]{1,4}) ?: ?(.*)", re.IGNORECASE)
_NICS_FOUND = re.compile(r"\b([0-9]{1,6}) NICs found in the topology", re.IGNORECASE)


class _Line(NamedTuple):
    number: int
    text: str


class Header(Struct, frozen=True, kw_only=True):
    """The table's column titles."""

    text: str
    labels: tuple[str, ...]
    affinity_columns: tuple[str, ...]
    """Each one's first word: `CPU`, `NUMA`, `GPU`."""
    fused: bool


class Row(Struct, frozen=True, kw_only=True):
    """One device's row of the table."""

    line: int
    label: str
    cells: tuple[str, ...]
    affinity: str
    """What follows the cells."""
    fused: bool

    @property
    def text(self) -> str:
        """What it says, whatever the spacing and the letter case."""
        return "".join((self.label, *self.cells, *self.affinity.split())).upper()

    def error(self, cause: str) -> InputError:
        return InputError(f"line {self.line}: row {self.label}: {cause}; {_CURE}")


class Table(Struct, frozen=True, kw_only=True):
    """The pasted table, checked to be sound."""

    header: Header
    rows: tuple[Row, ...]
    """Whole, symmetric and in the header's order. Every GPU has one; a NIC may not."""
    legend: dict[str, str]
    """The NICs' real names, by their labels."""
    garbled: frozenset[str]
    """The labels with an entry in the legend that is no name."""
    nics_found: int
    """How many NICs the legend lists or nvidia-smi says it found. The matrix may have fewer."""


def read_table(text: str) -> Table:
    """Returns the one table in `text`, or refuses with the line and the cause."""
    lines = _clean(text)
    start = next((at for at, line in enumerate(lines) if _FIRST_ROW.search(line.text)), None)
    if start is None:
        raise InputError(
            "found neither a matrix with a row that starts `GPU0 X`, nor JSON or XML; give the "
            "output of `nvidia-smi topo -m`, `lstopo --of xml` or `devplugin topo -o json`, or "
            "NCCL's topology XML"
        )
    body = [line for line in lines[start:] if line == lines[start] or not _LEGEND.search(line.text)]
    header = _header(lines[:start], body)
    rows = _rows(body, header.labels)
    legend, garbled = _legend(lines[start:], header, rows)
    counts = [int(found[1]) for line in lines if (found := _NICS_FOUND.search(line.text))]
    nics = max([len(legend.keys() | garbled), *counts])
    return Table(header=header, rows=rows, legend=legend, garbled=garbled, nics_found=nics)


def _clean(text: str) -> list[_Line]:
    """The lines that may say something, with single spaces between their words."""
    text = _INVISIBLE.sub("", _BLANK.sub(" ", text)).replace("\\_", "_")
    lines = (" ".join(line.split()).rstrip(", ") for line in re.split(r"\r\n?|\n", text))
    return [
        _Line(number, line)
        for number, line in enumerate(lines, 1)
        if line.strip("-=:+> ") and not _KEY.search(line)
    ]


def _label(word: str) -> str:
    if _NUMBERED.fullmatch(word):
        return word.upper()
    return word.lower() if _MELLANOX.match(word) else word


def _bare(word: str) -> str:
    """The label in a word that a prefix has run into, such as `node1:GPU0`."""
    return _label(re.split(r"\W", word)[-1])


def _header(above: list[_Line], body: list[_Line]) -> Header:
    """Finds the header: the nearest line with an affinity column, or else the line just above."""
    number, first = body[0].number, _FIRST_ROW.findall(body[0].text)[0].upper()
    mentions = [re.match(rf".*({first}(?![0-9]).*)", line.text, re.IGNORECASE) for line in above]
    titled = [found for found in mentions if found and _AFFINITY_COLUMN.search(found[1])]
    if not (found := next(reversed(titled or mentions), None)):
        raise InputError(f"line {number}: row {first} has no header above it; {_CURE}")
    text = found[1]
    words = _AFFINITY_COLUMN.split(text)[0].split()
    check_count(words)
    labels = tuple(map(_label, _parted(words, body)))
    check_count(labels)
    for label in labels:
        check_name(label, f"the header above line {number}")
        if labels.count(label) > 1:
            raise InputError(f"the header above line {number} has {label} twice; {_CURE}")
    titles = _AFFINITY_COLUMN.findall(text.upper())
    columns = tuple("NUMA" if title[0] == "N" else title[:3] for title in titles)
    return Header(
        text=text, labels=labels, affinity_columns=columns, fused=len(labels) > len(words)
    )


def _parted(words: list[str], body: list[_Line]) -> list[str]:
    """Parts the header's words, if the first row has more cells. The rows show the labels."""
    if len(words) >= len(_CELL.findall(_longest_run(body[0].text)[1])):
        return words
    starts = (_longest_run(line.text)[0] for line in body[:MAX_DEVICES])
    known = {_bare(start[-1]) for start in starts if start}
    names = sorted((name for name in known if 1 < len(name) <= MAX_NAME), key=len, reverse=True)
    label = "|".join((*names, _NUMBERED.pattern, _MELLANOX.pattern))
    text = " ".join(words)[: MAX_DEVICES * (MAX_NAME + 1)]  # no sound header is longer
    return re.sub(rf"(?:{label})(?![0-9])", r" \g<0> ", text, flags=re.IGNORECASE).split()


def _longest_run(text: str) -> tuple[list[str], str]:
    """Returns the words before a line's longest run of cells, and the run; or nothing."""
    run = max(_CELLS.finditer(text), key=lambda run: len(run[0]), default=None)
    return (text[: run.start()].split(), run[0]) if run else ([], "")


def _rows(body: list[_Line], labels: tuple[str, ...]) -> tuple[Row, ...]:
    """Each label's row. What comes again must be the same, or a piece of it."""
    found: dict[str, Row] = {}
    for row in _all_rows(body, set(labels)):
        if (first := found.setdefault(row.label, row)) is row:
            _check_row(row, labels)
        elif row.cells and not first.text.startswith(row.text):
            raise InputError(
                f"line {row.line}: a second matrix starts, or row {row.label} is repeated, with "
                f"other cells than on line {first.line}; keep one machine in a file"
            )
    for label in labels:
        if GPU.fullmatch(label) and label not in found:
            raise InputError(f"line {body[0].number}: the matrix has no row {label}; {_CURE}")
    placed = [(at, found[label]) for at, label in enumerate(labels) if label in found]
    for (i, ours), (j, theirs) in itertools.combinations(placed, 2):
        if ours.cells[j] != theirs.cells[i]:
            raise ours.error(
                f"its link to {theirs.label} is {ours.cells[j]}, but row {theirs.label} "
                f"(line {theirs.line}) says {theirs.cells[i]}"
            )
    return tuple(row for _, row in placed)


def _all_rows(body: list[_Line], labels: Collection[str]) -> Iterator[Row]:
    """The lines that have a label and then cells. A mistyped cell may come between the two."""
    for number, text in body:
        if first := _FIRST_ROW.search(text):
            before, run = text[: first.end(1)].split(), "X"
        else:
            before, run = _longest_run(text)
        for at in reversed(range(len(before))):
            label = _label(before[at]) if _label(before[at]) in labels else _bare(before[at])
            if label in labels:
                yield _row(number, label, text.split(" ", at + 1)[-1])
                break
        else:
            is_numbered = before and _NUMBERED.fullmatch(_bare(before[-1]))
            if is_numbered or len(run.split()) >= max(len(labels), 3):
                raise InputError(f"line {number}: a row that the header has no column for; {_CURE}")


def _row(number: int, label: str, text: str) -> Row:
    text, cells, at, fused = f" {text}", [], 0, False
    while cell := _CELL.match(text, at):
        cells.append(cell[2].upper().replace("SOC", "SYS"))
        at, fused = cell.end(), fused or not cell[1]
    return Row(
        line=number, label=label, cells=tuple(cells), affinity=text[at:].strip(), fused=fused
    )


def _check_row(row: Row, labels: tuple[str, ...]) -> None:
    cells, rest = row.cells, row.affinity
    if len(cells) < len(labels) and re.match(r"(?!N/A)[^0-9]", rest, re.IGNORECASE):
        raise row.error(
            f"{rest.split()[0][:20]!r} in column {labels[len(cells)]} is none of "
            "X, NV#, PIX, PXB, PHB, NODE and SYS"
        )
    if len(cells) != len(labels):
        raise row.error(f"it has {len(cells)} links, but the header has {len(labels)} devices")
    if cells.count("X") != 1 or cells[labels.index(row.label)] != "X":
        raise row.error(f"X must be in column {row.label} and in no other")


def _legend(
    lines: list[_Line], header: Header, rows: tuple[Row, ...]
) -> tuple[dict[str, str], frozenset[str]]:
    """Reads the lines like `NIC0: mlx5_0`. Returns the names, and the labels of garbled entries.

    On machines with many NICs, nvidia-smi prints pieces of the table in place of some names.
    """
    words = {header.text, *(word for row in rows for word in (*row.cells, row.affinity))}
    table_text = " ".join(words).upper()
    legend: dict[str, str] = {}
    garbled = set()
    for number, text in lines:
        if not (entry := _LEGEND.search(text)):
            continue
        label, name = entry[1].upper(), _label(entry[2])
        if " " in name or not name.isprintable() or name.upper() in table_text:
            garbled.add(label)
        elif legend.get(label) != name:
            check_name(name, f"line {number}")
            if label in legend or name in legend.values():
                twice = label if label in legend else name
                raise InputError(f"line {number}: the NIC legend has {twice} twice; {_CURE}")
            legend[label] = name
    return legend, frozenset(garbled)
