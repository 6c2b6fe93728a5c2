import itertools
from collections import Counter

import pytest

from devplugin.model import Distance, Gpu, InputError, Nic
from devplugin.system.files import read_text
from devplugin.topology import nccl, parse, topo_json
from devplugin.topology.overlay import FLAT, overlay
from tests.topology.test_nccl import assert_tree, system


def obj(kind, *children, **attributes):
    spelled = "".join(f' {name}="{value}"' for name, value in attributes.items())
    return f'<object type="{kind}"{spelled}>\n{"".join(children)}</object>\n'


def host(bus, *children):
    return obj("Bridge", *children, bridge_type="0-1", bridge_pci=f"0000:[{bus:02x}-ff]")


def bridge(bus, *children, slot=0):
    return obj("Bridge", *children, bridge_type="1-1", pci_busid=f"0000:{bus:02x}:{slot:02x}.0")


def switch(bus, *children):
    return bridge(bus, *(bridge(bus + 1, each, slot=n) for n, each in enumerate(children)))


def function(bus, kind, *children, **attributes):
    where = {"pci_busid": f"0000:{bus:02x}:00.0", "pci_type": f"{kind} [0000:0000] a1"}
    return obj("PCIDev", *children, **where, **attributes)


def gpu(bus):
    model = '<info name="GPUModel" value="NVIDIA A100"/>'
    return function(bus, "0302 [10de:20b0]", obj("OSDev", model, osdev_type=1, gp_index=bus))


def os_device(name, kind=3):
    return obj("OSDev", name=name, osdev_type=kind)


def nic(bus, *os_devices):
    return function(bus, "0207 [15b3:101b]", *(os_devices or [os_device(f"mlx5_{bus}")]))


def node(number, cpus, **attributes):
    return obj("NUMANode", nodeset=hex(1 << number), cpuset=cpus, **attributes)


def package(number, cpus, *children):
    return obj("Package", node(number, cpus), *children, nodeset=hex(1 << number), cpuset=cpus)


def topology(*children, version="2.0", after=""):
    machine = obj("Machine", *children, nodeset="0xff", cpuset="0xffff")
    head = '<?xml version="1.0"?>\n<!DOCTYPE topology SYSTEM "hwloc2.dtd">\n'
    return f'{head}<topology version="{version}">\n{machine}{after}</topology>\n'


def bandwidth(ends, *rows):
    values = "".join(f"<u64values>{' '.join(map(str, row))}</u64values>" for row in rows)
    body = f"<indexes>{' '.join(ends)}</indexes>{values}"
    return f'<distances2hetero name="NVLinkBandwidth">{body}</distances2hetero>'


NEAR = switch(3, gpu(5), nic(6, os_device("ib0", 2), os_device("mlx5_0")))
LSTOPO = topology(
    package(
        0,
        "0x00000001,,0x0000000f",
        host(0, bridge(0, switch(1, NEAR, nic(7))), bridge(0, nic(8), slot=1)),
        host(9, nic(10), function(11, "0200 [8086:1563]", os_device("eno1", 2))),
        host(12, function(13, "0300 [1a03:2000]"), function(14, "0403 [10de:1aef]")),
    ),
    package(1, "0x000000f0", host(0x80, gpu(0x81))),
    after=bandwidth(["OSDev:5", "OSDev:129"], [1_000_000, 100_000], [100_000, 1_000_000]),
)


def read(text):
    return parse(text, "t.xml")


def test_a_dump_gives_devices_distances_and_links():
    snapshot = read(LSTOPO)
    machine = snapshot.machine
    assert machine.gpus[1] == Gpu(
        id="GPU1",
        name="GPU1",
        index=1,
        pci_address="0000:81:00.0",
        pci_bridges=("pci0000:80",),
        numa_node=1,
        cpu_affinity="4-7",
        product="NVIDIA A100",
    )
    assert machine.gpus[0].cpu_affinity == "0-3,64"
    assert machine.nics[0] == Nic(
        id="0000:06:00.0",
        name="mlx5_0",
        pci_address="0000:06:00.0",
        pci_bridges=("pci0000:00", *(f"0000:0{n}:00.0" for n in range(4)), "0000:04:01.0"),
        numa_node=0,
        netdevs=("ib0",),
        vendor="15b3",
        model="101b",
    )
    distances = [machine.distance("GPU0", id).name for id in list(machine.devices)[1:]]
    assert distances == ["SYS", "PIX", "PXB", "PHB", "NODE"]
    assert snapshot.described and machine.nvlinks("GPU0", "GPU1") == 4
    assert ["numbers are inferred" in warning for warning in snapshot.warnings] == [True]
    assert read(topo_json.dump(machine, {}, ())).machine == machine


@pytest.mark.parametrize(
    "text",
    [
        f"$ lstopo --of xml\n```xml\n{LSTOPO}```\n$ ",
        "\ufeff" + LSTOPO.replace("\n", "\r\n\r\n\t"),
        LSTOPO.upper().replace("MLX", "mlx").replace("IB0", "ib0").split("\n", 1)[1],
        LSTOPO.replace('"2.0"', '"3.0"').replace('e="3"', 'e="48"').replace('e="2"', 'e="16"'),
    ],
    ids=["pasted", "windows", "upper-case", "version 3"],
)
def test_the_same_machine_in_another_form_reads_the_same(text):
    assert read(text) == read(LSTOPO)


def test_in_version_3_type_3_is_memory():
    assert not read(LSTOPO.replace('"2.0"', '"3.0"')).machine.nics


def test_in_version_1_a_numa_node_holds_the_bridges():
    text = topology(obj("NUMANode", host(0, gpu(1), nic(2)), nodeset="0x4", cpuset="0xf"))
    machine = read(text.replace(' version="2.0"', "")).machine
    assert [device.numa_node for device in machine.devices.values()] == [2, 2]


@pytest.mark.parametrize(
    ("other", "expected"),
    [(node(2, "0xf"), 1), (node(0, "0xffff", subtype="CXL-DRAM"), 1), (node(2, "0xf0"), None)],
    ids=["GPU memory", "CXL memory", "two with CPUs"],
)
def test_a_devices_numa_node_is_the_one_near_it_that_has_cpus(other, expected):
    near = obj("Package", node(1, "0xf"), other, host(0, gpu(1)), nodeset="0x7", cpuset="0xff")
    snapshot = read(topology(near))
    assert snapshot.machine.gpus[0].numa_node == expected
    unknown = ("t.xml: it puts these in no single NUMA node: GPU0",)
    assert snapshot.warnings == (() if expected else unknown)


def test_packages_are_apart_even_where_the_numa_nodes_are_unknown():
    packages = (obj("Package", host(n, gpu(n)), cpuset=hex(n)) for n in (1, 2))
    assert read(topology(*packages)).machine.distance("GPU0", "GPU1") is Distance.SYS


def test_an_rdma_device_without_a_function_of_its_own_goes_by_its_name():
    shared = nic(1, os_device("mlx5_0"), os_device("mlx5_1"))
    machine = read(topology(host(0, shared), os_device("rxe0"))).machine
    assert [each.id for each in machine.nics] == ["mlx5_0", "mlx5_1", "rxe0"]


@pytest.mark.parametrize(
    ("ours", "theirs", "links"),
    [(225_000, 200_000, 16), (450_000, 450_000, 18), (40_000, 40_000, 4), (1, 1, 0)],
    ids=["Hopper", "Blackwell", "Pascal", "no known rate"],
)
def test_through_switches_a_pair_has_the_fewer_links_and_a_cpu_is_no_switch(ours, theirs, links):
    switches = (function(n, "0680 [10de:22a3]", gp_index=n) for n in (3, 4))
    ends = "OSDev:1", "OSDev:2", "PCIDev:3", "PCIDev:4", "Package:5"
    rows = [0, 0, ours, ours, 100_000], [0, 0, theirs, theirs, 100_000], *[[0] * 5] * 3
    cpus = obj("Package", host(0, gpu(1), gpu(2), *switches), gp_index=5)
    assert (
        read(topology(cpus, after=bandwidth(ends, *rows))).machine.nvlinks("GPU0", "GPU1") == links
    )


@pytest.mark.parametrize(
    ("devices", "warning"),
    [
        (host(0, gpu(1), gpu(2)), "no NVLink data"),
        (gpu(1) + nic(2), "no PCI bridges"),
        (host(0, gpu(1), nic(2, os_device("ib0", 2))), "no RDMA device, and are left out: 0000:02"),
        (host(0, nic(1), function(2, "0380 [1002:740f]")), "NVIDIA's, and are left out: 0000:02"),
    ],
    ids=itertools.count(),
)
def test_what_the_file_does_not_say_is_warned_of(devices, warning):
    [found] = read(topology(package(0, "0xf", devices))).warnings
    assert warning in found


def test_a_flat_tree_is_warned_of_until_nccls_is_laid_over_it():
    flat = read(topology(package(0, "0xf", host(0, gpu(1), gpu(2), nic(3), nic(4)))))
    tree = nccl.read_tree(system('<pci><pci busid="01:00.0"/><pci busid="04:00.0"/></pci>'), "n")
    laid = overlay(flat, tree)
    assert laid.machine.distance("GPU0", "0000:04:00.0") is Distance.PIX
    assert FLAT in str(flat.warnings[-1]) and not any(FLAT in each for each in laid.warnings)


def test_the_dtd_is_not_loaded_and_its_entities_are_errors(tmp_path):
    (dtd := tmp_path / "hwloc2.dtd").write_text(
        '<!ENTITY x "5"><!ATTLIST object subtype CDATA "a">'
    )
    text = LSTOPO.replace("hwloc2.dtd", str(dtd))
    assert read(text) == read(LSTOPO)
    with pytest.raises(InputError, match="undefined entity"):
        read(text.replace("mlx5_0", "mlx&x;_0"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LSTOPO.replace('dtd">', 'dtd" [<!ENTITY a "b">]>'), "line 2: DTDs and entities"),
        (LSTOPO[:900], "not well-formed"),
        (topology("<object>" * 40), "deeper than the limit of 32"),
        (topology(os_device("a") * 1025), "limit of 1024"),
        (topology(package(0, "0xf")), "no NVIDIA GPU and no RDMA device"),
        (LSTOPO.replace('"2.0"', '"4.0"'), "line 3: <topology>: version is '4.0'"),
        (LSTOPO.replace("81:00.0", "81"), "pci_busid is '0000:81'"),
        (LSTOPO.replace("81:00.0", "05:00.0"), "earlier device is 0000:05:00.0"),
        (LSTOPO.replace("mlx5_7", "mlx5_8"), "earlier device is mlx5_8"),
        (LSTOPO.replace("mlx5_7", "a,b"), "'a,b' cannot name"),
        (LSTOPO.replace("[80-ff]", "80"), "bridge_pci is '0000:80'"),
        (LSTOPO.replace("0302 ", "GPU "), "pci_type is 'gpu "),
        (LSTOPO.replace("0x000000f0", "4-7"), "cpuset is '4-7'"),
        (LSTOPO.replace(" 100000<", "<"), "2 indexes need 4 whole numbers"),
    ],
    ids=itertools.count(),
)
def test_a_bad_file_is_refused_with_the_cause(text, cause):
    with pytest.raises(InputError, match=f"^t.xml: .*{cause}"):
        read(text)


# NICs, the GPUs' NUMA nodes, and GPU-NIC pairs at PIX, PHB and NODE.
REAL = {
    "aws-g6": (1, {0, 1}, 0, 0, 4),
    "aws-p3dn": (1, {None}, 0, 8, 0),
    "aws-p4d": (4, {0, 1}, 0, 8, 8),
    "aws-p5": (32, {0, 1}, 32, 0, 96),
    "aws-p5en": (16, {0, 1}, 32, 0, 32),
    "aws-p6-b200": (10, {0, 1}, 20, 0, 20),
}


@pytest.mark.parametrize("name", REAL)
def test_a_real_dump_is_read_rightly(corpus, name):
    m = read(read_text(corpus / "hwloc" / f"{name}.xml")).machine
    reach = Counter(m.distance(g.id, n.id).name for g in m.gpus for n in m.nics)
    found = len(m.nics), {g.numa_node for g in m.gpus}, reach["PIX"], reach["PHB"], reach["NODE"]
    assert (len(m.gpus), *found) == (8, *REAL[name])
    assert_tree(m)


def test_a_real_dump_agrees_with_the_same_machines_matrix(corpus):
    dump = read(read_text(corpus / "hwloc/aws-p5.xml")).machine
    matrix = read(read_text(corpus / "smi/aws-p5-32efa.txt")).machine
    for a, b in itertools.combinations(dump.devices.values(), 2):
        assert dump.distance(a.id, b.id) == matrix.distance(a.name, b.name)
