from dataclasses import replace

import pytest

from tests.tools.doctor.sound import SoundNode


@pytest.fixture(autouse=True)
def on_a_host(monkeypatch):
    for name in "KUBERNETES_SERVICE_HOST", "NCCL_IB_HCA", "NCCL_SOCKET_IFNAME":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def sound(tmp_path_factory):
    """The facts of an HGX H100, gathered from its files."""
    facts = SoundNode(tmp_path_factory.mktemp("sound")).facts()
    return replace(facts, in_pod=False, nccl_env={})
