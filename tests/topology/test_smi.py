import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devplugin.model import Distance, Gpu, InputError, Machine, Nic
from devplugin.system.files import read_text
from devplugin.topology import parse
from devplugin.topology.builtin import MACHINES

PASTE = """\
\tGPU0\tGPU1\tGPU2\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV4\tSYS\tPIX\tSYS\t0-7,16-23\t0\t\tN/A
GPU1\tNV4\t X \tNV2\tPXB\tSYS\t0-7,16-23\t0\t\tN/A
GPU2\tSYS\tNV2\t X \tSYS\tNODE\t8-15,24-31\t1\t\tN/A
NIC0\tPIX\tPXB\tSYS\t X \tSYS
NIC1\tSYS\tSYS\tNODE\tSYS\t X

Legend:

  X    = Self
  NV#  = NVLinks

NIC Legend:

  NIC0: mlx5_0
  NIC1: mlx5_bond_0
"""


def read(text):
    return parse(text, "node.txt")


def cell(machine, a, b):
    if a is b:
        return "X"
    links = isinstance(a, Gpu) and machine.nvlinks(a.id, b.id)
    return f"NV{links}" if links else machine.distance(a.id, b.id).name


def paste_of(machine):
    """As older drivers print it, with the NICs' own names over their columns."""
    devices = machine.devices.values()
    lines = [["", *(device.name for device in devices), "CPU Affinity", "NUMA Affinity"]]
    for a in devices:
        node = "N/A" if a.numa_node is None else str(a.numa_node)
        affinity = ["N/A", node] if isinstance(a, Gpu) else []
        lines.append([a.name, *(cell(machine, a, b) for b in devices), *affinity])
    return "\n".join(map("\t".join, lines))


def assert_tree(machine):
    for a, b in itertools.combinations([gpu.id for gpu in machine.gpus], 2):
        for c in machine.devices.keys() - {a, b}:
            sides = sorted(machine.distance(*pair) for pair in [(a, b), (a, c), (b, c)])
            assert sides[1] == sides[2], (a, b, c)


def each_line(template, text=PASTE):
    """`{0}` is the line, and `{1}` a number that differs from line to line."""
    return "\n".join(template.format(line, 7**n) for n, line in enumerate(text.splitlines()))


def without_rows(pattern, text=PASTE):
    return re.sub(rf"\n{pattern}\t.*", "", text)


def test_a_paste_gives_devices_links_and_numa_nodes():
    snapshot = read(PASTE)
    machine = snapshot.machine
    assert snapshot.described and not snapshot.warnings
    assert machine.gpus[2] == Gpu(
        id="GPU2", name="GPU2", index=2, numa_node=1, cpu_affinity="8-15,24-31"
    )
    assert machine.nics == (
        Nic(id="mlx5_0", name="mlx5_0", numa_node=0),
        Nic(id="mlx5_bond_0", name="mlx5_bond_0", numa_node=1),
    )
    assert [machine.nvlinks("GPU1", other) for other in ("GPU0", "GPU2")] == [4, 2]
    assert machine.distance("GPU1", "mlx5_0") is Distance.PXB


@pytest.mark.parametrize(
    "text",
    [
        PASTE.expandtabs(),
        PASTE.replace("\n", "\r\n"),
        PASTE.replace("\n", "\n\n"),
        PASTE.replace("\t", "\xa0 "),
        PASTE.replace("SYS", "SOC"),
        PASTE.lower(),
        PASTE.upper(),
        f"[root@gpu0 ~]# nvidia-smi topo -m\n{PASTE}[root@gpu0 ~]# ",
        f"me@gpu0:~$ nvidia-smi topo -m{PASTE}",
        f"Here is ours:\n```text\n{PASTE}```\nThanks!",
        f'"{PASTE.strip()}"',
        each_line("> > {}"),
        each_line("# {}"),
        each_line("|{}|").replace("\t", "|").replace("\n", "\n|---|:-:|\n", 1),
        *(
            PASTE.replace("\tGPU0", f"{escape}[4mGPU0").replace(" ID", f" ID{escape}[0m").lstrip()
            for escape in ("\x1b", "", "\ufffd", "^[", "\\033")
        ),
    ],
    ids=itertools.count(),
)
def test_a_paste_reads_the_same_however_it_travelled(text):
    assert read(text) == read(PASTE)


@pytest.mark.parametrize(
    "template",
    [
        "INFO 2026-01-05T10:00:00.{1}Z {0}",
        "[pod/debug-{1:x}/main] {0}",
        "Jan  5 10:00:00 gpu0 systemd-run[{1}]: {0}",
        "[{1:8}.5] {0}",
        "\x1b[36mgpu0  |\x1b[0m {0}",
        "node  | {0}",
        "[1,0]<stdout>:{0}",
        " 0: {0}",
        "logs/gpu1.txt-{1}-{0}",
        ">{0}",
        '    "{0}",',
        "rank 0: {0}\nrank 0:",
        "{0}\nWARN GPU0 is hot",
        "0: {0}\n1: {0}",
    ],
)
def test_what_a_logger_puts_before_and_between_the_lines_is_passed_over(template):
    assert read(each_line(template)) == read(PASTE)


@pytest.mark.parametrize("tab", ["#011", "\\t"])
def test_a_logger_may_spell_out_tabs(tab):
    assert read(PASTE.replace("\t", tab)) == read(PASTE)


@pytest.mark.parametrize(
    "again",
    [PASTE, each_line("> {}").lower().expandtabs(), PASTE[: PASTE.index("\tPXB")]],
    ids=["as it is", "quoted", "cut short"],
)
def test_the_same_matrix_may_come_again(again):
    assert read(f"Before:\n{PASTE}\nAfter:\n{again}") == read(PASTE)


@pytest.mark.parametrize(
    "piece", ["U2  NIC0  NIC1", "ODE", "N/A", "", "X  SYS  NODE", "GPU1", "S\nGPU1 NV4 X", "\x01"]
)
def test_a_piece_of_the_table_in_the_legend_is_no_name(piece):
    snapshot = read(PASTE.replace("mlx5_0", piece))
    assert [nic.id for nic in snapshot.machine.nics] == ["NIC0", "mlx5_bond_0"]
    [warning] = snapshot.warnings
    assert "the NIC legend is garbled at NIC0," in warning


@pytest.mark.parametrize(("lost", "named"), [("NIC.", "NIC0, NIC1"), ("NIC1", "NIC1")])
def test_the_gpus_rows_are_enough(lost, named):
    snapshot = read(without_rows(lost))
    assert snapshot.machine == read(PASTE).machine
    [warning] = snapshot.warnings
    assert f"no row for {named}, so distances between NICs are inferred" in warning


@pytest.mark.parametrize("name", ["dgx-a100", "pcie-bridged"])
def test_nics_without_rows_are_as_near_as_their_gpus_prove(name):
    machine = MACHINES[name]()
    found = read(without_rows(r"mlx\w+", paste_of(machine))).machine
    near = [n for n in machine.nics if min(machine.distance(g.id, n.id) for g in machine.gpus) < 5]
    assert len(near) >= 4
    for a, b in itertools.combinations(near, 2):
        bound = min(max(machine.distance(g.id, n.id) for n in (a, b)) for g in machine.gpus)
        assert found.distance(a.name, b.name) == bound


@pytest.mark.parametrize(
    "names", [("NIC0", "NIC1"), ("mlx5_1", "mlx5_10"), ("rdmap1s0", "ib_gpu"), ("ib", "ib2")]
)
@pytest.mark.parametrize("tabs", [2, 4, 8])
def test_a_fused_header_is_read_apart_with_a_warning(names, tabs):
    text = PASTE.partition("Legend")[0].replace("NIC0", names[0]).replace("NIC1", names[1])
    snapshot = read(each_line("host:{}", text.replace("\t", "", tabs)))
    assert snapshot.machine == read(text).machine
    assert "run together in the header" in snapshot.warnings[0]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"60 NICs found in the topology, only displaying 2 in the matrix.\n{PASTE}", "58 of 60"),
        (f"{PASTE}W1 9 NICs found in the topology, only displaying 2 in the matrix.", "7 of 9"),
        (f"{PASTE}  NIC2: mlx5_2", "1 of 3"),
    ],
    ids=["notice", "logged notice", "longer legend"],
)
def test_nics_that_the_matrix_leaves_out_are_counted_in_a_warning(text, count):
    snapshot = read(text)
    assert snapshot.machine == read(PASTE).machine
    [warning] = snapshot.warnings
    assert f"{count} NICs are missing" in warning


@pytest.mark.parametrize(
    ("old", "new"),
    [("SYS\tPIX", "SYSPIX"), ("0\t\tN/A", "0N/A"), ("23\t0", "230"), ("NV4\t X ", "NV4X")],
)
def test_fused_cells_are_read_apart_with_a_warning(old, new):
    snapshot = read(PASTE.replace(old, new))
    assert snapshot.machine == read(PASTE).machine
    assert "run together in GPU" in snapshot.warnings[0]


def test_nics_without_a_legend_keep_their_labels_with_a_warning():
    snapshot = read(PASTE.partition("Legend")[0])
    assert [nic.id for nic in snapshot.machine.nics] == ["NIC0", "NIC1"]
    assert "no NIC legend names NIC0, NIC1" in snapshot.warnings[0]


@pytest.mark.parametrize(
    ("affinity", "node", "cpus"),
    [
        ("0-71  3  N/A", 3, "0-71"),
        ("0-71  0  2", 0, "0-71"),
        ("0-71  0,5-11  4", 0, "0-71"),
        ("0-71  0,2  N/A", None, "0-71"),
        ("0-71  0-1  N/A", None, "0-71"),
        ("0-71  -1  N/A", None, "0-71"),
        ("0-71  N/A  2", None, "0-71"),
        ("0-71       2", None, "0-71"),
        ("0-710    N/A", None, "0-710"),
        ("           2", None, None),
        ("         N/A", None, None),
    ],
)
def test_only_the_one_node_of_its_cpus_is_a_gpus_numa_node(affinity, node, cpus):
    [gpu] = read(f"GPU0 CPU Affinity NUMA Affinity GPU NUMA ID\nGPU0 X {affinity}").machine.gpus
    assert (gpu.numa_node, gpu.cpu_affinity) == (node, cpus)


@pytest.mark.parametrize(
    ("to_nic", "nodes", "hidden"),
    [
        (("PIX", "PIX"), (0, 0), Distance.PIX),
        (("PIX", "PXB"), (0, 0), Distance.PXB),
        (("PHB", "PHB"), (0, 0), Distance.PHB),
        (("SYS", "SYS"), (0, 0), Distance.NODE),
        (("SYS", "SYS"), (0, 1), Distance.SYS),
        (("PIX", "SYS"), ("N/A", "N/A"), Distance.SYS),
    ],
)
def test_the_path_behind_nvlink_is_what_a_nic_proves_or_else_numa_suggests(to_nic, nodes, hidden):
    text = f"""GPU0 GPU1 mlx5_0 CPU Affinity NUMA Affinity
        GPU0 X NV2 {to_nic[0]} N/A {nodes[0]}
        GPU1 NV2 X {to_nic[1]} N/A {nodes[1]}
        mlx5_0 {to_nic[0]} {to_nic[1]} X"""
    assert read(text).machine.distance("GPU0", "GPU1") is hidden


@st.composite
def trees(draw):
    places = draw(st.lists(st.tuples(*[st.integers(0, 1)] * 4), min_size=2, max_size=9))
    count, numa = draw(st.integers(2, len(places))), draw(st.booleans())
    names = [f"GPU{i}" if i < count else f"mlx5_{i}" for i in range(len(places))]
    place = dict(zip(names, places, strict=True))

    def distance(a, b):
        parted = (i for i in range(4) if place[a.id][i] != place[b.id][i])
        return Distance(5 - next(parted, 4))

    return Machine.build(
        [
            Gpu(id=name, name=name, index=i, numa_node=place[name][0] if numa else None)
            for i, name in enumerate(names[:count])
        ],
        [Nic(id=name, name=name) for name in names[count:]],
        distance=distance,
        nvlinks=lambda a, b: draw(st.integers(0, 2)),
    )


@settings(max_examples=200)
@given(trees())
def test_a_tree_stays_a_tree_whichever_cells_nvlink_hides(machine):
    found = read(paste_of(machine)).machine
    assert paste_of(found) == paste_of(machine)
    assert_tree(found)


@pytest.mark.parametrize("name", MACHINES)
def test_a_built_in_machine_survives_being_pasted(name):
    text = paste_of(MACHINES[name]())
    found = read(text).machine
    assert paste_of(found) == text
    assert_tree(found)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found neither a matrix"),
        (PASTE + PASTE.replace("NV4", "NV2"), "line 18: a second matrix starts"),
        (
            PASTE + PASTE.replace("8-15", "9-15"),
            "GPU2 is repeated, with other cells than on line 4",
        ),
        (PASTE + PASTE.replace("mlx5_0", "mlx5_4"), "line 31: the NIC legend has NIC0 twice"),
        (PASTE.partition("\n")[2], "line 1: row GPU0 has no header"),
        (PASTE.partition("\tNODE\tSYS")[0], "line 6: row NIC1: it has 2 links"),
        (without_rows("GPU1"), "line 2: the matrix has no row GPU1"),
        (PASTE.replace("NIC0\tPIX", "NIC0\tPXI"), "line 5: row NIC0: 'PXI' in column GPU0"),
        (PASTE.replace("\nNIC1", "\nmlx5_1"), "line 6: a row that the header has no column"),
        (PASTE.replace("\tPXB", "", 1), "line 3: row GPU1: it has 4 links, but the header has 5"),
        (PASTE.replace("PXB", "PBX", 1), "line 3: row GPU1: 'PBX' in column NIC0 is none of"),
        (PASTE.replace("NV2", "NV3", 1), "line 3: row GPU1: its link to GPU2 is NV3, but row GPU2"),
        (PASTE.replace("NV4\t X ", " X \tSYS").replace("GPU1\t X ", "GPU1\tSYS"), "X must be in"),
        (PASTE.replace("PXB", "NV1"), "row GPU1: NV1 leads to mlx5_0, but NVLink joins only GPUs"),
        (PASTE.replace("8-15", "8..15"), "line 4: row GPU2: the affinity '8..15,24-31'"),
        (PASTE.replace("\tGPU NUMA ID", ""), "row GPU0: it has 3 affinity values"),
        (PASTE.replace("\nLegend", "NIC2 SYS SYS"), "line 7: a row that the header has no column"),
        (PASTE.replace("\tNIC1", "\tNIC0"), "has NIC0 twice"),
        (PASTE.replace("mlx5_bond_0", "mlx5_0"), "line 16: the NIC legend has mlx5_0 twice"),
        (PASTE.replace("mlx5_0", "a,b"), "line 15: 'a,b' cannot name a device"),
        (" ".join(f"GPU{i}" for i in range(1025)) + "\nGPU0 X", "limit of 1024"),
    ],
    ids=itertools.count(),
)
def test_a_damaged_paste_is_refused_with_its_place_and_cause(text, message):
    with pytest.raises(InputError, match=rf"^node\.txt: .*{re.escape(message)}"):
        read(text)


@settings(max_examples=300)
@given(
    st.integers(0, len(PASTE)), st.integers(0, 12), st.text("GPUNICVX0129-,/: \n\x1b²", max_size=4)
)
def test_any_slip_is_read_or_refused_in_one_printable_line(at, lost, typed):
    try:
        machine = read(PASTE[:at] + typed + PASTE[at + lost :]).machine
    except InputError as error:
        assert str(error).startswith("node.txt: ") and str(error).isprintable()
    else:
        assert len(machine.devices) == 5


def test_real_machines_read_without_warnings_as_trees(corpus):
    paths = sorted((corpus / "smi").iterdir())
    assert paths
    for path in paths:
        snapshot = parse(read_text(path), path.name)
        assert snapshot.warnings == ()
        assert_tree(snapshot.machine)


@pytest.mark.parametrize(
    ("name", "cpus", "warning"),
    [
        ("h100-8nic-not-square", "0-47,96-143", "run together"),
        ("h20-4bond-fused-affinity", "0-47,96-143", "run together"),
        ("h20-5nic-fused-numa", "0-89", "run together"),
        ("h20-4nic-no-legend", "0-47,96-143", "no NIC legend"),
    ],
)
def test_real_damage_is_mended_where_it_is_unambiguous(corpus, name, cpus, warning):
    snapshot = read(read_text(corpus / "smi-damaged" / f"{name}.txt"))
    assert [gpu.numa_node for gpu in snapshot.machine.gpus] == [0] * 4 + [1] * 4
    assert snapshot.machine.gpus[0].cpu_affinity == cpus
    assert warning in snapshot.warnings[0]
    assert_tree(snapshot.machine)


def test_a_real_asymmetric_matrix_is_refused(corpus):
    with pytest.raises(InputError, match="row GPU0: its link to GPU2 is NV6, but row GPU2"):
        read(read_text(corpus / "smi-damaged" / "h100-4gpu-asymmetric.txt"))
