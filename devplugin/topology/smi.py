"""Reads a machine from the table that `nvidia-smi topo -m` prints, and infers what it leaves out.

`smi_table` finds the table in a paste.
"""

import itertools
import re
from collections.abc import Hashable, Iterator, Mapping

from devplugin.model import Distance, Gpu, Machine, Nic
from devplugin.model.machine import components, numa_domain
from devplugin.topology.smi_table import GPU, Row, Table, read_table

_SPAN = r"[0-9]{1,8}(?:-[0-9]{1,8})?"
_LIST = re.compile(rf"{_SPAN}(?:,{_SPAN})*")
_UNKNOWN = ("N/A", "-1")
_MEMORY_NODES_A_GPU = 7  # at least: Grace reserves one for each possible MIG instance

_Pair = frozenset[str]


def read(text: str) -> tuple[Machine, list[str]]:
    """Returns the machine that a paste describes, and warnings."""
    table = read_table(text)
    return _machine(table), list(_warnings(table))


def _machine(table: Table) -> Machine:
    gpus = {row.label: _gpu(row, table) for row in table.rows if GPU.fullmatch(row.label)}
    ids = {label: table.legend.get(label, label) for label in table.header.labels}
    distances: dict[_Pair, Distance] = {}
    nvlinks: dict[_Pair, int] = {}
    for row in table.rows:
        for other, cell in zip(ids.values(), row.cells, strict=True):
            pair = _Pair((ids[row.label], other))
            if cell in Distance.__members__:
                distances[pair] = Distance[cell]
            elif cell != "X":
                if not pair <= gpus.keys():
                    raise row.error(f"{cell} leads to {other}, but NVLink joins only GPUs")
                nvlinks[pair] = int(cell[2:])
    distances |= _hidden_distances(distances, {id: numa_domain(gpu) for id, gpu in gpus.items()})

    def nic(id: str) -> Nic:
        local = [gpu for gpu in gpus.values() if distances[_Pair((gpu.id, id))] <= Distance.NODE]
        near = {gpu.numa_node for gpu in local}
        return Nic(id=id, name=id, numa_node=near.pop() if len(near) == 1 else None)

    return Machine.build(
        gpus.values(),
        [nic(id) for id in ids.values() if id not in gpus],
        distance=lambda a, b: distances[_Pair((a.id, b.id))],
        nvlinks=lambda a, b: nvlinks.get(_Pair((a.id, b.id)), 0),
    )


def _gpu(row: Row, table: Table) -> Gpu:
    columns, values = table.header.affinity_columns, _affinities(row, table)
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


def _affinities(row: Row, table: Table) -> list[str]:
    """The row's values under the affinity columns, with fused ones parted."""
    text = row.affinity.upper().replace("N/A", " N/A ").replace(", ", ",")
    values = re.sub("[\u2010-\u2015\u2212]", "-", text).split()
    for value in values:
        if value not in _UNKNOWN and not _LIST.fullmatch(value):
            raise row.error(f"the affinity {value[:20]!r} is neither N/A nor a list like 0-7,16")
    if len(values) > len(table.header.affinity_columns):
        raise row.error(
            f"it has {len(values)} affinity values, but the header has "
            f"{len(table.header.affinity_columns)} such columns"
        )
    if 0 < len(values) < len(table.header.affinity_columns):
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


def _warnings(table: Table) -> Iterator[str]:
    labels, columns = table.header.labels, table.header.affinity_columns
    fused, short = ["the header"] if table.header.fused else [], []
    for row in table.rows:
        values = _affinities(row, table) if GPU.fullmatch(row.label) else []
        if row.fused or len(values) > len(row.affinity.split()):
            fused.append(row.label)
        if len(values) < len(columns) and set(values[1:]) - set(_UNKNOWN):
            short.append(row.label)
    if fused:
        yield f"cells had run together in {_some(fused)}, and were read apart."
    if short:
        yield f"an affinity column is blank in {_some(short)}, so the NUMA node is unknown."

    nics = [label for label in labels if not GPU.fullmatch(label)]
    if table.nics_found > len(nics):
        yield (
            f"{table.nics_found - len(nics)} of {table.nics_found} NICs are missing from the "
            "matrix; `devplugin topo -o json` on the machine saves them all."
        )
    with_row = {row.label for row in table.rows}
    if rowless := [nic for nic in nics if nic not in with_row]:
        yield f"there is no row for {_some(rowless)}, so distances between NICs are inferred."
    unnamed = [nic for nic in nics if re.fullmatch(r"NIC[0-9]+", nic) and nic not in table.legend]
    if garbled := [nic for nic in unnamed if nic in table.garbled]:
        yield f"the NIC legend is garbled at {_some(garbled)}, so the column labels serve as names."
    if unlisted := [nic for nic in unnamed if nic not in table.garbled]:
        yield f"no NIC legend names {_some(unlisted)}, so the column labels serve as names."


def _some(labels: list[str]) -> str:
    more = f" and {len(labels) - 4} more" if len(labels) > 4 else ""
    return ", ".join(labels[:4]) + more


def _hidden_distances(
    visible: Mapping[_Pair, Distance], domains: Mapping[str, Hashable]
) -> dict[_Pair, Distance]:
    """The PCIe distance of each pair that the table hides: behind `NV#`, or in a lost row.

    On a tree, two devices are no farther apart than the longest hop of any path between them. A
    hidden distance is the least such bound: the matrix proves it, and nothing nearer is claimed.
    Taking every hidden distance from one nested family of groups keeps the machine a tree whenever
    its visible cells are one, which the exact search depends on.

    `domains` has the NUMA domain of every GPU.
    """
    # NIC-to-NIC cells prove nothing more, and VFs and bonds make them unreliable.
    cells = {pair: cell for pair, cell in visible.items() if any(end in domains for end in pair)}
    devices = sorted(set(domains).union(*cells))
    hidden = {_Pair(pair) for pair in itertools.combinations(devices, 2)} - visible.keys()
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
