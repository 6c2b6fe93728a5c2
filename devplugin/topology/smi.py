"""Reads a machine from the table that `nvidia-smi topo -m` prints, however it was pasted."""

import itertools
import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from devplugin.model import Distance, Gpu, InputError, Machine, Nic, Snapshot
from devplugin.model.machine import check_count, check_name, components, numa_domain

_GPU = re.compile(r"GPU([0-9]{1,4})")
_SPAN = r"[0-9]{1,8}(?:-[0-9]{1,8})?"
_LIST = re.compile(rf"{_SPAN}(?:,{_SPAN})*")
_UNKNOWN = ("N/A", "-1")
_MEMORY_NODES_A_GPU = 7  # at least: Grace reserves one for each possible MIG instance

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

_Pair = frozenset[str]


@dataclass(frozen=True, kw_only=True, slots=True)
class _Row:
    """One device's row of the table."""

    line: int
    label: str
    cells: tuple[str, ...]
    affinity: str
    """What follows the cells."""
    fused: bool

    def error(self, cause: str) -> InputError:
        return InputError(f"line {self.line}: row {self.label}: {cause}; {_CURE}")


@dataclass(frozen=True, kw_only=True, slots=True)
class _Table:
    """The pasted table, checked to be whole."""

    rows: tuple[_Row, ...]
    """Square and symmetric."""
    affinity_columns: tuple[str, ...]
    """Each one's first word: `CPU`, `NUMA`, `GPU`."""
    legend: dict[str, str]


def parse(text: str, source: str) -> Snapshot:
    """The machine that a paste describes. `source` names it in messages."""
    try:
        table = _read_table(text)
        machine = _machine(table)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    warnings = tuple(f"{source}: {warning}" for warning in _warnings(table))
    return Snapshot(machine=machine, described=True, warnings=warnings)


def _machine(table: _Table) -> Machine:
    gpus = {row.label: _gpu(row, table) for row in table.rows if _GPU.fullmatch(row.label)}
    ids = [table.legend.get(row.label, row.label) for row in table.rows]
    distances: dict[_Pair, Distance] = {}
    nvlinks: dict[_Pair, int] = {}
    for i, j in itertools.combinations(range(len(ids)), 2):
        pair, cell = _Pair((ids[i], ids[j])), table.rows[i].cells[j]
        if not cell.startswith("NV"):
            distances[pair] = Distance[cell]
        elif pair <= gpus.keys():
            nvlinks[pair] = int(cell[2:])
        else:
            raise table.rows[i].error(f"{cell} leads to {ids[j]}, but NVLink joins only GPUs")
    distances |= _hidden_distances(distances, {id: numa_domain(gpu) for id, gpu in gpus.items()})

    def nic(id: str) -> Nic:
        local = [gpu for gpu in gpus.values() if distances[_Pair((gpu.id, id))] <= Distance.NODE]
        near = {gpu.numa_node for gpu in local}
        return Nic(id=id, name=id, numa_node=near.pop() if len(near) == 1 else None)

    return Machine.build(
        gpus.values(),
        [nic(id) for id in ids if id not in gpus],
        distance=lambda a, b: distances[_Pair((a.id, b.id))],
        nvlinks=lambda a, b: nvlinks.get(_Pair((a.id, b.id)), 0),
    )


def _gpu(row: _Row, table: _Table) -> Gpu:
    columns, values = table.affinity_columns, _affinities(row, table)
    if len(values) < len(columns):
        # Spaces do not show which column is blank, and a GPU NUMA ID must not pass for the CPUs'
        # node. Only a leading list of CPUs cannot be mistaken.
        values = [value for value in values[:1] if not value.isdigit()]
    known = {c: value for c, value in zip(columns, values, strict=False) if value not in _UNKNOWN}
    return Gpu(
        id=row.label,
        name=row.label,
        index=int(row.label.removeprefix("GPU")),
        numa_node=_cpu_node(known.get("NUMA", "")),
        cpu_affinity=known.get("CPU"),
    )


def _affinities(row: _Row, table: _Table) -> list[str]:
    """The row's values under the affinity columns, with fused ones parted."""
    text = row.affinity.upper().replace("N/A", " N/A ").replace(", ", ",")
    values = re.sub("[\u2010-\u2015\u2212]", "-", text).split()
    for value in values:
        if value not in _UNKNOWN and not _LIST.fullmatch(value):
            raise row.error(f"the affinity {value[:20]!r} is neither N/A nor a list like 0-7,16")
    if len(values) > len(table.affinity_columns):
        raise row.error(
            f"it has {len(values)} affinity values, but the header has "
            f"{len(table.affinity_columns)} such columns"
        )
    if 0 < len(values) < len(table.affinity_columns):
        values[:1] = _part_cpus_from_node(values[0])
    return values


def _part_cpus_from_node(text: str) -> list[str]:
    """Splits `0-47,96-1430` into `0-47,96-143` and `0`: sibling ranges are equally long."""
    if found := re.fullmatch(r"([0-9]+)-([0-9]+),([0-9]+)-[0-9]+", text):
        first, last, sibling = map(int, found.groups())
        cpus = f"{first}-{last},{sibling}-{sibling + last - first}"
        if text.startswith(cpus) and text != cpus:
            return [cpus, text.removeprefix(cpus)]
    return [text]


def _cpu_node(nodes: str) -> int | None:
    """The one node with CPUs. In Grace's `0,5-11` the long run is GPU memory, which has none."""
    first, *rest = nodes.split(",")
    runs = [(int(span.split("-")[0]), int(span.split("-")[-1])) for span in rest]
    only_memory = all(end - start + 1 >= _MEMORY_NODES_A_GPU for start, end in runs)
    return int(first) if first.isdigit() and only_memory else None


def _warnings(table: _Table) -> Iterator[str]:
    fused, short, unnamed = [], [], []
    for row in table.rows:
        values = _affinities(row, table) if _GPU.fullmatch(row.label) else []
        if row.fused or len(values) > len(row.affinity.split()):
            fused.append(row.label)
        if len(values) < len(table.affinity_columns) and set(values[1:]) - set(_UNKNOWN):
            short.append(row.label)
        if re.fullmatch(r"NIC[0-9]+", row.label) and row.label not in table.legend:
            unnamed.append(row.label)
    if fused:
        yield f"cells had run together in {_some(fused)}, and were read apart."
    if short:
        yield f"an affinity column is blank in {_some(short)}, so the NUMA node is unknown."
    if unnamed:
        yield f"no NIC legend names {_some(unnamed)}, so the column labels serve as names."


def _some(labels: list[str]) -> str:
    more = f" and {len(labels) - 4} more" if len(labels) > 4 else ""
    return ", ".join(labels[:4]) + more


def _read_table(text: str) -> _Table:
    """Finds the table in a paste, and checks that it is whole."""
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
    return _Table(rows=tuple(rows), affinity_columns=affinity_columns, legend=legend)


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
    """Returns the header's device labels, and its affinity columns."""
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


def _row(line: _Line, label: str, labels: list[str]) -> _Row:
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
    row = _Row(line=number, label=label, cells=tuple(cells), affinity=rest, fused=fused)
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


def _check_symmetry(rows: list[_Row]) -> None:
    for (i, ours), (j, theirs) in itertools.combinations(enumerate(rows), 2):
        if ours.cells[j] != theirs.cells[i]:
            raise ours.error(
                f"its link to {theirs.label} is {ours.cells[j]}, but row {theirs.label} "
                f"(line {theirs.line}) says {theirs.cells[i]}"
            )


def _legend(lines: list[_Line], labels: list[str]) -> dict[str, str]:
    """The NICs' real names by their labels, from the `NIC0: mlx5_0` lines below the table."""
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


def _hidden_distances(
    visible: Mapping[_Pair, Distance], domains: Mapping[str, Hashable]
) -> dict[_Pair, Distance]:
    """The PCIe distance of each pair of GPUs that the table hides behind `NV#`.

    On a tree, two devices are no farther apart than the longest hop of any path between them. A
    hidden distance is the least such bound: the matrix proves it, and nothing nearer is claimed.
    Taking every hidden distance from one nested family of groups keeps the machine a tree whenever
    its visible cells are one, which the exact search depends on.

    `domains` has the NUMA domain of every GPU.
    """
    # NIC-to-NIC cells prove nothing more, and VFs and bonds make them unreliable.
    cells = {pair: cell for pair, cell in visible.items() if any(end in domains for end in pair)}
    devices = sorted(set(domains).union(*cells))
    hidden = {_Pair(pair) for pair in itertools.combinations(domains, 2)} - cells.keys()
    found = dict.fromkeys(hidden, Distance.SYS)
    for level in Distance.NODE, Distance.PHB, Distance.PXB, Distance.PIX:
        groups = _within(level, devices, cells)
        if level is Distance.NODE:
            groups = _joined_by_domain(groups, cells, domains)
        group_of = {device: group for group in groups for device in group}
        found |= {pair: level for pair in hidden if pair <= group_of[min(pair)]}
    return found


def _within(
    level: Distance, devices: list[str], cells: Mapping[_Pair, Distance]
) -> list[frozenset[str]]:
    return components(devices, lambda a, b: cells.get(_Pair((a, b)), Distance.SYS) <= level)


def _joined_by_domain(
    groups: list[frozenset[str]], cells: Mapping[_Pair, Distance], domains: Mapping[str, Hashable]
) -> list[frozenset[str]]:
    """Joins the groups of one NUMA domain, unless a cell between them (a SYS) forbids it."""

    def joinable(ours: frozenset[str], theirs: frozenset[str]) -> bool:
        alike = {domains[gpu] for gpu in ours | theirs if gpu in domains}
        return len(alike) == 1 and not any(_Pair((a, b)) in cells for a in ours for b in theirs)

    joined: list[frozenset[str]] = []
    for group in groups:
        for at, other in enumerate(joined):
            if joinable(group, other):
                joined[at] |= group
                break
        else:
            joined.append(group)
    return joined
