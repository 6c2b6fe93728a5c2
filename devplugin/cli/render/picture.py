"""A machine as one self-contained SVG image. `layout` says where things go; this draws them."""

import html
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from devplugin.cli.render import counted
from devplugin.cli.render.layout import Box, Branch, Layout, Wire, layout
from devplugin.model import Device, Distance, Gpu, LinkLayer, Machine, Nic, Port
from devplugin.model.errors import printable

_MARGIN, _HEADER, _LINE, _MIN_WIDTH = 20, 52, 13, 560
_INK, _GREY, _NVLINK, _CHOSEN = "#1f2933", "#616e7c", "#6b54b5", "#b45f06"
# Each look has a fill, an outline, and a colour for its text.
_LOOKS = {
    "GPU": ("#d9f0d3", "#3f8f3a", _INK),
    "NIC": ("#d7e9fb", "#2f74b5", _INK),
    "highlighted": ("#ffc933", _CHOSEN, _INK),
    "busy": ("#dde1e6", "#dde1e6", _GREY),
    "not offered": ("none", "#9aa5b1", "#7b8794"),
}
_FRAMES = {
    Distance.NODE: ("NUMA", "#f3f5f7", "#cbd2d9"),
    Distance.PHB: ("host bridge", "#e9edf1", "#b8c2cc"),
    Distance.PXB: ("PCIe switches", "#fbf6e6", "#d6c690"),
    Distance.PIX: ("PCIe switch", "#ffffff", "#9aa5b1"),
}
_LAYERS = {LinkLayer.INFINIBAND: "IB", LinkLayer.ETHERNET: "Eth", None: ""}


def picture(
    machine: Machine,
    *,
    highlight: Collection[str] = (),
    busy: Collection[str] = (),
    left_out: Mapping[str, str] = {},
    title: str = "",
    warnings: Iterable[str] = (),
) -> str:
    """Draws the machine as SVG. Devices go by ID; `left_out` says why each is not offered."""
    labels = {id: _label(device) for id, device in machine.devices.items()}
    looks = {id: "GPU" if isinstance(d, Gpu) else "NIC" for id, d in machine.devices.items()}
    for look, ids in ("not offered", left_out), ("busy", busy), ("highlighted", highlight):
        looks |= dict.fromkeys(ids, look)
    tile_width = max([88, *map(_label_width, labels.values())])
    tile_height = _LINE * max([2, *map(len, labels.values())]) + 10
    plan = layout(machine, tile_width, tile_height)

    width = max(plan.width, _MIN_WIDTH)
    heading = printable(title) or "GPUs and NICs"
    notes = [
        line
        for note in (*_notes(machine, plan, left_out), *(f"Warning: {text}" for text in warnings))
        for line in textwrap.wrap(printable(note), width // 6)
    ]
    legend_y = plan.height + 16
    body = [
        _text(0, 14 - _HEADER, _cut(heading, width // 11), 16, font_weight="bold"),
        _text(0, 32 - _HEADER, _cut(_summary(machine), width // 7), 12, _GREY),
        *(part for branch, box in plan.frames for part in _frame(branch, box)),
        *_nvlinks(plan, highlight),
        *(_tile(machine.devices[id], labels[id], looks[id], box) for id, box in plan.tiles.items()),
        *_legend({looks[id] for id in labels}, bool(plan.wires), legend_y),
        *(_text(0, legend_y + 34 + 15 * n, line, 10, _GREY) for n, line in enumerate(notes)),
    ]
    height = _HEADER + legend_y + 20 + 15 * len(notes)
    page = Box(-_MARGIN, -_MARGIN - _HEADER, width + 2 * _MARGIN, height + 2 * _MARGIN)
    svg = _element(
        "svg",
        "\n".join(["", _title(heading), _rect(page, "#ffffff", rx=8), *body, ""]),
        xmlns="http://www.w3.org/2000/svg",
        width=page.width,
        height=page.height,
        viewBox=" ".join(map(str, page)),
        font_family="Helvetica, Arial, sans-serif",
        role="img",
    )
    # In ASCII, it is the same file whatever the encoding of the terminal that redirects it.
    return svg.encode("ascii", "xmlcharrefreplace").decode()


def _summary(machine: Machine) -> str:
    products = Counter(gpu.product for gpu in machine.gpus)
    gpus = [f"{n} x {name}" if name else counted(n, "GPU") for name, n in products.items()]
    return ", ".join([*(gpus or ["0 GPUs"]), counted(len(machine.nics), "NIC")])


def _label(device: Device) -> list[str]:
    facts = []
    if isinstance(device, Gpu) and device.memory_mib:
        facts = [f"{device.memory_mib / 1024:.0f} GiB"]
    elif isinstance(device, Nic):
        ports = Counter(filter(None, map(_port, device.ports)))
        facts = [", ".join(f"{n} x {port}" if n > 1 else port for port, n in ports.items())]
    address = device.pci_address if device.pci_address != device.name else None
    return [_cut(line, 28) for line in (device.name, *facts, address) if line]


def _label_width(label: list[str]) -> int:
    name, *facts = label
    return 10 + max([_width(name, 12), *(_width(fact, 10) for fact in facts)])


def _port(port: Port) -> str:
    rate = f"{port.rate_gbps:g} Gb/s" if port.rate_gbps else ""
    return f"{_LAYERS[port.link_layer]} {rate if port.active else port.state}".strip()


def _notes(machine: Machine, plan: Layout, left_out: Mapping[str, str]) -> Iterator[str]:
    name = {id: device.name for id, device in machine.devices.items()}
    for reason in dict.fromkeys(left_out.values()):
        names = ", ".join(name[id] for id in left_out if left_out[id] == reason)
        yield f"Not offered: {names} ({reason})"
    if links := [f"{name[a]}-{name[b]} NV{machine.nvlinks(a, b)}" for a, b in plan.undrawn]:
        yield f"NVLinks between rows, not drawn: {', '.join(links)}"


def _frame(branch: Branch, box: Box) -> Iterator[str]:
    caption, fill, outline = _FRAMES[branch.tier]
    weight = "normal"
    if branch.tier is Distance.NODE:
        caption += f" {', '.join(map(str, branch.numa_nodes)) or 'unknown'}"
        weight = "bold"
    yield _rect(box, fill, rx=6, stroke=outline)
    yield _text(box.x + 7, box.bottom - 6, caption, 10, _GREY, font_weight=weight)


def _nvlinks(plan: Layout, highlight: Collection[str]) -> Iterator[str]:
    def colour(wire: Wire) -> str:
        return _CHOSEN if wire.a in highlight and wire.b in highlight else _NVLINK

    for wire in plan.wires:
        path = f"M{wire.left} {wire.bottom}V{wire.top}"
        if wire.left != wire.right:
            path = (
                f"M{wire.left} {wire.bottom}V{wire.top + 10}q0 -10 10 -10"
                f"H{wire.right - 10}q10 0 10 10V{wire.bottom}"
            )
        thickness = 1.2 if wire.links == 1 else 2.4
        yield _element("path", d=path, fill="none", stroke=colour(wire), stroke_width=thickness)
    for box in *plan.trunks, *plan.bars:
        yield _rect(box, _NVLINK, rx=3)
    for box in plan.bars:
        yield _text(box.centre, box.y + 14, "NVSwitch", 11, "#ffffff", text_anchor="middle")
    for wire in plan.wires:
        x, y = wire.label_x, wire.top + (12 if wire.left == wire.right else 0)
        yield _rect(Box(x - 16, y - 6, 32, 12), "#ffffff", rx=6, stroke=colour(wire))
        yield _text(x, y + 3, f"NV{wire.links}", 9, colour(wire), text_anchor="middle")


def _tile(device: Device, label: list[str], look: str, box: Box) -> str:
    parts = [_title(f"{device}: {look}"), _swatch(box, look)]
    top = box.y + (box.height - _LINE * len(label)) // 2 + 10
    for n, line in enumerate(label):
        size, weight = (10, "normal") if n else (11, "bold")
        parts.append(
            _text(box.centre, top + _LINE * n, line, size, _LOOKS[look][2], font_weight=weight)
        )
    return _element("g", "".join(parts), text_anchor="middle")


def _swatch(box: Box, look: str) -> str:
    fill, outline, _ = _LOOKS[look]
    dashes = {"stroke_dasharray": "4 3"} if look == "not offered" else {}
    thickness = 2 if look == "highlighted" else 1
    return _rect(box, fill, rx=4, stroke=outline, stroke_width=thickness, **dashes)


def _legend(used: Collection[str], nvlinks: bool, y: int) -> Iterator[str]:
    x = 0
    for look in _LOOKS:
        if look in used:
            yield _swatch(Box(x, y, 18, 13), look)
            yield _text(x + 24, y + 11, look, 11)
            x += 38 + _width(look, 10)
    if nvlinks:
        yield _rect(Box(x, y + 5, 18, 3), _NVLINK)
        yield _text(x + 24, y + 11, "NV#: # NVLinks", 11)


def _width(text: str, size: int) -> int:
    """Guesses a text's width generously, since the viewer picks the font."""
    return round(len(text) * size * 0.62)


def _cut(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else text[: length - 1] + "…"


def _rect(box: Box, fill: str, **more: str | float) -> str:
    return _element("rect", **box._asdict(), fill=fill, **more)


def _text(x: int, y: int, text: str, size: int, fill: str = _INK, **more: str) -> str:
    return _element("text", _escaped(text), x=x, y=y, font_size=size, fill=fill, **more)


def _title(text: str) -> str:
    return _element("title", _escaped(text))


def _escaped(text: str) -> str:
    """Escapes text for XML, which cannot hold control characters at all."""
    return html.escape(printable(text))


def _element(tag: str, markup: str = "", /, **attributes: str | float) -> str:
    """Writes an element. Attributes are not escaped, so they must hold no text from outside."""
    spelled = "".join(f' {name.replace("_", "-")}="{value}"' for name, value in attributes.items())
    return f"<{tag}{spelled}>{markup}</{tag}>" if markup else f"<{tag}{spelled}/>"
