import asyncio

import pytest
from click.testing import CliRunner

from devplugin.cli import main
from devplugin.daemon.core import ServeOptions
from devplugin.daemon.main import serve
from devplugin.hardware import Roots
from devplugin.model import InputError

POOL = "gpus: {pools: [{resource: nvidia.com/gpu, mode: %s}]}"


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("gpus: {mig: mixed}", "MIG instances"),
        ("gpus: {timeSlicing: {replicas: 2}}", "time-slicing"),
        ("gpus: {memory: {devices: GPU0}}", "GPU memory"),
        (POOL % "mps, replicas: 2", "`mode: mps`"),
        (POOL % "memory", "`mode: memory`"),
        ("nics: {pools: {mode: shared, shares: 2}}", "`mode: shared`"),
        ("nics: {pools: {multus: true}}", "Multus"),
        ("nics: {pools: [], accompany: {enabled: true}}", "NICs that accompany"),
    ],
)
def test_dra_refuses_what_is_shared_and_names_its_line(text, what, tmp_path):
    (path := tmp_path / "config.yaml").write_text(f"version: 1\n{text}")
    assert CliRunner().invoke(main, ["config", "check", str(path)]).exit_code == 0
    done = CliRunner().invoke(main, ["config", "check", str(path), "--api=DRA"])
    assert done.exit_code == 2
    assert "line 2" in done.output and f"exclusive devices, and not {what}" in done.output


def test_dra_needs_the_api_server(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    options = ServeOptions(hardware=Roots(), kubelet_dir=tmp_path, state_dir=tmp_path, dra=True)
    with pytest.raises(InputError, match="--api dra needs the API server"):
        asyncio.run(serve(options))
