from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from devplugin.cli import main
from devplugin.cli.inputs import described
from devplugin.cli.render.layout import layout
from devplugin.cli.render.picture import picture
from devplugin.model import Distance, Gpu, Machine, Nic, Port
from devplugin.topology.builtin import MACHINES

SVG = "{http://www.w3.org/2000/svg}"


def topo(*arguments, exit_code=0):
    result = CliRunner().invoke(main, ["topo", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def flat(gpus, nics=0, nvlinks=lambda a, b: 0):
    return Machine.build(
        [Gpu(id=f"GPU{n}", name=f"GPU{n}", index=n) for n in range(gpus)],
        [Nic(id=f"mlx5_{n}", name=f"mlx5_{n}") for n in range(nics)],
        nvlinks=lambda a, b: nvlinks(a.index, b.index),
    )


def looks(svg):
    """By device name, as the tooltips give them."""
    tips = (tile.findtext(f"{SVG}title") for tile in ElementTree.fromstring(svg).iter(f"{SVG}g"))
    return {tip.split()[0].rstrip(":"): tip.rpartition(": ")[2] for tip in tips}


def texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def overlap(a, b):
    return a.x < b.right and b.x < a.right and a.y < b.bottom and b.y < a.bottom


def inside(a, b):
    return b.x < a.x and a.right < b.right and b.y < a.y and a.bottom < b.bottom


def assert_true_and_tidy(machine):
    plan = layout(machine, 90, 50)
    assert plan.tiles.keys() == machine.devices.keys()
    assert not any(overlap(*pair) for pair in combinations([*plan.tiles.values(), *plan.bars], 2))
    for branch, frame in plan.frames:
        assert frame.right <= plan.width and frame.bottom <= plan.height
        for id, tile in plan.tiles.items():
            assert overlap(tile, frame) == inside(tile, frame)
            assert not inside(tile, frame) or machine.devices[id] in branch.devices
    switches = [frame for branch, frame in plan.frames if branch.tier <= Distance.PXB]
    for a, b in combinations(machine.devices, 2):
        shared = any(inside(plan.tiles[a], s) and inside(plan.tiles[b], s) for s in switches)
        assert shared or machine.distance(a, b) > Distance.PXB, (a, b)

    drawn = {frozenset((wire.a, wire.b)): wire.links for wire in plan.wires}
    for a, b in combinations([gpu.id for gpu in machine.gpus], 2):
        switched = min(drawn.get(frozenset([a]), 0), drawn.get(frozenset([b]), 0))
        assert drawn.get(frozenset((a, b)), switched) == machine.nvlinks(a, b), (a, b)

    page = ElementTree.fromstring(picture(machine))
    assert int(page.get("width")) <= 1600 and int(page.get("height")) <= 1600


@pytest.mark.parametrize("name", MACHINES)
def test_built_in_machines_are_drawn_truly_without_overlaps(name):
    assert_true_and_tidy(MACHINES[name]())


def test_pasted_machines_are_drawn_truly_without_overlaps(corpus):
    pastes = sorted((corpus / "smi").glob("*.txt"))
    assert pastes
    for paste in pastes:
        assert_true_and_tidy(described(str(paste)).machine)


@pytest.mark.parametrize("gpus, nics", [(0, 0), (0, 26), (1, 0), (8, 26), (16, 32), (72, 72)])
def test_any_size_wraps_onto_a_page(gpus, nics):
    assert_true_and_tidy(flat(gpus, nics, lambda a, b: 18))


@pytest.mark.parametrize(
    "gpus, nvlinks, bars",
    [
        (4, lambda a, b: 6, 0),
        (4, lambda a, b: 18, 1),
        (2, lambda a, b: 18, 0),
        (8, lambda a, b: 17 if 3 in (a, b) else 18, 1),
        (8, lambda a, b: 18 * (a // 4 == b // 4), 2),
    ],
)
def test_a_fabric_is_drawn_only_where_direct_wires_cannot_explain_the_links(gpus, nvlinks, bars):
    assert texts(picture(flat(gpus, 0, nvlinks))).count("NVSwitch") == bars


def test_a_bridge_between_rows_is_listed():
    svg = picture(flat(16, 0, lambda a, b: 4 * ((a, b) == (0, 15))))
    assert "NVLinks between rows, not drawn: GPU0-GPU15 NV4" in texts(svg)


def test_marked_devices_look_different_and_are_explained():
    svg = picture(flat(3, 2), highlight={"GPU0"}, busy={"GPU1"}, left_out={"mlx5_1": "storage"})
    assert looks(svg) == {
        "GPU0": "highlighted",
        "GPU1": "busy",
        "GPU2": "GPU",
        "mlx5_0": "NIC",
        "mlx5_1": "not offered",
    }
    tiles = ElementTree.fromstring(svg).iter(f"{SVG}g")
    assert len({tile.find(f"{SVG}rect").get("fill") for tile in tiles}) == 5
    assert {*looks(svg).values(), "Not offered: mlx5_1 (storage)"} <= set(texts(svg))


def test_a_picture_carries_its_warnings():
    assert "Warning: no NVLink data" in texts(picture(flat(2), warnings=["no NVLink data"]))


def test_an_address_that_is_also_the_name_is_drawn_once():
    address = "0101:00:00.0"
    nic = Nic(id=address, name=address, pci_address=address)
    assert texts(picture(Machine.build([], [nic]))).count(address) == 1


def test_text_from_outside_stays_text():
    odd = '<b a="&">\x1bé'
    gpu = Gpu(id=odd, name=odd, index=0, product=odd)
    nic = Nic(id="nic", name=odd, ports=(Port(number=1, state=odd),))
    svg = picture(Machine.build([gpu], [nic]), left_out={"nic": odd}, title=odd)
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(svg).iter()}
    assert tags == {"svg", "title", "g", "rect", "text"}
    assert texts(svg).count('<b a="&">\\x1bé') == 4
    assert svg.isascii()


def test_highlight_takes_names_ids_and_addresses():
    machine = MACHINES["gb200"]()
    given = f"gpu0,{machine.gpus[1].id}, {machine.nics[2].pci_address}"
    svg = topo("--topology", "gb200", "-o", "svg", "--highlight", given).stdout
    marked = {name for name, look in looks(svg).items() if look == "highlighted"}
    assert marked == {"GPU0", "GPU1", "mlx5_2"}


def test_an_unknown_highlight_lists_the_valid_ones():
    result = topo("--topology", "gb200", "-o", "svg", "--highlight", "GPU9", exit_code=2)
    assert "'GPU9'" in result.stderr and "valid: GPU0, GPU1, GPU2, GPU3, mlx5_0" in result.stderr
    assert not result.stdout


def test_highlight_without_a_picture_is_refused():
    assert "-o svg" in topo("--topology", "gb200", "--highlight", "GPU0", exit_code=2).stderr


def test_the_picture_in_the_docs_is_what_the_code_draws(tmp_path):
    (tmp_path / "rails.yaml").write_text("{version: 1, nics: {include: [rails]}}")
    flags = "--topology", "hgx-h100", "-o", "svg", "--highlight", "GPU2,GPU3,mlx5_2,mlx5_3"
    saved = Path(__file__).parents[2] / "docs/hgx-h100.svg"
    drawn = topo(*flags, "--config", tmp_path / "rails.yaml").stdout
    assert drawn == saved.read_text(), "run `make docs`"
