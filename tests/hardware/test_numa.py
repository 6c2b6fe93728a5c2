import pytest

from devplugin.hardware.numa import cpus_of, read_numa_nodes
from devplugin.model import InputError
from tests.support.node import write
from tests.support.publishing import numa_sysfs


def test_a_node_must_have_a_distance_to_every_node(tmp_path):
    write(numa_sysfs(tmp_path) / "devices/system/node/node1", distance="10")
    with pytest.raises(InputError, match="node1/distance: expected 2 numbers"):
        read_numa_nodes(tmp_path)


def test_an_absurd_range_of_cpus_is_cut_short(tmp_path):
    write(tmp_path, cpulist="65535-99999")
    assert cpus_of(tmp_path) == {65535}
