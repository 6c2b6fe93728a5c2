import pytest

from devplugin.config import Nri
from devplugin.frontends.nri import nri_pb2 as pb
from devplugin.frontends.nri.adjustment import UNLIMITED, adjustment, wanted_memlock
from devplugin.model import Snapshot
from devplugin.topology.builtin import MACHINES
from tests.support.machines import by_name

NODES = {0: frozenset({*range(4), *range(8, 12)}), 1: frozenset({*range(4, 8), *range(12, 16)})}
HGX = Snapshot(machine=by_name(MACHINES["hgx-h100"]()), node_cpus=NODES)


def cpus(gpus="GPU0", setting="near", pod=(), usable=range(16), pod_cpus=0, **cpu):
    annotations = {f"devplugin/gpus:pool{n}": ids for n, ids in enumerate(gpus.split())}
    container = pb.Container(annotations=annotations, linux={"resources": {"cpu": cpu}})
    sandbox = pb.PodSandbox(annotations=dict(pod))
    sandbox.linux.pod_resources.cpu.shares.value = 1024 * pod_cpus
    made = adjustment(sandbox, container, Nri(cpus=setting), HGX, UNLIMITED, set(usable))
    return made.linux.resources.cpu.cpus


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, "0-3,8-11"),
        ({"gpus": "GPU6,GPU7"}, "4-7,12-15"),
        ({"gpus": "GPU0 GPU7"}, "0-15"),
        ({"gpus": "GPU0,GPU-gone"}, ""),
        ({"setting": "any"}, ""),
        ({"pod": {"devplugin/cpus": "any"}}, ""),
        ({"pod": {"devplugin/cpus": " Near"}}, "0-3,8-11"),
        ({"pod": {"devplugin/cpus": "near"}, "setting": "any"}, ""),
        ({"cpus": "0-15"}, ""),
        ({"shares": {"value": 8 * 1024}}, "0-3,8-11"),
        ({"shares": {"value": 8 * 1024 + 1}}, ""),
        ({"shares": {"value": 2}, "pod_cpus": 9}, ""),
        ({"shares": {"value": 1024}, "pod_cpus": 9}, "0-3,8-11"),
        ({"usable": range(8)}, "0-3"),
        ({"usable": range(8), "shares": {"value": 5 * 1024}}, ""),
        ({"usable": range(2)}, ""),
    ],
    ids=str,
)
def test_near_cpus(case, expected):
    assert cpus(**case) == expected


@pytest.mark.parametrize(("other", "added"), [("RLIMIT_NOFILE", 1), ("RLIMIT_MEMLOCK", 0)])
def test_a_limit_that_somebody_else_has_set_stands(other, added):
    annotations = {"devplugin/nics:rdma/hca": "mlx5_0"}
    container = pb.Container(annotations=annotations, rlimits=[{"type": other}])
    made = adjustment(pb.PodSandbox(), container, Nri(), HGX, wanted_memlock(Nri()), set())
    assert [(limit.soft, limit.hard) for limit in made.rlimits] == [(2**64 - 1,) * 2] * added
