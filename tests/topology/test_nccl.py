import itertools
from collections import Counter

import pytest

from devplugin.model import InputError
from devplugin.system.files import read_text
from devplugin.topology import parse

DUMP = """\
<system version="1">
  <cpu numaid="0">
    <pci busid="ffff:ff:01.0" class="0x060400">
      <pci busid="ffff:ff:02.0" class="0x060400">
        <pci busid="0000:1a:00.0" class="0x030200">
          <gpu dev="1"><nvlink target="0000:2a:00.0" count="4" tclass="0x030200"/></gpu>
        </pci>
        <pci busid="0000:1b:00.0" class="0x020700" vendor="0x15b3">
          <nic><net name="mlx5_0" port="1" speed="400000" gdr="1"/></nic>
        </pci>
      </pci>
      <pci busid="0000:2a:00.0">
        <gpu dev="0"><nvlink target="0000:1a:00.0" count="4" tclass="0x030200"/></gpu>
      </pci>
    </pci>
    <pci busid="0000:3a:00.0" class="0x020000"/>
  </cpu>
  <cpu numaid="1">
    <pci busid="0000:9a:00.0" class="0x030000"><gpu dev="2"/></pci>
    <pci busid="0000:9b:00.0" class="0x020000"><nic><net name="eth0" port="0" gdr="0"/></nic></pci>
  </cpu>
</system>
"""


def system(*elements, node=0):
    return f'<system><cpu numaid="{node}">{"".join(elements)}</cpu></system>'


def gpu(bus, *links):
    ends = "".join(f'<nvlink target="{t}" count="{n}" tclass="{kind}"/>' for t, n, kind in links)
    return f'<pci busid="0000:{bus:02x}:00.0"><gpu dev="0">{ends}</gpu></pci>'


def assert_tree(machine):
    for trio in itertools.combinations(machine.devices, 3):
        sides = sorted(machine.distance(*pair) for pair in itertools.combinations(trio, 2))
        assert sides[1] == sides[2], trio


def test_a_dump_gives_devices_distances_and_links():
    snapshot = parse(DUMP, "t.xml")
    machine = snapshot.machine
    assert snapshot.described and not snapshot.warnings
    assert [(g.id, g.numa_node) for g in machine.gpus] == [("GPU1", 0), ("GPU0", 0), ("GPU2", 1)]
    named, bare = machine.nics
    assert (named.id, named.name, named.vendor) == ("0000:1b:00.0", "mlx5_0", "15b3")
    assert (named.rate_gbps, bare.name, bare.ports) == (400, "0000:3a:00.0", ())
    others = named.id, "GPU0", bare.id, "GPU2"
    assert [machine.distance("GPU1", o).name for o in others] == ["PIX", "PXB", "NODE", "SYS"]
    assert (machine.nvlinks("GPU0", "GPU1"), machine.nvlinks("GPU0", "GPU2")) == (4, 0)


@pytest.mark.parametrize(
    "text",
    [
        f"$ cat t.xml\n```xml\n{DUMP}```\nroot@node:~# ",
        f'\n  <?xml version="1.0" encoding="UTF-16"?>\n{DUMP}',
        "\ufeff" + DUMP.replace("\n", "\r\n").replace("  ", "\xa0\t"),
        DUMP.upper().replace("MLX", "mlx").replace("0000:", "00000000:"),
    ],
    ids=["pasted", "declared", "windows", "upper-case"],
)
def test_a_file_as_people_save_it_reads_the_same(text):
    assert parse(text, "t.xml") == parse(DUMP, "t.xml")


def test_through_switches_a_pair_has_the_fewer_links_and_a_cpu_is_no_switch():
    switch, cpu = ("fffffff:ffff:ff", 6, "0x068000"), ("0004:00:00.0", 3, "0x068001")
    machine = parse(system(gpu(1, switch, switch), gpu(2, switch), gpu(3, cpu)), "t").machine
    assert (machine.nvlinks("GPU0", "GPU1"), machine.nvlinks("GPU0", "GPU2")) == (6, 0)


@pytest.mark.parametrize(
    ("nets", "expected"),
    [
        ([("a", 1, 100), ("a", 2, 100)], {"0000:01:00.0": [(1, 100), (2, 100)]}),
        ([("a", 1, 100), ("b", 2, 50)], {"a": [(1, 100)], "b": [(1, 50)]}),
        ([("a+b", 1, 200)], {"a": [(1, 100)], "b": [(1, 100)]}),
    ],
)
def test_each_rdma_name_on_a_card_is_a_nic(nets, expected):
    nic = "".join(f'<net name="{n}" port="{p}" speed="{rate}000"/>' for n, p, rate in nets)
    machine = parse(system(f'<pci busid="01:00.0"><nic>{nic}</nic></pci>'), "t").machine
    assert {n.id: [(p.number, p.rate_gbps) for p in n.ports] for n in machine.nics} == expected


def test_what_the_file_does_not_say_is_warned_of():
    snapshot = parse(system(gpu(1), gpu(2), '<pci busid="03:00.0"/>', node=-1), "t")
    links, blank = snapshot.warnings
    assert "no NVLink data" in links and blank.endswith("left out: 0000:03:00.0")
    assert [gpu.numa_node for gpu in snapshot.machine.gpus] == [None, None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('\n<!DOCTYPE s [<!ENTITY a "b">]>\n<system>&a;</system>', "line 2: DTDs and entities"),
        (system("&a;"), "undefined entity"),
        (system("<pci>" * 40), "deeper than the limit of 32"),
        (system("<a/>" * 20_000), "limit of 20000 elements"),
        (system(*(f'<pci busid="{n:x}:00:00.0"/>' for n in range(1025))), "limit of 1024"),
        (DUMP[:300], "not well-formed"),
        (DUMP + DUMP, "line 23: not well-formed"),
        ('<graphs version="1"/>', "starts with <system>"),
        (system(), "lists no device"),
        (system('<pci busid="01:00.0"/>'), "describes no machine.*--nccl-topology"),
        (DUMP.replace("3a:00", "1b:00"), "line 16: <pci>: 0000:1b:00.0 is on line 8 too"),
        (DUMP.replace("3a:00.0", "3a"), "line 16: <pci>: busid is '0000:3a'"),
        (DUMP.replace("0x030000", "gpu"), "line 19: <pci>: class is 'gpu'"),
        (DUMP.replace('numaid="1"', 'numaid="one"'), "line 18: <cpu>: numaid is 'one'"),
        (DUMP.replace(' numaid="1"', ""), "no numaid"),
        (DUMP.replace('"4"', '"4000"'), "limit of 999 NVLinks"),
        (DUMP.replace("mlx5_0", "a,b"), "line 9: <net>: 'a,b' cannot name"),
        (DUMP.replace("mlx5_0", "GPU0"), "earlier device is GPU0"),
        (DUMP.replace("0x060400", "0x030200"), "holds another <pci>"),
        (DUMP.replace('numaid="', 'numaid="0" host_hash="0x'), "second machine"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_file_is_refused_with_the_cause(text, cause):
    with pytest.raises(InputError, match=f"^t.xml: .*{cause}"):
        parse(text, "t.xml")


# GPUs, NICs, NUMA nodes, NVLinks of each pair, and GPU-NIC pairs at PIX, PXB and NODE.
REAL = {
    "aws-p4d-24xl": (8, 4, 2, 0, 8, 0, 8),
    "aws-p4de-24xl": (8, 4, 2, 0, 8, 0, 8),
    "azure-ncv4": (4, 0, 4, 0, 0, 0, 0),
    "azure-ndv2": (8, 1, 2, 0, 0, 0, 4),
    "azure-ndv4": (8, 8, 4, 0, 16, 0, 0),
    "azure-ndv5": (8, 8, 2, 0, 8, 0, 24),
    "crusoe-b300": (8, 8, 2, 0, 8, 0, 24),
    "dump-gvisor-flat": (8, 13, 2, 18, 0, 0, 52),
    "dump-h800-8nic": (8, 8, 2, 8, 8, 0, 24),
    "dump-ibm-h100-vm": (8, 8, 2, 18, 8, 0, 24),
    "dump-l20-16gpu-8nic": (16, 8, 2, 0, 16, 16, 32),
    "dump-rtx3090-pcie": (8, 1, 2, 0, 4, 0, 0),
    "mlperf-dgxa100-nic-affinity": (8, 8, 4, 0, 8, 8, 0),
    "nebius-h100": (8, 8, 2, 0, 8, 0, 24),
    "oci-flattened-b4": (8, 8, 4, 0, 16, 0, 0),
    "oci-h100": (8, 16, 2, 18, 0, 16, 48),
    "oci-h100-k8s": (8, 16, 2, 18, 0, 16, 48),
}


def test_every_real_file_is_read_rightly_or_refused(corpus):
    texts = {path.stem: read_text(path) for path in (corpus / "nccl").iterdir()}
    with pytest.raises(InputError, match="describes no machine"):
        parse(texts.pop("aws-g5.48xl"), "g5")
    assert texts.keys() == REAL.keys()
    for name, text in texts.items():
        snapshot = parse(text, name)
        m = snapshot.machine
        [links] = {m.nvlinks(a.id, b.id) for a, b in itertools.combinations(m.gpus, 2)}
        reach = Counter(m.distance(g.id, n.id).name for g in m.gpus for n in m.nics)
        counts = len(m.gpus), len(m.nics), len({g.numa_node for g in m.gpus}), links
        assert (*counts, reach["PIX"], reach["PXB"], reach["NODE"]) == REAL[name], name
        assert ["NVLink" in warning for warning in snapshot.warnings] == [True] * (not links)
        assert_tree(m)
