from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from devplugin.cli import main
from devplugin.config import Config
from devplugin.edits import Grant
from devplugin.edits.locality import edits_for
from devplugin.model import Machine, Snapshot
from devplugin.model.numa import cpu_list, parse_cpu_list
from devplugin.resources import build_resources
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name
from tests.support.plugin import GPU

GPUS = by_name(MACHINES["hgx-h100"]()).gpus
HOST = {2: frozenset({0, 1, 4}), 10: frozenset({2, 6})}


@pytest.mark.parametrize(
    ("places", "described", "nodes", "cpus"),
    [
        ([(10, None), (2, None), (2, None)], False, "2,10", "0-2,4,6"),
        ([(2, None), (7, None)], False, "2,7", None),
        ([(2, None), (None, None)], False, None, None),
        ([(None, "8-11")], False, None, "8-11"),
        ([(2, "0-99")], False, "2", "0-1,4"),
        ([(2, "0-99")], True, "2", "0-99"),
    ],
)
def test_only_what_is_known_for_every_gpu_is_told(places, described, nodes, cpus):
    pairs = zip(GPUS, places, strict=False)
    machine = Machine.build(replace(g, numa_node=n, cpu_affinity=c) for g, (n, c) in pairs)
    snapshot = Snapshot(machine=machine, described=described, node_cpus=HOST)
    entries = list(build_resources(snapshot, Config()).placeable[GPU].entries.values())
    env = edits_for(Grant(resource=GPU, gpus=entries, all_gpus=entries), snapshot).env
    assert env["DEVPLUGIN_GPUS"] == ",".join(gpu.id for gpu in machine.gpus)
    assert (env.get("DEVPLUGIN_NUMA_NODES"), env.get("DEVPLUGIN_CPUS")) == (nodes, cpus)


@settings(derandomize=True, max_examples=50)
@given(st.frozensets(st.integers(0, 40)))
def test_a_list_of_cpus_reads_back(cpus):
    assert parse_cpu_list(cpu_list(cpus)) == cpus


@pytest.mark.parametrize(("variable", "gpus"), [("GPU-1f,GPU-2e", 0), ("2", 2)])
def test_a_pods_list_of_gpus_is_not_taken_for_the_flag_of_that_name(variable, gpus):
    command = "explain", "--topology=hgx-h100", "--nics=1", "--state-dir=/nonexistent"
    result = CliRunner().invoke(main, command, env={"DEVPLUGIN_GPUS": variable})
    assert result.output == CliRunner().invoke(main, [*command, f"--gpus={gpus}"]).output
    assert result.exit_code == 0
