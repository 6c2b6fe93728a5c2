import json

import pytest

from devplugin.model import InputError
from devplugin.publish.kubelet_config import read_topology_manager

KIND = "kind: KubeletConfiguration\n"
SETTINGS = {
    "kind": "KubeletConfiguration",
    "logging": {"topologyManagerPolicy": "none"},
    "topologyManagerPolicy": "restricted",
    "topologyManagerScope": "pod",
}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(SETTINGS, indent="\t"),
        json.dumps(SETTINGS, separators=(",", ":")),
        f"\ufeff---\r\n{KIND}topologyManagerPolicy: 'Restricted' # !\r\ntopologyManagerScope: pod",
    ],
)
def test_yaml_and_json_read_alike(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text)
    assert read_topology_manager(path) == {"policy": "restricted", "scope": "pod"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lacks `kind"),
        ("kind: Config\nusers: []", "lacks `kind"),
        (KIND + "topologyManagerPolicy: single-numa", "line 2: .*'single-numa-node'"),
        (KIND + "topologyManagerScope: [pod]", "line 2: unknown scope"),
        (KIND + "a: " + "[" * 99, "nested deeper"),
        pytest.param(KIND + "#" * 300_000, "larger than", id="huge"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, cause):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=f"config.yaml: .*{cause}"):
        read_topology_manager(path)
