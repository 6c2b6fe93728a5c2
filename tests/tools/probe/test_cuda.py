"""The binding over the stand-in. Each copy of the library has its own state, so needs no child."""

import pytest

from devplugin.hardware.cuda import Cuda, CudaError
from devplugin.topology.builtin import MACHINES
from tests.support.cuda import GBPS_PER_NVLINK, StandInCuda
from tests.support.node import StandInNode


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return StandInNode(tmp_path, MACHINES["hgx-h100"]())


@pytest.fixture
def standin(node):
    return StandInCuda(node.library.parent, node.machine)


def test_a_failed_start_tells_the_error_and_the_library(node, standin):
    standin.fail("cuInit", 803)
    cuda = Cuda(node.roots.driver)
    with pytest.raises(CudaError, match="CUDA_ERROR_SYSTEM_DRIVER_MISMATCH") as caught:
        cuda.init()
    assert caught.value.code == 803
    assert cuda.path == standin.library.resolve()


def test_visible_gpus_copy_to_each_other_and_no_other_gets_a_context(node, standin, monkeypatch):
    ids = [gpu.id for gpu in node.machine.gpus[2:4]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(ids))
    cuda = Cuda(node.roots.driver)
    cuda.init()
    devices = cuda.devices()
    assert [device.id for device in devices] == ids
    assert cuda.can_access_peer(*devices)
    source, target = (cuda.allocate(cuda.context(device), 10**6) for device in devices)
    cuda.enable_peer_access(source.context, target.context)
    cuda.write(source, b"sent")
    seconds = cuda.copy_to_peer(source, target, times=1000)
    assert cuda.read(target, 4) == b"sent"
    assert 8 / seconds == pytest.approx(18 * GBPS_PER_NVLINK)
    assert standin.contexts == set(ids)
