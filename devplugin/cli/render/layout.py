"""Where each part of a machine's picture goes, in pixels.

Devices stand in columns, a GPU above its NICs, so that nothing lies between a GPU and the NVLinks
that run above its row. Columns wrap into rows; a frame that is cut by the wrap is drawn in both.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, groupby
from math import ceil
from typing import NamedTuple

from devplugin.model import Device, Distance, Gpu, Machine
from devplugin.model.machine import components

_ROW_COLUMNS, _COLUMN_DEVICES = 12, 4
_GAP, _CAPTION, _LANE, _BAR, _STEM = 7, 20, 15, 20, 24
_GPU_LINKS = 18  # the most that one GPU has, up to Blackwell


@dataclass(frozen=True, eq=False)
class Branch:
    """A switch, host bridge or NUMA node, with what is below it."""

    tier: Distance
    """The farthest that its devices are apart. NODE makes it a NUMA node."""
    devices: list[Device]
    """All that are below it, at any depth."""
    children: list[Branch | Device]

    @property
    def numa_nodes(self) -> list[int]:
        return sorted({d.numa_node for d in self.devices if d.numa_node is not None})


def hierarchy(machine: Machine) -> list[Branch]:
    """The machine as a tree for each NUMA node, in order, the unknown ones last.

    It is read from the distances, since a pasted machine names no bridges.
    """

    def together(a: str, b: str) -> bool:
        ours, theirs = machine.devices[a].numa_node, machine.devices[b].numa_node
        if ours is None or theirs is None:
            return machine.distance(a, b) <= Distance.NODE
        return ours == theirs

    def branch(tier: Distance, group: frozenset[str]) -> Branch:
        devices = [device for id, device in machine.devices.items() if id in group]
        if tier is Distance.PIX:
            return Branch(tier, devices, list(devices))
        nearer = Distance(tier - 1)
        children: list[Branch | Device] = []
        for part in components([d.id for d in devices], lambda a, b: distance(a, b) <= nearer):
            child = branch(nearer, part)
            # A tier that parts nothing cannot be seen in the distances, and may not exist.
            children += [child] if len(child.children) > 1 else child.children
        return Branch(tier, devices, children)

    distance = machine.distance
    nodes = [branch(Distance.NODE, group) for group in components(list(machine.devices), together)]
    return sorted(nodes, key=lambda node: (not node.numa_nodes, node.numa_nodes))


class Box(NamedTuple):
    """A rectangle, by its top left corner."""

    x: int
    y: int
    width: int
    height: int

    @property
    def right(self) -> int:
        return self.x + self.width

    @property
    def bottom(self) -> int:
        return self.y + self.height

    @property
    def centre(self) -> int:
        return self.x + self.width // 2


class Wire(NamedTuple):
    """An arc from `left` over `top` to `right`, or a stem where the two are equal."""

    a: str
    b: str
    links: int
    left: int
    right: int
    top: int
    bottom: int
    label_x: int


class _Column(NamedTuple):
    frames: tuple[Branch, ...]
    devices: Sequence[Device]


@dataclass
class Layout:
    """Where everything in a machine's picture goes."""

    width: int = 0
    height: int = 0
    tiles: dict[str, Box] = field(default_factory=dict)
    frames: list[tuple[Branch, Box]] = field(default_factory=list)
    """The outer before the inner."""
    bars: list[Box] = field(default_factory=list)
    trunks: list[Box] = field(default_factory=list)
    """Each joins the bars of one fabric that spans several rows."""
    wires: list[Wire] = field(default_factory=list)
    undrawn: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of GPUs that are joined directly, but stand in different rows."""


def layout(machine: Machine, tile_width: int, tile_height: int) -> Layout:
    columns = [column for node in hierarchy(machine) for column in _columns(node, ())]
    rows = _wrap(columns, 0)
    gpus = [[c.devices[0].id for c in row if isinstance(c.devices[0], Gpu)] for row in rows]
    row_of = {id: number for number, ids in enumerate(gpus) for id in ids}
    fabrics, pairs = _nvlinks(machine, list(row_of))
    spanning = [fabric for fabric in fabrics if len({row_of[id] for id in fabric}) > 1]
    indent = 2 * _GAP * len(spanning)
    result = Layout(undrawn=[(a, b) for a, b in pairs if row_of[a] != row_of[b]])
    trunk_tops: dict[int, int] = {}

    for row, ids in zip(rows, gpus, strict=True):
        arcs = _lanes([(ids.index(a), ids.index(b)) for a, b in pairs if a in ids and b in ids])
        here = [fabric for fabric in fabrics if not fabric.keys().isdisjoint(ids)]
        y = result.height + (3 * _GAP if result.height else 0)
        floor = y + (_BAR + _STEM) * len(here) + _LANE * max(arcs.values(), default=0)
        _place(result, row, Box(indent, floor, tile_width, tile_height))
        tiles = result.tiles
        result.wires += _arcs(machine, ids, arcs, tiles, floor)
        for fabric in here:
            members = [id for id in ids if id in fabric]
            left = tiles[members[0]].x
            if fabric in spanning:
                left = 2 * _GAP * spanning.index(fabric)
                top = trunk_tops.setdefault(left, y)
                result.trunks.append(Box(left, top, _GAP, y + _BAR - top))
            result.bars.append(Box(left, y, tiles[members[-1]].right - left, _BAR))
            for id in members:
                x = tiles[id].centre
                result.wires.append(Wire(id, id, fabric[id], x, x, y + _BAR, tiles[id].y, x))
            y += _BAR + _STEM
    return result


def _columns(branch: Branch, outer: tuple[Branch, ...]) -> Iterator[_Column]:
    frames = (*outer, branch)
    for child in branch.children:
        if isinstance(child, Branch):
            yield from _columns(child, frames)
    loose = [child for child in branch.children if isinstance(child, Device)]
    gpus = [device for device in loose if isinstance(device, Gpu)]
    nics = [device for device in loose if not isinstance(device, Gpu)]
    each = min(ceil(len(nics) / len(gpus)), _COLUMN_DEVICES - 1) if gpus else 0
    for gpu in gpus:
        yield _Column(frames, [gpu, *nics[:each]])
        del nics[:each]
    depth = 2 if len(nics) <= 4 else _COLUMN_DEVICES
    for start in range(0, len(nics), depth):
        yield _Column(frames, nics[start : start + depth])


def _framed(columns: list[_Column], depth: int) -> list[list[_Column]]:
    """The runs of columns that share a frame at `depth`. One without is a run of its own."""
    runs = groupby(columns, lambda c: c.frames[depth] if c.frames[depth:] else c)
    return [list(run) for _, run in runs]


def _wrap(columns: list[_Column], depth: int) -> list[list[_Column]]:
    """Rows of about equal length, which cut only the frames that are too wide for a row."""
    if len(columns) <= _ROW_COLUMNS:
        return [columns] if columns else []
    even = len(columns) / ceil(len(columns) / _ROW_COLUMNS)
    rows: list[list[_Column]] = []
    for run in _framed(columns, depth):
        for piece in _wrap(run, depth + 1):
            if rows and len(rows[-1]) < even and len(rows[-1]) + len(piece) <= _ROW_COLUMNS:
                rows[-1] += piece
            else:
                rows.append(piece)
    return rows


def _place(result: Layout, row: list[_Column], first: Box) -> None:
    """Adds a row's frames and tiles. `first` has the row's corner and the size of a tile."""
    tiers = max(len(column.frames) for column in row)
    top = first.y + _GAP * tiers
    pitch = first.height + _GAP
    bottom = top + pitch * max(len(column.devices) for column in row) - _GAP

    def place(columns: list[_Column], depth: int, x: int) -> int:
        for run in _framed(columns, depth):
            if run[0].frames[depth:]:
                slot, around = len(result.frames), tiers - depth
                right = place(run, depth + 1, x + _GAP)
                y = top - _GAP * around
                box = Box(x, y, right - x, bottom + _CAPTION * around - y)
                result.frames.insert(slot, (run[0].frames[depth], box))
            else:
                right = x + first.width
                for line, device in enumerate(run[0].devices):
                    result.tiles[device.id] = first._replace(x=x, y=top + pitch * line)
            x = right + _GAP
        return x

    result.width = max(result.width, place(row, 0, first.x) - _GAP)
    result.height = bottom + _CAPTION * tiers


def _nvlinks(
    machine: Machine, gpus: list[str]
) -> tuple[list[dict[str, int]], list[tuple[str, str]]]:
    """The switched fabrics, each with its GPUs' link counts; and the pairs joined directly.

    No source names the switches. An island has them if each pair has as many links as the poorer
    of the two, and that would take more links than a GPU has to wire directly.
    """
    fabrics, direct = [], []
    for island in components(gpus, lambda a, b: machine.nvlinks(a, b) > 0):
        ids = [id for id in gpus if id in island]
        pairs = {pair: machine.nvlinks(*pair) for pair in combinations(ids, 2)}
        own = {a: max(machine.nvlinks(a, b) for b in ids) for a in ids}
        uniform = all(links == min(own[a], own[b]) for (a, b), links in pairs.items())
        if uniform and len(ids) > 2 and max(own.values()) * (len(ids) - 1) > _GPU_LINKS:
            fabrics.append(own)
        else:
            direct += [pair for pair, links in pairs.items() if links]
    return fabrics, direct


def _lanes(spans: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """A height for each span, from 1, with the short ones lowest."""
    lanes: dict[tuple[int, int], int] = {}
    for a, b in sorted(spans, key=lambda span: span[1] - span[0]):
        taken = {lane for (c, d), lane in lanes.items() if c < b and a < d}
        lanes[a, b] = min(set(range(1, len(taken) + 2)) - taken)
    return lanes


def _arcs(
    machine: Machine,
    ids: list[str],
    lanes: dict[tuple[int, int], int],
    tiles: dict[str, Box],
    floor: int,
) -> Iterator[Wire]:
    def foot(gpu: int, span: tuple[int, int]) -> int:
        # The lowest arcs stand outermost, so that a GPU's own arcs never cross.
        leftward = sorted((s for s in lanes if s[1] == gpu), key=lambda s: lanes[s])
        rightward = sorted((s for s in lanes if s[0] == gpu), key=lambda s: -lanes[s])
        own = leftward + rightward
        tile = tiles[ids[gpu]]
        return (
            tile.x + tile.width // 6 + 2 * tile.width // 3 * (own.index(span) + 1) // (len(own) + 1)
        )

    for span, lane in lanes.items():
        a, b = (ids[gpu] for gpu in span)
        # Between two GPUs' tiles, no other arc's leg can run through the label.
        middle = (sum(span) - 1) // 2
        label_x = (tiles[ids[middle]].right + tiles[ids[middle + 1]].x) // 2
        left, right = (foot(gpu, span) for gpu in span)
        top = floor - _LANE * lane
        yield Wire(a, b, machine.nvlinks(a, b), left, right, top, tiles[a].y, label_x)
