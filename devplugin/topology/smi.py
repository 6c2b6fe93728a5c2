"""The machine that a table from `nvidia-smi topo -m` describes."""

import itertools
import re
from collections.abc import Iterator

from devplugin.model import Distance, Gpu, InputError, Machine, Nic, Snapshot
from devplugin.model.machine import numa_domain
from devplugin.topology import hidden_paths, smi_paste
from devplugin.topology.hidden_paths import Pair
from devplugin.topology.smi_paste import Row, Table

_GPU = re.compile(r"GPU([0-9]{1,4})")
_SPAN = r"[0-9]{1,8}(?:-[0-9]{1,8})?"
_LIST = re.compile(rf"{_SPAN}(?:,{_SPAN})*")
_UNKNOWN = ("N/A", "-1")
_MEMORY_NODES_A_GPU = 7  # at least: Grace reserves one for each possible MIG instance


def parse(text: str, source: str) -> Snapshot:
    try:
        table = smi_paste.read(text)
        machine = _machine(table)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    warnings = tuple(f"{source}: {warning}" for warning in _warnings(table))
    return Snapshot(machine=machine, described=True, warnings=warnings)


def _machine(table: Table) -> Machine:
    gpus = {row.label: _gpu(row, table) for row in table.rows if _GPU.fullmatch(row.label)}
    ids = [table.legend.get(row.label, row.label) for row in table.rows]
    distances: dict[Pair, Distance] = {}
    nvlinks: dict[Pair, int] = {}
    for i, j in itertools.combinations(range(len(ids)), 2):
        pair, cell = Pair((ids[i], ids[j])), table.rows[i].cells[j]
        if not cell.startswith("NV"):
            distances[pair] = Distance[cell]
        elif pair <= gpus.keys():
            nvlinks[pair] = int(cell[2:])
        else:
            raise table.rows[i].error(f"{cell} leads to {ids[j]}, but NVLink joins only GPUs")
    distances |= hidden_paths.infer(distances, {id: numa_domain(gpu) for id, gpu in gpus.items()})

    def nic(id: str) -> Nic:
        near = {g.numa_node for g in gpus.values() if distances[Pair((g.id, id))] <= Distance.NODE}
        return Nic(id=id, name=id, numa_node=near.pop() if len(near) == 1 else None)

    return Machine.build(
        gpus.values(),
        [nic(id) for id in ids if id not in gpus],
        distance=lambda a, b: distances[Pair((a.id, b.id))],
        nvlinks=lambda a, b: nvlinks.get(Pair((a.id, b.id)), 0),
    )


def _gpu(row: Row, table: Table) -> Gpu:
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


def _affinities(row: Row, table: Table) -> list[str]:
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
    """`0-47,96-1430` is `0-47,96-143` and `0`: sibling threads come in ranges of one length."""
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
